"""Parameter types with their ranges, for argument validation and the commands' flags. Imports no PyTorch."""

import os
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field, GetPydanticSchema, PlainValidator
from pydantic_core import PydanticCustomError, core_schema

from dnnlib.urls import is_http_url

# Marks an `Annotated` type that the function validates itself. `SkipValidation` would still build its schema.
UNCHECKED = GetPydanticSchema(lambda source, handler: core_schema.any_schema())

SEED_COUNT = 1 << 32
MAX_IMAGES = 10_000_000
MAX_FRAMES = 100_000_000
MAX_GRID_SIDE = 100_000
MAX_NAME_BYTES, MAX_PATH_BYTES = 255, 4095
MAX_CANVAS_SIDE = 1 << 17
VIDEO_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm", ".gif": "gif"}
PLOT_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def parse_path(text: str | os.PathLike[str]) -> Path:
    """Expand `~`, and raise `ValueError` for a path that the file system would reject."""
    if "\0" in os.fspath(text):
        raise ValueError(f"'{text}' contains a NUL character. Remove it.")
    try:
        path = Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"'{text}' starts with ~ and an unknown user. Correct it, or give an absolute path.") from None
    if len(os.fsencode(path)) > MAX_PATH_BYTES or any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in path.parts):
        raise ValueError(
            f"'{text!s:.60}...' is too long. A name has at most {MAX_NAME_BYTES} bytes, and a path {MAX_PATH_BYTES}."
        )
    return path


def _validate_location(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(text, str) and text.strip()):
        raise PydanticCustomError("path", "a path that is not empty")
    try:
        if not is_http_url(text):
            parse_path(text)
    except ValueError as error:
        raise PydanticCustomError("path", "a valid path: {reason}", {"reason": str(error).rstrip(".")}) from None
    return text


Location = Annotated[str | os.PathLike[str], PlainValidator(_validate_location)]  # A path, a URL or a model name.

Seed = Annotated[int, Field(ge=0, le=SEED_COUNT - 1)]
ImageCount = Annotated[int, Field(ge=1, le=MAX_IMAGES)]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
ProcessCount = Annotated[int, Field(ge=1, le=4096)]
Precision = Literal["fp32", "fp16", "bf16"]

Truncation = Annotated[float, Field(ge=-100, le=100)]
Shift = Annotated[float, Field(ge=-100, le=100)]  # In image widths. Float32 phases lose precision in proportion.
Translation = tuple[Shift, Shift]
Rotation = Annotated[float, Field(ge=-360_000, le=360_000)]  # In degrees.
NoiseModeName = Literal["const", "random", "none"]
GridSide = Annotated[int, Field(ge=1, le=MAX_GRID_SIDE)]
Grid = tuple[GridSide, GridSide]  # Columns and rows.
CanvasSide = Annotated[int, Field(ge=1, le=MAX_CANVAS_SIDE)]
Canvas = tuple[CanvasSide, CanvasSide]  # Width and height, in pixels.

SAMPLER_PARAMETERS = ("sampler", "steps", "spacing", "eta", "variance")
SamplerName = Literal["ddim", "ddpm"]
Spacing = Literal["even", "quadratic"]
Variance = Literal["small", "large"]

FrameCount = Annotated[int, Field(ge=1, le=MAX_FRAMES)]
FrameRate = Annotated[float, Field(ge=0.01, le=1000)]
StyleIndices = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
LatentSpace = Literal["w", "w+"]
StepCount = Annotated[int, Field(ge=1, le=1_000_000)]
Seconds = Annotated[float, Field(ge=0.001, le=1e6)]
CodecName = Literal["h264", "prores", "vp9", "png"]
Quality = Annotated[int, Field(ge=0, le=100)]
AudioStrength = Annotated[float, Field(ge=0, le=100)]

EDITING_PARAMETERS = ("trunc_centers", "mix_seed", "mix_styles", "directions", "edits", "anchor")
CenterCount = Annotated[int, Field(ge=1, le=256)]
DirectionMethod = Literal["pca", "sefa"]
DIRECTION_METHODS = get_args(DirectionMethod)
DirectionCount = Annotated[int, Field(ge=1, le=8192)]
DirectionIndex = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=-1000, le=1000)]
BlendWeight = Annotated[float, Field(ge=-10, le=10)]
Depth = Annotated[float, Field(ge=0, le=100)]  # In styles.


class Edit(NamedTuple):
    """A step along a direction, in some styles or in all."""

    direction: DirectionIndex
    amount: Amount
    styles: StyleIndices | None = None


FeatureName = Literal["vgg16", "inception", "dinov2", "pixels"]
FrechetFeatureName = Literal["inception", "dinov2", "pixels"]
NeighborCount = Annotated[int, Field(ge=1, le=32)]
PanelImageCount = Annotated[int, Field(ge=2, le=4096)]
RelativePosition = Annotated[float, Field(ge=0, le=1)]

PixelMean = Annotated[float, Field(ge=-1e6, le=1e6)]
PixelStd = Annotated[float, Field(ge=1e-6, le=1e6)]
KaiserBeta = Annotated[float, Field(ge=0, le=100)]
InterpolationFactor = Annotated[int, Field(ge=1, le=64)]
Dpi = Annotated[float, Field(ge=10, le=1200)]
SmoothingSigma = Annotated[float, Field(ge=0, le=100)]
