"""The stored form of a training state's header, and its migration from earlier versions. See docs/formats.md."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from aliasfree.families import parse_family_config
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from training.config.resolved import ResolvedConfig, parse_config
from training.recipes.base import RECIPES

FORMAT, VERSION = "training state", 3


class Timeline(BaseModel):
    """The positions of the last tick and snapshot, in images and in seconds. The aliases are the stored keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    seconds: float = 0
    tick_count: int = Field(default=0, alias="ticks")
    tick_image_count: int = Field(default=0, alias="tick_start")
    tick_time: float = Field(default=0, alias="tick_started_at")
    training_seconds: float = Field(default=0, alias="tick_seconds")  # Since the last tick.
    snapshot_image_count: int | None = Field(default=None, alias="snapshot")
    snapshot_time: float = Field(default=0, alias="snapshot_at")
    pending_stamp: str | None = Field(default=None, alias="unfinished")  # Of a snapshot that still needs its grid.
    needs_metrics: bool = Field(default=False, alias="measured")  # Whether that snapshot also needs its metrics.


class StateHeader(Settings):
    format: str = FORMAT
    version: int = VERSION
    plan: dict[str, Any]  # `ResolvedConfig.flatten()`.
    timeline: Timeline = Field(default_factory=Timeline)
    moments: dict[str, list[float]] = Field(default_factory=dict)  # Of the current tick.
    log_lengths: dict[str, int] = Field(default_factory=dict)
    external_code: dict[str, str] = Field(default_factory=dict)  # See `external_code.py`.


def parse_stored_config(values: Any, source: str) -> ResolvedConfig:
    try:
        if not isinstance(values, Mapping) or "G" not in values:
            raise UserError("it is not the configuration of an aliasfree run.")
        return parse_config(values if "recipe" in values else _migrate_config(values), "its configuration is invalid")
    except UserError as error:
        raise UserError(f"{source}: {error}") from error


def _migrate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 name no recipe, hold the StyleGAN recipe's keys for any model, and number classes literally."""
    G = parse_family_config(values["G"])
    unused = RECIPES.get_class("stylegan").model_fields.keys() - RECIPES.get_class(G.default_recipe).model_fields.keys()
    design = {key: value for key, value in values["generator"].items() if key in G.get_design_class().model_fields}
    migrated = {key: value for key, value in values.items() if key not in unused}
    literal_labels = values.get("literal_labels", values["cond"])
    return migrated | {"recipe": G.default_recipe, "generator": design, "literal_labels": literal_labels}
