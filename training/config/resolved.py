"""A run's configuration, with every choice made. Its flat form is what `training_options.json` and the state store."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aliasfree.extractors import Weights
from aliasfree.families import AnyFamilyConfig, FamilyConfig
from aliasfree.networks import DiscriminatorConfig
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from metrics.evaluation import Request
from training.config.groups import (
    GROUPS,
    DataOptions,
    HardwareOptions,
    LoggingOptions,
    OptimizerOptions,
)
from training.config.options import OptionGroups, select_group
from training.recipes.base import RECIPES


class ResolvedData(DataOptions):
    data: str
    resolution: str


class ResolvedOptimizer(OptimizerOptions):
    batch: int
    ema_kimg: float


class ResolvedHardware(HardwareOptions):
    device: str
    gpus: int
    batch_gpu: int


class ResolvedLogging(LoggingOptions):
    metrics: tuple[str, ...]


class RunIdentity(Settings):
    """Where a run comes from, and how it and its data are recognized."""

    ancestors: tuple[str, ...] = ()
    forked_from: str | None = None
    command_key: str = ""  # By which `auto_resume` finds the run.
    content_key: str = ""  # Of the data.
    data_key: str = ""  # The same in versions 1 and 2, from file names and sizes. Resuming replaces it.
    literal_labels: bool = False  # Whether classes are numbered as in versions 1 and 2.
    data_from_outdir: str = ""


class _Networks(Settings):
    G: AnyFamilyConfig
    D: DiscriminatorConfig | None = None


@dataclass(frozen=True)
class ResolvedConfig(OptionGroups):
    data: ResolvedData
    optimizer: ResolvedOptimizer
    hardware: ResolvedHardware
    logging: ResolvedLogging
    identity: RunIdentity
    G: FamilyConfig
    D: DiscriminatorConfig | None

    @property
    def total_image_count(self) -> int:
        return max(round(self.run.kimg * 1000), 1)

    @property
    def allows_tf32(self) -> bool:
        """Whether a GPU's float32 convolutions may round their inputs as float16 does, which most layers use anyway."""
        return not self.model.fp32 and self.hardware.precision != "fp32"

    @property
    def has_reduced_layers(self) -> bool:
        return self.G.has_reduced_layers or bool(self.D and self.D.num_fp16_res)

    @property
    def metric_request(self) -> Request:
        options = self.logging
        weights = Weights(options.inception, options.vgg16, options.dinov2)
        return Request(options.metrics, options.metric_samples, weights=weights, verbose=True)

    def flatten(self) -> dict[str, Any]:
        return super().flatten() | _Networks(G=self.G, D=self.D).model_dump() | self.identity.model_dump()

    def replace_values(self, **values: Any) -> "ResolvedConfig":
        return parse_config(self.flatten() | values, "Bad option")


def parse_config(values: Mapping[str, Any], source: str) -> ResolvedConfig:
    """The inverse of `flatten`."""
    classes: dict[str, type[Settings]] = GROUPS | {
        "data": ResolvedData,
        "optimizer": ResolvedOptimizer,
        "hardware": ResolvedHardware,
        "logging": ResolvedLogging,
        "recipe": RECIPES.get_class(str(values.get("recipe"))),
        "identity": RunIdentity,
        "networks": _Networks,
    }
    for key in sorted(values.keys() - {key for group in classes.values() for key in group.model_fields}):
        raise UserError(f"{source}: unknown key '{key}'. Use the version of the recipe that wrote it.")
    groups = {name: select_group(group, values, source) for name, group in classes.items()}
    networks = groups.pop("networks")
    return ResolvedConfig(**groups, G=networks.G, D=networks.D)
