"""What a generator family provides, and the registry of families."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Self, cast

import numpy as np
import torch
from pydantic import BeforeValidator, SerializeAsAny, create_model
from torch import Tensor, nn

from aliasfree.networks import BaseGenerator
from aliasfree.networks.config import DiscriminatorConfig, ImageConfig
from dnnlib.errors import UserError
from dnnlib.registry import Registry
from dnnlib.settings import Settings

DEFAULT_FAMILY = "stylegan3"  # Version 1 of the file formats has only this one, and does not name it.
# A family that declares one of these fields gets it from the run's options, and not from `generator`.
COMMON_FIELDS = frozenset(
    {"model", "channel_base", "channel_max", "map_depth", "num_fp16_res", "conv_clamp", "magnitude_ema_beta"}
    | ImageConfig.model_fields.keys()
)
PREVIEW_SIZE = 1024, 1536  # Of a training grid, approximately.

NvidiaRecord = tuple[str, dict[str, Any]]  # A class name and its attributes.


class FamilyConfig(ImageConfig):
    """The settings that determine a generator. Other code asks it for capabilities, and never for its type."""

    model: str = ""  # Set by `register_family`.

    default_recipe: ClassVar[str] = "stylegan"
    supports_meta_device: ClassVar[bool] = False  # If every tensor is in `state_dict()`, loading skips initialization.
    takes_label_vectors: ClassVar[bool] = True

    @property
    def has_mapping(self) -> bool:
        """Whether `build` gives a `Generator`, with W latents. Otherwise images come from `sample`."""
        return False

    @property
    def has_input_transform(self) -> bool:
        return False

    @property
    def has_canvas(self) -> bool:
        """Whether the synthesis network is an `AliasFreeSynthesis`, which `networks.canvas` evaluates at any size."""
        return False

    @property
    def has_noise_inputs(self) -> bool:
        """Whether `noise_mode` has an effect."""
        return False

    @property
    def has_reduced_layers(self) -> bool:
        return bool(getattr(self, "num_fp16_res", 0))

    @property
    def preset(self) -> str:
        """The preset whose recipe suits this generator, if there is one of that name."""
        return self.model

    @classmethod
    def get_design_class(cls) -> type[Settings]:
        """The settings that the option `generator` takes."""
        return _build_design_class(cls)

    @classmethod
    def from_options(cls, common: Mapping[str, Any], design: Mapping[str, Any]) -> Self:
        """`common` has values for `COMMON_FIELDS`, and `design` is the option `generator`."""
        declared = {key: value for key, value in common.items() if key in cls.model_fields}
        return cls.parse(declared | dict(design), "Cannot build the generator")

    @classmethod
    def get_preset_defaults(cls) -> dict[str, Any]:
        """The design settings that tell its presets apart, which a preset asks for even by omitting them."""
        return {}

    def get_model_options(self, D: DiscriminatorConfig | None) -> dict[str, Any]:
        """The inverse of `from_options`: the options that give this generator and the discriminator `D`."""
        options = {"model": self.model, "generator": self.model_dump(include=set(self.get_design_class().model_fields))}
        options |= {"map_depth": self.map_depth} if hasattr(self, "map_depth") else {}
        if D is None:
            return options
        width = max(getattr(self, "channel_max", 0) // D.channel_max, 1)
        return options | {"cbase": D.channel_base, "cmax": D.channel_max, "generator_width": width}

    def build(self) -> BaseGenerator:
        raise NotImplementedError(f"{type(self).__qualname__} must define build().")

    def build_template(self) -> BaseGenerator:
        """A network whose shapes are right and whose values are arbitrary or absent."""
        with torch.random.fork_rng(devices=[]), torch.device("meta" if self.supports_meta_device else "cpu"):
            return self.build()

    def parse_sampler(self, options: Mapping[str, Any]) -> Settings | None:
        """The settings of `sample`, with defaults filled in."""
        for name in options:
            raise UserError(f"`{name}` is for diffusion models, and this is not one. Omit it.")
        return None

    def sample(self, G: Any, seeds: Sequence[int], c: Tensor, sampler: Any) -> Tensor:
        """An image in -1..1 for each seed, on the device of `G`. `c` is on the host."""
        raise NotImplementedError(f"{type(self).__qualname__} must define sample(G, seeds, c, sampler).")

    def get_preview_shape(self) -> tuple[int, int]:
        """The rows and columns of a training grid."""
        rows, columns = (total // side for total, side in zip(PREVIEW_SIZE, self.img_size, strict=True))
        return min(max(rows, 3), 16), min(max(columns, 4), 24)

    def draw_preview_latents(self, rng: np.random.Generator, count: int) -> Tensor:
        return torch.from_numpy(rng.integers(1 << 63, size=count))

    def generate_preview(self, G: Any, latents: Tensor, c: Tensor) -> Tensor:
        return self.sample(G, latents.tolist(), c, self.parse_sampler({}))

    def adapt_config(self, target: "FamilyConfig") -> "FamilyConfig":
        """The generator that fine-tunes this one. `target` is what the options give for the new data."""
        return target

    def adapt_tensor(self, name: str, source: Tensor, shape: torch.Size, source_config: Any) -> Tensor | None:
        """What a fine-tuned tensor of another shape becomes here. It may fill only a corner; None leaves it new."""
        return None

    def format_properties(self) -> dict[str, str]:
        """Lines for `aliasfree info`."""
        return {"Model": self.preset}

    def list_layer_rows(self) -> list[list[str]]:
        """A table of the layers, with its heading."""
        return [
            ["setting", "value"],
            *([key, str(value)] for key, value in self.get_model_options(None)["generator"].items()),
        ]

    def get_nvidia_record(self, module: nn.Module) -> NvidiaRecord:
        """How a pickle of NVlabs/stylegan3 records `module`, which is part of the synthesis network."""
        raise UserError(f"NVlabs/stylegan3 has no {self.preset} generator. Export it as .safetensors or .onnx.")


FAMILIES = Registry[FamilyConfig](
    "generator family",
    "aliasfree.families",
    {
        name: f"aliasfree.families.{name.replace('-', '_')}"
        for name in ("stylegan3", "stylegan2", "stylegan-xl", "ddpm")
    },
)


def register_family[Class: type[FamilyConfig]](name: str) -> Callable[[Class], Class]:
    """A class decorator. `name` is the value of the option `model`, and is what a snapshot stores."""

    def decorate(cls: Class) -> Class:
        FAMILIES.register(name)(cls)
        cast(type[FamilyConfig], cls).model_fields["model"].default = name
        cls.model_rebuild(force=True)
        return cls

    return decorate


def parse_family_config(values: Any) -> FamilyConfig:
    if isinstance(values, FamilyConfig):
        if FAMILIES.get_name(type(values)) != values.model:
            raise UserError(f"{type(values).__qualname__} has model = {values.model!r}. Leave that to its default.")
        return values
    if not isinstance(values, Mapping):
        raise UserError(f"a generator's configuration is {values!r:.60}, and must be a table of settings.")
    return FAMILIES.get_class(str(values.get("model", DEFAULT_FAMILY))).parse(values, "the generator")


AnyFamilyConfig = Annotated[SerializeAsAny[FamilyConfig], BeforeValidator(parse_family_config)]


@cache
def _build_design_class(family: type[FamilyConfig]) -> type[Settings]:
    own = {name: (field.annotation, field) for name, field in family.model_fields.items() if name not in COMMON_FIELDS}
    return create_model("Design", __base__=Settings, **own)  # type: ignore[call-overload]
