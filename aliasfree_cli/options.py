"""Options and value types that several commands share."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from aliasfree import defaults, parameters
from aliasfree.outputs import parse_output_file
from aliasfree.parameters import MAX_GRID_SIDE, MAX_IMAGES, SEED_COUNT, parse_path

if TYPE_CHECKING:
    from aliasfree.extractors import Weights

Decorator = Callable[[Any], Any]

log = logging.getLogger(__name__)


def build_flag(*names: str, annotation: Any, default: Any = None, help: str, **settings: Any) -> Decorator:
    """Return an option with the range or the choices of `annotation`, whose help shows `default`."""
    shown_default = "" if default is None else f"  [default: {format_value(default)}]"
    return click.option(
        *names,
        type=build_type(annotation),
        default=None if default is None else format_value(default),
        help=help + shown_default,
        **settings,
    )


def build_type(annotation: Any) -> Any:
    """Convert a type of `aliasfree.parameters` to one for click. A parser function is returned unchanged."""
    if get_origin(annotation) is Literal:
        return click.Choice(get_args(annotation), case_sensitive=False)
    if not get_args(annotation):
        return annotation
    number_type, field = get_args(annotation)
    minimum, maximum = field.metadata[0].ge, field.metadata[1].le
    return click.IntRange(minimum, maximum) if number_type is int else _build_float_parser(minimum, maximum)


def _parse_finite(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"'{text:.60}' is not a number. Write it like 0.5.") from None
    if not math.isfinite(value):
        raise ValueError(f"{text} is not a finite number.")
    return value


def _build_float_parser(low: float, high: float) -> Callable[[str], float]:
    """Unlike click's ranges, this refuses NaN."""

    def parse_number(text: str) -> float:
        if not low <= (value := _parse_finite(text)) <= high:
            raise ValueError(f"{text} is not between {low:g} and {high:g}.")
        return value

    return parse_number


