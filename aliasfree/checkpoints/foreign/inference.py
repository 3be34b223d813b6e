"""Builds networks from tensors with NVIDIA's names, by inferring the settings from their shapes and filters."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor

from aliasfree.checkpoints.snapshot import assemble_network
from aliasfree.families import GeneratorConfig, StyleGAN2Config
from aliasfree.networks import Discriminator, DiscriminatorConfig, Generator
from aliasfree.networks.schedule import LayerSpec, build_layer_table
from dnnlib.errors import UserError
from torch_utils.ops.filters import build_binomial_filter

# The values that are tried, NVIDIA's first. Other settings that shape the filters must have their defaults.
CRITICAL_COUNTS, FIRST_CUTOFFS, FILTER_SIZES = (2, 1, 3, 4, 0), (2, 1, 3, 4), (6, 4, 8, 2)
FILTER_TOLERANCE = 1e-3  # Admits filters that were saved in float16.

Tensors = Mapping[str, Tensor]


def build_generator(tensors: Tensors, name: str, **settings: Any) -> Generator:
    """`settings` are those that the tensors do not show, such as `conv_clamp`."""
    if "mapping.embed.weight" in tensors and (
        "mapping.embed_proj.weight" in tensors or "mapping.embed.bias" not in tensors
    ):
        raise UserError("it is a state dict of StyleGAN-XL, which lacks the layers' rates. Give the model's .pkl file")
    settings |= _infer_mapping(tensors, name)
    if "synthesis.b4.const" in tensors:
        widths = _read_widths(tensors, r"synthesis\.b(\d{1,4})\.conv1\.weight")
        channels = _get_shape(tensors, f"synthesis.b{max(widths, default=4)}.torgb.weight", 4, name)[0]
        settings |= _infer_pyramid(widths, _get_shape(tensors, "synthesis.b4.const", 3, name)[1:])
        config = StyleGAN2Config.parse(settings | {"img_channels": channels}, f"its network {name} is not supported")
        return assemble_network(Generator, config, _add_filters(tensors, config.build_template()), name)
    identity = {"synthesis.input.transform": torch.eye(3)}  # Encoders' files may omit it.
    return assemble_network(Generator, _infer_alias_free(tensors, settings, name), identity | dict(tensors), name)


def build_discriminator(tensors: Tensors, name: str, **settings: Any) -> Discriminator:
    widths = _read_widths(tensors, r"b(\d{1,4})\.conv0\.weight")
    widths[4] = _get_shape(tensors, "b4.conv.weight", 4, name)[0]
    settings |= _infer_pyramid(widths, (4, 4)) | {
        "img_channels": _get_shape(tensors, f"b{max(widths)}.fromrgb.weight", 4, name)[1],
        "architecture": "resnet" if "b8.skip.weight" in tensors else "orig",
    }
    if "mapping.embed.weight" in tensors:
        settings |= {
            "c_dim": _get_shape(tensors, "mapping.embed.weight", 2, name)[1],
            "map_depth": _count_depth(tensors),
        }
    config = DiscriminatorConfig.parse(settings, f"its network {name} is not supported")
    with torch.device("meta"):
        template = Discriminator(config)
    return assemble_network(Discriminator, config, _add_filters(tensors, template), name)


def get_convolution_name(index: int) -> str:
    """Of StyleGAN2's convolutions, which other programs number consecutively."""
    return f"synthesis.b{4 << (index + 1) // 2}.conv{1 - index % 2}"


def _get_shape(tensors: Tensors, key: str, rank: int, name: str) -> torch.Size:
    if key not in tensors or tensors[key].ndim != rank:
        raise UserError(
            f"it lacks a tensor {name}.{key} of {rank} dimensions, so it is not a complete StyleGAN network"
        )
    return tensors[key].shape


def _count_depth(tensors: Tensors) -> int:
    return sum(bool(re.fullmatch(r"mapping\.fc\d+\.weight", key)) for key in tensors)


def _infer_mapping(tensors: Tensors, name: str) -> dict[str, int]:
    (w_dim,), depth = _get_shape(tensors, "mapping.w_avg", 1, name), _count_depth(tensors)
    c_dim = _get_shape(tensors, "mapping.embed.weight", 2, name)[1] if "mapping.embed.weight" in tensors else 0
    input_count = _get_shape(tensors, "mapping.fc0.weight", 2, name)[1] if depth else w_dim
    return {"z_dim": input_count - w_dim * bool(c_dim), "c_dim": c_dim, "w_dim": w_dim, "map_depth": depth}


