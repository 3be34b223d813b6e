"""The options that every run has, in groups. A field's name is its preset key, its keyword argument and its flag.

A recipe declares its own. This module does not import PyTorch, as the command line is generated from it.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dnnlib.settings import Settings
from training.config.fields import Mutability, declare_option, split_names

FORK, RESUME, FREE = Mutability.FORK, Mutability.RESUME, Mutability.FREE
DEFAULT_BATCH, DEFAULT_SNAP = 32, 50
SNAPSHOT_MINUTES = 50  # The longest interval between snapshots, unless `snap` is given.
GPU_METRIC, CPU_METRIC = "fid50k_full", "fd_pixels"  # FID takes a CPU hours.

HalfLife = Annotated[float, Field(ge=0.001, le=100_000)]  # The limits keep exponents out of file names.


def _split_numbers(value: Any) -> Any:
    return (value,) if isinstance(value, int | float) else split_names(value)


def _normalize_resolution(value: Any) -> str:
    from aliasfree.networks.sizes import format_size, parse_size

    return format_size(parse_size(str(value)))


class RunOptions(Settings):
    cfg: str = declare_option("stylegan3-t", "A built-in preset's name, or a TOML file.", metavar="PRESET")
    outdir: str = declare_option(
        "training-runs", "The parent of a new run's directory. With a run to resume, it forks.", FREE, metavar="DIR"
    )
    desc: str | None = declare_option(None, "Appended to the run directory's name.", FORK, max_length=80)
    kimg: float = declare_option(25000, "Thousands of images to train on.", FREE, gt=0, le=1e9)
    seed: int = declare_option(0, "Determines every random draw.", FORK, ge=0, lt=1 << 63)
    resume: str | None = declare_option(
        None, "A run directory to continue, or a file, URL or model name to fine-tune.", metavar="SOURCE"
    )
    auto_resume: bool = declare_option(False, "Continue the run that the same command started, if any.", FREE)
    max_hours: float | None = declare_option(None, "Save and stop after this long.", FREE, gt=0)


class DataOptions(Settings):
    data: str | None = declare_option(None, "A directory or an archive of images.", RESUME, metavar="PATH")
    resolution: Annotated[str, BeforeValidator(_normalize_resolution)] | None = declare_option(
        None, "Crop and resize the images to this size.", metavar="WxH", default_text="from the images"
    )
    alpha: Literal["flatten", "keep"] | None = declare_option(None, "Flatten transparency on white, or learn it.")
    cond: bool = declare_option(False, "Train a conditional model on the data set's labels.")
    mirror: bool = declare_option(False, "Also train on horizontally flipped images.", FORK)
    workers: int = declare_option(3, "Workers that load images, in each process.", FREE, ge=1, le=256)


class ModelOptions(Settings):
    model: str = declare_option("stylegan3", "A registered generator family.", metavar="NAME")
    cbase: int = declare_option(32768, "Scales the channel counts.", ge=1)
    cmax: int = declare_option(512, "The maximum channel count of a layer.", ge=1)
    generator_width: int = declare_option(1, "Multiplies cbase and cmax for the generator.", has_flag=False, ge=1)
    map_depth: int | None = declare_option(None, "Layers of the mapping network.", default_text="the family's", ge=0)
    fp32: bool = declare_option(False, "Build the networks for float32 only, without clamping.")
    magnitude_kimg: float = declare_option(20, "Half-life of the layers' input magnitudes.", has_flag=False, gt=0)
    generator: dict[str, Any] = declare_option({}, "The family's own settings.", has_flag=False)


class OptimizerOptions(Settings):
    batch: int | None = declare_option(
        None, "Images per iteration, over all GPUs.", default_text=str(DEFAULT_BATCH), ge=1, le=1 << 16
    )
    glr: float = declare_option(0.0025, "The generator's learning rate.", RESUME, ge=0)
    ema_kimg: float | None = declare_option(
        None, "Half-life of the generator's EMA.", default_text="batch * 10 / 32", ge=0
    )
    extra_ema_kimg: Annotated[tuple[HalfLife, ...], BeforeValidator(_split_numbers)] = declare_option(
        (),
        "Half-lives of further EMAs, which are also saved and measured.",
        metavar="LIST",
        default_text="none",
        max_length=8,
    )
    ema_rampup: float = declare_option(
        0.05, "Caps that half-life at this fraction of the images so far; 0 for no cap.", has_flag=False, ge=0
    )


class HardwareOptions(Settings):
    device: str | None = declare_option(
        None, "cpu, cuda or cuda:N.", FREE, metavar="NAME", default_text="a GPU, if any"
    )
    gpus: int | None = declare_option(
        None, "GPUs, or processes on a CPU.", FREE, default_text="all GPUs", ge=1, le=4096
    )
    batch_gpu: int | None = declare_option(
        None, "Images per pass on one GPU; gradients accumulate.", FREE, default_text="what fits", ge=1
    )
    precision: Literal["fp32", "fp16", "bf16"] | None = declare_option(
        None, "Of the high-resolution layers.", FREE, default_text="fp16 on a GPU, fp32 on a CPU"
    )
    nobench: bool = declare_option(False, "Disable cuDNN's benchmarking.", FREE)


class LoggingOptions(Settings):
    tick: float = declare_option(4, "Kimg between progress lines.", FREE, metavar="KIMG", gt=0, le=1e9)
    snap: int | None = declare_option(
        None,
        "Ticks between snapshots.",
        FREE,
        metavar="TICKS",
        default_text=f"{DEFAULT_SNAP}, or {SNAPSHOT_MINUTES} minutes if sooner",
        ge=1,
    )
    keep_snapshots: int | None = declare_option(
        None, "Keep only the best snapshot and this many of the newest.", FREE, default_text="all", ge=1
    )
    save_minutes: float = declare_option(5, "Between saves of the training state.", FREE, gt=0)
    metrics: Annotated[tuple[str, ...], BeforeValidator(split_names)] | None = declare_option(
        None,
        "Computed at each scheduled snapshot, or none.",
        FREE,
        metavar="LIST",
        default_text=f"{GPU_METRIC}; on a CPU, {CPU_METRIC}",
    )
    metric_samples: int | None = declare_option(
        None, "Samples for the metrics.", FREE, default_text="their standard count", ge=1, le=10_000_000
    )
    inception: str | None = declare_option(None, "The FID network's weights.", FREE, metavar="FILE")
    vgg16: str | None = declare_option(None, "VGG16's weights.", FREE, metavar="FILE")
    dinov2: str | None = declare_option(None, "DINOv2's weights, or small, base or large.", FREE, metavar="FILE")


GROUPS: dict[str, type[Settings]] = {
    "run": RunOptions,
    "data": DataOptions,
    "model": ModelOptions,
    "optimizer": OptimizerOptions,
    "hardware": HardwareOptions,
    "logging": LoggingOptions,
}
