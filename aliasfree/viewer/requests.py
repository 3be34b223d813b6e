"""What the page asks the server to render."""

import hashlib
from typing import Annotated, Any

from pydantic import Field

from aliasfree.parameters import SEED_COUNT, Amount, BlendWeight, Depth, DirectionIndex, Seed
from dnnlib.settings import Settings

SEED_ROW_STRIDE = 10_000  # The seed increments by 1 for each unit of `x`, and by this for each unit of `y`.
MAX_KEYFRAMES = 100

Position = Annotated[float, Field(ge=-1e4, le=1e4)]
Shift = Annotated[float, Field(ge=-1, le=1)]
Scale = Annotated[float, Field(ge=0.25, le=4)]
Styles = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=256)]


class LatentSettings(Settings):
    seed: Seed = 0
    x: Position = 0
    y: Position = 0
    label: int = Field(0, ge=0)
    label_vector: str | None = None  # Comma-separated, for a model with vector labels. The default is zeros.
    trunc: float = Field(1, ge=-10, le=10)
    mix_seed: Seed = 1
    mixed_styles: Styles = ()  # The styles that come from `mix_seed`.
    edits: tuple[tuple[DirectionIndex, Amount, Styles | None], ...] = Field((), max_length=64)
    anchor: bool = False

    def compute_seed_weights(self) -> dict[int, float]:
        """Bilinear weights of up to four seeds around (`x`, `y`), rounded as a command shows them."""
        (left, fraction_x), (top, fraction_y) = divmod(self.x, 1), divmod(self.y, 1)
        weights = {
            int(self.seed + left + i + (top + j) * SEED_ROW_STRIDE) % SEED_COUNT: round(weight_x * weight_y, 5)
            for j, weight_y in enumerate((1 - fraction_y, fraction_y))
            for i, weight_x in enumerate((1 - fraction_x, fraction_x))
        }
        return {seed: weight for seed, weight in weights.items() if weight}

    def get_editing_options(self) -> dict[str, Any]:
        mixing = {"mix_seed": self.mix_seed, "mix_styles": self.mixed_styles} if self.mixed_styles else {}
        return mixing | {"edits": self.edits, "anchor": self.anchor}


class InputTransform(Settings):
    x: Shift = 0
    y: Shift = 0
    angle: float = Field(0, ge=-360, le=360)


class Pose(Settings):
    latent: LatentSettings = LatentSettings()
    transform: InputTransform = InputTransform()


class SnapshotReference(Settings):
    source: int = Field(0, ge=0)
    snapshot: str


class BlendSettings(SnapshotReference):
    weight: BlendWeight
    depth: Depth | None = None


class RenderRequest(SnapshotReference, Pose):
    blend: BlendSettings | None = None
    canvas: tuple[Scale, Scale] = (1, 1)  # The width and the height, relative to the image's.
    layer: str | None = None
    channel: int = Field(0, ge=0)
    keyframes: tuple[Pose, ...] = Field((), max_length=MAX_KEYFRAMES)
    keyframe_seconds: float = Field(2, ge=0.1, le=60)

    def format_file_stem(self) -> str:
        """The same only for the same image."""
        settings = self.model_dump_json(exclude={"layer", "channel", "keyframes", "keyframe_seconds"})
        return f"seed{self.latent.seed:04d}-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"