def _read_widths(tensors: Tensors, pattern: str) -> dict[int, int]:
    """The channel count at each resolution."""
    matches = ((re.fullmatch(pattern, key), tensor) for key, tensor in tensors.items() if tensor.ndim == 4)
    return {int(match[1]): tensor.shape[0] for match, tensor in matches if match}


def _infer_pyramid(widths: Mapping[int, int], first_size: tuple[int, ...]) -> dict[str, Any]:
    size = tuple(side * max(widths, default=4) // 4 for side in first_size)
    base = max((resolution * width for resolution, width in widths.items() if width > 1), default=1)
    return {"img_size": size, "channel_base": base, "channel_max": max(widths.values(), default=1)}


def _add_filters(tensors: Tensors, template: torch.nn.Module) -> dict[str, Tensor]:
    """Other programs do not store StyleGAN2's constant filter."""
    keys = [key for key in template.state_dict() if key.endswith("resample_filter")]
    return {key: build_binomial_filter() for key in keys} | dict(tensors)


def _infer_alias_free(tensors: Tensors, settings: dict[str, Any], name: str) -> GeneratorConfig:
    """The first design whose layers have the stored names and filters."""
    pattern = r"synthesis\.(L(\d{1,2})_(\d{1,5})_(\d{1,5}))\.weight"
    matches = sorted(filter(None, (re.fullmatch(pattern, key) for key in tensors)), key=lambda match: int(match[2]))
    if len(matches) < 3:
        raise UserError(f"its {name} has neither StyleGAN2's blocks nor StyleGAN3's layers")
    names, sizes, widths = (
        [match[1] for match in matches],
        *([int(match[group]) for match in matches] for group in (3, 4)),
    )
    first_filter = tensors.get(f"synthesis.{names[0]}.down_filter", torch.ones(0))
    settings = settings | {
        "img_size": (sizes[-1],) * 2,
        "img_channels": widths[-1],
        "num_layers": len(names) - 1,
        "channel_max": max(widths[:-1]),
        "conv_kernel": _get_shape(tensors, matches[0][0], 4, name)[2],
        "use_radial_filters": first_filter.ndim == 2,
    }
    source = f"its network {name} is not supported"
    for design in _list_designs(max(first_filter.shape, default=0), len(names) - 1):
        table = build_layer_table(GeneratorConfig.parse(settings | design | {"margin_size": 0}, source))
        margin = (sizes[0] - table[0].output.size[1]) // 2
        base = _choose_channel_base([spec.output.cutoff for spec in table[:-1]], widths[:-1])
        with suppress(UserError):
            config = GeneratorConfig.parse(settings | design | {"margin_size": margin, "channel_base": base}, source)
            if [spec.name for spec in build_layer_table(config)] == names and all(
                _has_filters(spec, key, tensors) for spec, key in zip(table, names, strict=True)
            ):
                return config
    raise UserError(
        f"the layers and filters of its {name} match no usual StyleGAN3 design, and a state dict has no settings. "
        "Load it into training.networks_stylegan3.Generator with its own arguments, and save that with torch.save"
    )


def _list_designs(tap_count: int, layer_count: int) -> Iterator[dict[str, int]]:
    for cutoff, critical_count, size in product(FIRST_CUTOFFS, CRITICAL_COUNTS, FILTER_SIZES):
        if critical_count < layer_count and tap_count in (0, 2 * size, 4 * size):
            design = {"first_cutoff": cutoff, "num_critical": critical_count, "filter_size": size}
            yield design | {"lrelu_upsampling": tap_count // size or 1}


def _choose_channel_base(cutoffs: list[float], widths: list[int]) -> int:
    """The roundest number that gives these widths, as it also sizes a new discriminator."""
    pairs = list(zip(cutoffs, widths, strict=True))
    low = max((2 * cutoff * (width - 0.5) for cutoff, width in pairs if width > 1), default=1)
    high = min((2 * cutoff * (width + 0.5) for cutoff, width in pairs if width < max(widths)), default=2 * low)
    multiples = ((math.floor(low / (1 << power)) + 1) << power for power in range(24, -1, -1))
    return next((value for value in multiples if value < high), math.ceil(low))


def _has_filters(spec: LayerSpec, layer_name: str, tensors: Tensors) -> bool:
    for key, expected in (("up_filter", spec.design_up_filter()), ("down_filter", spec.design_down_filter())):
        actual = tensors.get(f"synthesis.{layer_name}.{key}")
        if expected is not None and not is_same_filter(actual, expected):
            return False
    return True


def is_same_filter(actual: Tensor | None, expected: Tensor) -> bool:
    if actual is None or actual.shape != expected.shape or not actual.is_floating_point():
        return False
    return bool((actual.float() - expected).abs().max() <= FILTER_TOLERANCE * expected.abs().max())