def format_value(value: Any) -> str:
    """Spell `value` as a flag takes it."""
    if isinstance(value, range):
        return f"{value[0]}-{value[-1]}"
    if isinstance(value, tuple):
        return ("x" if isinstance(value[0], int) else ",").join(map(format_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def parse_truncation(text: str) -> float:
    return float(build_type(parameters.Truncation)(text))


def get_given_flags(*names: str) -> list[str]:
    """The flags on the current command line, of the parameters in `names`."""
    context = click.get_current_context()
    return [
        parameter.opts[0]
        for parameter in context.command.params
        if parameter.name in names and context.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE
    ]


def drop_absent(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that are not given and have no default, so that the library's defaults apply."""
    return {name: value for name, value in arguments.items() if value not in (None, ())}


def refuse_flags(*names: str, reason: str) -> None:
    """Raise a usage error if any parameter in `names` is given. `reason` continues a sentence about its flag."""
    for flag in get_given_flags(*names):
        raise click.UsageError(f"{flag} {reason}. Omit it.")


def report_ignored_flags(*names: str, reason: str) -> None:
    """For flags that NVlabs/stylegan3 accepts without effect, whose command lines must still run."""
    for flag in get_given_flags(*names):
        log.warning("%s is ignored: %s.", flag, reason)


def switch(name: str, help: str, default: bool | None = None) -> Decorator:
    """A boolean that is given bare, or with a value as in `--mirror=1`."""
    help += "  [default: 1]" if default else ""
    return click.option(name, type=bool, is_flag=False, flag_value=True, default=default, metavar="[0|1]", help=help)


NETWORK_HELP = "A snapshot or .pkl file, a run directory or RUN/best, a URL or a model's name."
network = click.option("--network", required=True, metavar="SOURCE", help=NETWORK_HELP)
trunc = build_flag(
    "--trunc",
    annotation=parameters.Truncation,
    default=defaults.TRUNC,
    metavar="PSI",
    help="Truncation; below 1, images are more typical.",
)
class_name = click.option(
    "--class", "class_name", metavar="CLASS", help="A conditional network's class name, class index or label vector."
)
noise_mode = build_flag(
    "--noise-mode", annotation=parameters.NoiseModeName, default=defaults.NOISE_MODE, help="StyleGAN2's noise."
)
latents = click.option(
    "--latents",
    "--projected-w",
    type=parse_path,
    multiple=True,
    metavar="FILE",
    help="An .npz or .npy file of W latents, after any seeds. May be repeated.",
)
outdir = build_flag(
    "--outdir", annotation=parse_path, default=defaults.OUTDIR, metavar="DIR", help="The output directory."
)
overwrite = click.option(
    "--overwrite",
    type=bool,
    is_flag=False,
    flag_value=True,
    default=False,
    metavar="[0|1]",
    expose_value=False,  # `aliasfree_cli.outputs` reads it from the context.
    callback=lambda context, option, value: context.meta.update(overwrite=value),
    help="Replace existing files that this command did not write.",
)
batch = build_flag(
    "--batch", annotation=parameters.BatchSize, help="Images in a batch.  [default: by the model's size]"
)
precision = build_flag(
    "--precision",
    annotation=parameters.Precision,
    help="Of the high-resolution layers.  [default: fp16 on a GPU, fp32 on a CPU]",
)
device = click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
_WEIGHTS = {
    "--inception": "A copy of the FID network's weights.  [default: download them]",
    "--vgg16": "A copy of VGG16's weights.  [default: download them]",
    "--dinov2": "A copy of DINOv2's weights, or small, base or large.  [default: download the standard ones]",
}


def weights(*names: str) -> Decorator:
    """The options that name pretrained weights: those in `names`, or all."""

    def decorate(command: Any) -> Any:
        for name in reversed(names or _WEIGHTS):
            command = click.option(name, metavar="FILE", help=_WEIGHTS[name])(command)
        return command

    return decorate


def pop_weights(arguments: dict[str, Any], features: str | None = None) -> "Weights":
    """Remove the options of `weights` from `arguments`. With `features`, those of other extractors are refused."""
    sources = {flag[2:]: arguments.pop(flag[2:], None) for flag in _WEIGHTS}
    if features:
        refuse_flags(*(sources.keys() - {features}), reason=f"does not apply to --features={features}")

    from aliasfree.extractors import Weights

    return Weights(**sources)


def seed(help: str) -> Decorator:
    return build_flag("--seed", annotation=parameters.Seed, default=defaults.SEED, metavar="SEED", help=help)


def translate(help: str) -> Decorator:
    return build_flag("--translate", annotation=parse_translation, default=defaults.TRANSLATE, metavar="X,Y", help=help)


def rotate(help: str) -> Decorator:
    return build_flag("--rotate", annotation=parameters.Rotation, default=defaults.ROTATE, metavar="DEGREES", help=help)


def output(default: str | None, *suffixes: str, flag: str = "--output") -> Decorator:
    """The output file, whose suffix determines its format."""

    def parse_output(text: str) -> Path:
        return parse_output_file(text, suffixes)

    choice: dict[str, Any] = {"default": default, "show_default": True} if default else {"required": True}
    return click.option(
        flag, type=parse_output, metavar="FILE", help=f"The {' or '.join(suffixes)} file to write.", **choice
    )


def parse_seeds(text: str) -> list[int]:
    """`0,1,4-6` is 0, 1, 4, 5 and 6."""
    return _concatenate([_parse_range(part) for part in text.strip(", ").split(",")])


def parse_styles(text: str) -> list[int]:
    try:
        return parse_seeds(text)
    except ValueError:
        raise ValueError(f"'{text:.60}' is not a list of styles. Write it like 0-3,7.") from None


def parse_sources(text: str) -> list[int | Path]:
    """Seeds, ranges and latent files, as in `0,4-6,face.npz`."""
    parts = [part.strip() for part in text.strip(", ").split(",")]
    return _concatenate(
        [[parse_path(part)] if part.lower().endswith((".npz", ".npy")) else _parse_range(part) for part in parts]
    )


def _parse_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)\s*(?:-\s*(\d+))?", text.strip())
    if not match:
        raise ValueError(f"'{text:.60}' is neither a seed nor a range. Write seeds like 0,1,4-6.")
    first, last = float(match[1]), float(match[2] or match[1])  # Unlike `int`, this takes any number of digits.
    if not first <= last < SEED_COUNT:
        raise ValueError(f"'{text:.60}' must count upwards and stay below {SEED_COUNT}.")
    return range(int(first), int(last) + 1)


def _concatenate[Item](parts: list[Sequence[Item]]) -> list[Item]:
    if sum(map(len, parts)) > MAX_IMAGES:
        raise ValueError(f"that is more than the limit of {MAX_IMAGES:,} seeds. Make them in several calls.")
    return list(chain.from_iterable(parts))


def parse_grid(text: str) -> tuple[int, int]:
    """`4x2`, or `4,2`, is four columns and two rows."""
    match = re.fullmatch(r"(\d+)\s*[xX\u00d7,]\s*(\d+)", text.strip())
    if not match or not all(1 <= float(side) <= MAX_GRID_SIDE for side in match.groups()):
        raise ValueError(f"'{text:.60}' is not a grid. Write columns and rows from 1 to {MAX_GRID_SIDE:,}, like 4x2.")
    return int(float(match[1])), int(float(match[2]))


def sampling(command: Any) -> Any:
    """The options of a diffusion model's sampler. They reach the command as one dictionary, of those that are given."""

    def collect_value(context: click.Context, option: click.Parameter, value: Any) -> None:
        context.params.setdefault("sampling", {}).update({} if value is None else {option.name: value})

    for name, annotation, help, default in (
        ("--variance", parameters.Variance, "DDPM's noise", "the model's own"),
        ("--eta", float, "DDIM's noise, from 0 to 1", defaults.ETA),
        ("--spacing", parameters.Spacing, "of the steps", defaults.SPACING),
        ("--steps", int, "denoising steps", f"{defaults.DDIM_STEPS} for DDIM, all for DDPM"),
        ("--sampler", parameters.SamplerName, "the sampler", defaults.SAMPLER),
    ):
        help = f"Diffusion: {help}.  [default: {format_value(default)}]"
        command = build_flag(name, annotation=annotation, help=help, callback=collect_value, expose_value=False)(
            command
        )
    return command


def combine_sources(seeds: list[int] | None, latents: tuple[Path, ...]) -> list[int | Path]:
    if not (seeds or latents):
        raise click.UsageError("Missing option '--seeds'. Give seeds such as 0-9, or a file with --latents.")
    sources: list[int | Path] = [*(seeds or []), *latents]
    check_class_applies(sources)
    return sources


def check_class_applies(sources: list[int | Path]) -> None:
    if not any(isinstance(source, int) for source in sources) and not get_given_flags("mix_seed"):
        refuse_flags("class_name", reason="applies to seeds only, since a W latent already includes its label")


def parse_translation(text: str) -> tuple[float, float]:
    """A translation, `X,Y`."""
    if text.count(",") != 1:
        raise ValueError(f"'{text}' is not two numbers. Write them like 0.3,-0.1.")
    x, y = map(build_type(parameters.Shift), text.split(","))
    return x, y
