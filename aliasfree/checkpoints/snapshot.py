"""The contents of a snapshot, independent of its file format."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from aliasfree.networks import BaseGenerator, Discriminator, Generator, has_mapping
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from dnnlib.validation import validate_value


class Provenance(Settings):
    """The training history and data of a snapshot's networks."""

    kimg: float | None = None
    training_set_kwargs: dict[str, Any] | None = None  # StyleGAN3's keys: path, use_labels, xflip, resolution...
    class_names: tuple[str, ...] = ()
    ancestors: tuple[str, ...] = ()  # The models that this one was fine-tuned from, oldest first.
    vector_labels: bool = False  # The labels are real-valued vectors, not one-hot classes.


@dataclass
class Snapshot:
    """`G_ema`, the exponential moving average of `G`, is the generator for inference."""

    G_ema: BaseGenerator
    G: BaseGenerator | None = None
    D: Discriminator | None = None
    augment_pipe: dict[str, Tensor] = field(default_factory=dict)  # ADA's state, chiefly `p`.
    provenance: Provenance = field(default_factory=Provenance)
    omitted: dict[str, str] = field(default_factory=dict)  # The error for each .pkl entry that cannot be built.

    def __post_init__(self) -> None:
        for name, annotation in (("G_ema", BaseGenerator), ("G", BaseGenerator | None), ("D", Discriminator | None)):
            validate_value(name, getattr(self, name), annotation)
        self.augment_pipe = validate_value("augment_pipe", self.augment_pipe, dict[str, Tensor])
        if not isinstance(self.provenance, Provenance):
            raise UserError(f"`provenance` is {self.provenance!r:.80}, and should be a Provenance.")
        check_dtypes(self.augment_pipe, "augment_pipe")

    def copy_generator(self, device: str | torch.device = "cpu") -> Generator:
        """A copy of a GAN's `G_ema` on `device`."""
        return copy.deepcopy(require_gan(self.G_ema)).to(device)

    def get_networks(self) -> dict[str, BaseGenerator | Discriminator]:
        networks = {"G": self.G, "D": self.D, "G_ema": self.G_ema}
        return {name: network for name, network in networks.items() if network is not None}


def require_gan(G: BaseGenerator) -> Generator:
    if not has_mapping(G):
        raise UserError(
            f"This needs a GAN's latents, and the checkpoint is a diffusion model or another generator without them "
            f"({G.config.model}). gen-images and aliasfree.load accept it."
        )
    return G


def check_finite(tensors: Mapping[str, Tensor], prefix: str) -> None:
    for name, tensor in tensors.items():
        if not is_finite(tensor):
            raise UserError(
                f"its tensor {prefix}.{name} has an infinite or NaN value, so training diverged or the file is "
                "damaged. Use an earlier snapshot or another copy"
            )


def is_finite(tensor: Tensor) -> bool:
    """Whether every value is finite in float32, the dtype to which weights are converted."""
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return not values.numel() or all(bound.isfinite() for bound in torch.aminmax(values.float()))


def check_dtypes(tensors: Mapping[str, Tensor], prefix: str) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise UserError(f"its tensor {prefix}.{name} has the dtype {tensor.dtype}, expected 16- to 64-bit floats")


def assemble_network[Network: nn.Module](
    build: Callable[[Any], Network], config: Settings, tensors: Mapping[str, Tensor], name: str
) -> Network:
    """Build a network for inference from `tensors`. A missing or unexpected tensor raises `UserError`."""
    is_lazy = getattr(config, "supports_meta_device", True)
    with torch.random.fork_rng(devices=[]), torch.device("meta" if is_lazy else "cpu"):
        network = build(config)
    targets = network.state_dict(keep_vars=True)
    _check_tensors(tensors, targets, name)
    converted: dict[int, Tensor] = {}  # By the identity of the target, so that tied tensors stay tied.
    for key, target in targets.items():
        tensor = tensors[key].detach().to(target.dtype).contiguous()
        converted[id(target)] = nn.Parameter(tensor, False) if isinstance(target, nn.Parameter) else tensor
    network.load_state_dict({key: converted[id(target)] for key, target in targets.items()}, assign=is_lazy)
    return network.eval().requires_grad_(False)


def _check_tensors(tensors: Mapping[str, Tensor], targets: Mapping[str, Tensor], name: str) -> None:
    if unexpected := sorted(tensors.keys() - targets.keys()):
        raise UserError(f"its tensor {name}.{unexpected[0]} is not part of the network that it describes")
    for key, target in targets.items():
        if key not in tensors:
            raise UserError(f"it lacks the tensor {name}.{key}")
        if tensors[key].shape != target.shape:
            raise UserError(f"its tensor {name}.{key} is {list(tensors[key].shape)} and should be {list(target.shape)}")
        if target.is_floating_point():
            check_dtypes({key: tensors[key]}, name)
        elif tensors[key].dtype != target.dtype:
            raise UserError(f"its tensor {name}.{key} has the dtype {tensors[key].dtype}, expected {target.dtype}")
