"""Convert `.pkl` snapshots of NVlabs/stylegan3 and stylegan2-ada-pytorch. An inexact conversion raises `UserError`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from aliasfree.checkpoints import layout
from aliasfree.checkpoints.pickle_interpreter import OpaqueObject, UnknownObject
from aliasfree.checkpoints.snapshot import Provenance, assemble_network
from aliasfree.checkpoints.torch_format import is_tensor_dict
from aliasfree.checkpoints.unpickle import PickledModule
from aliasfree.families import GeneratorConfig, StyleGAN2Config
from aliasfree.networks import Discriminator, DiscriminatorConfig, Generator
from dnnlib.errors import UserError

PLACEHOLDER_CLASS = "torch.nn.modules.linear.Identity"  # Replaces a missing discriminator in an exported file.
EXTENSION_KEY = "aliasfree"  # The entry for our provenance and ADA state, which NVIDIA's code ignores.
GENERATOR_ARGUMENTS = ("z_dim", "c_dim", "w_dim", "img_resolution", "img_channels", "mapping_kwargs")
DISCRIMINATOR_ARGUMENTS = ("c_dim", "img_resolution", "img_channels", "architecture", "channel_base", "channel_max")
_UNSUPPORTED_SUFFIX = "and only StyleGAN3, StyleGAN2 and StyleGAN-XL can be reproduced. Use the code that made it"
# Options that have one value in every network that NVIDIA's commands make.
_FIXED_OPTIONS = {
    "activation": "lrelu",
    "kernel_size": 3,
    "mbstd_num_channels": 1,
    "resample_filter": [1, 3, 3, 1],
    "use_noise": True,
}
# Options that the tensor shapes imply, that select equivalent implementations, or that act only in
# training, as those of forks that freeze layers do.
_IGNORED_OPTIONS = re.compile(
    r"(embed|layer)_features|cmap_dim|fused_modconv(_default)?|(fp16_)?channels_last"
    r"|(.*_)?(freeze|frozen|train|training|trainable|mixing)(_.*|[A-Za-z])?"
)
# The attributes on which a module's result depends, beside its tensors.
_BEHAVIOR_ATTRIBUTES = frozenset(
    {"activation", "act_gain", "weight_gain", "bias_gain", "conv_clamp", "padding", "architecture", "use_noise"}
    | {"up", "down", "up_factor", "down_factor", "output_scale", "sampling_rate", "bandwidth", "num_channels"}
)


def read_metadata(contents: Mapping[Any, Any]) -> tuple[Provenance, dict[str, Tensor]]:
    """Return the provenance, and ADA's state if we exported the file."""
    match contents.get(EXTENSION_KEY):
        case None:
            values: dict[str, Any] = {}
            tensors: dict[str, Tensor] = {}
        case {"provenance": dict(values), "augment_pipe": dict(tensors)} if is_tensor_dict(tensors):
            values = {str(key): simplify_value(value) for key, value in values.items()}
        case _:
            raise UserError(f"its entry '{EXTENSION_KEY}' is damaged. Export it again")
    if isinstance(kwargs := contents.get("training_set_kwargs"), dict):
        scalars = {str(key): value for key, value in kwargs.items() if isinstance(value, str | int | float | None)}
        values["training_set_kwargs"] = scalars
    return Provenance.parse(values, "its provenance is invalid"), tensors


def build_generator(module: PickledModule | UnknownObject, name: str) -> Generator:
    module = _require_module(module, name, "Generator")
    synthesis, mapping = module.get_child("synthesis"), module.get_child("mapping")
    options = _read_options(module, GENERATOR_ARGUMENTS)
    options["map_depth"] = simplify_value(mapping.get_attribute("num_layers"))
    options["w_avg_beta"] = simplify_value(mapping.get_attribute("w_avg_beta"))
    source = f"its network {name} is not supported"
    if "b4" not in synthesis.get_children():
        return _rebuild_network(Generator, GeneratorConfig.parse(options, source), module, name)
    config = StyleGAN2Config.parse(_read_precision(synthesis) | drop_architecture(options, name), source)
    return _rebuild_network(Generator, config, module, name)


def build_discriminator(module: PickledModule | UnknownObject, name: str) -> Discriminator:
    module = _require_module(module, name, "Discriminator")
    options = _read_precision(module) | _read_options(module, DISCRIMINATOR_ARGUMENTS)
    for key in ("w_avg_beta", "lr_multiplier"):  # Of the label mapping, which has no `w_avg`.
        options.pop(key, None)
    if options.get("c_dim"):
        options["map_depth"] = simplify_value(module.get_child("mapping").get_attribute("num_layers"))
    config = DiscriminatorConfig.parse(options, f"its network {name} is not supported")
    return _rebuild_network(Discriminator, config, module, name)


def read_augment_state(module: Any, name: str) -> dict[str, Tensor]:
    if is_tensor_dict(module):  # A script has saved what `load_network_pkl` gave it.
        return module
    return _require_module(module, name, "AugmentPipe").get_tensors()


def _require_module(module: Any, name: str, class_name: str) -> PickledModule:
    """Reject another project's network. The error names the project if it is recognized."""
    if isinstance(module, UnknownObject):
        is_r3gan = any(path.startswith("R3GAN") for path in module.global_paths)
        raise UserError(
            f"{name} is {'an R3GAN network' if is_r3gan else f'a {module.path!r:.80}'}, {_UNSUPPORTED_SUFFIX}"
        )
    if not isinstance(module, PickledModule):
        raise UserError(f"its {name} is a {type(module).__name__}, not a network")
    modules = module.get_modules()
    if "WidthPerStage" in module.get_attribute("_init_kwargs", dict) or "Model" in modules:
        raise UserError(f"{name} is an R3GAN network, {_UNSUPPORTED_SUFFIX}")
    if module.class_name != class_name:
        raise UserError(f"{name} is a {module.class_name!r:.80}, {_UNSUPPORTED_SUFFIX}")
    for path, submodule in modules.items():
        for value in (submodule,) if isinstance(submodule, UnknownObject) else submodule.state.values():
            if isinstance(value, UnknownObject):
                raise UserError(f"{name}.{path} holds a {value.path!r:.80}, {_UNSUPPORTED_SUFFIX}")
    return module


def _read_options(module: PickledModule, names: tuple[str, ...]) -> dict[str, Any]:
    arguments = module.get_attribute("_init_args", tuple | list)
    return convert_arguments(names, arguments, module.get_attribute("_init_kwargs", dict))


def convert_arguments(names: tuple[str, ...], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of one of NVIDIA's constructors, flattened and with the names of our config fields."""
    options = {}
    for name, value in (dict(zip(names, arguments, strict=False)) | dict(keywords)).items():
        for key, option_value in value.items() if isinstance(value, Mapping) else [(name, value)]:
            is_default = key in _FIXED_OPTIONS and simplify_value(option_value) == _FIXED_OPTIONS[key]
            if not (is_default or _IGNORED_OPTIONS.fullmatch(str(key))):
                is_depth = (name, key) == ("mapping_kwargs", "num_layers")
                options["map_depth" if is_depth else str(key)] = simplify_value(option_value)
    size = options.pop("img_resolution", None)
    return options | {"img_size": size if isinstance(size, list) else (size, size)}


def drop_architecture(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    if (architecture := options.get("architecture", "skip")) != "skip":
        raise UserError(f"{name} has the architecture {architecture!r}, and only StyleGAN2's 'skip' can be reproduced")
    return {key: value for key, value in options.items() if key != "architecture"}


def _read_precision(network: PickledModule) -> dict[str, Any]:
    """The two code bases have different defaults for these, so they are read from the layers."""
    blocks = [block for name, block in network.get_children().items() if re.fullmatch(r"b\d+", name)]
    layers = [block.get_child("conv1") for block in blocks if "conv1" in block.get_children()]
    if not layers:
        raise UserError(f"its {network.class_name!r:.80} has no block with a 'conv1', so it is not one of StyleGAN's")
    return {
        "conv_clamp": simplify_value(layers[0].get_attribute("conv_clamp")),
        "num_fp16_res": sum(bool(simplify_value(block.state.get("use_fp16"))) for block in blocks),
    }


def _rebuild_network(network_class: Any, config: Any, module: PickledModule, name: str) -> Any:
    """Build a network from the weights of `module`, and check that its `_BEHAVIOR_ATTRIBUTES` match."""
    network, modules = assemble_network(network_class, config, module.get_tensors(), name), module.get_modules()
    for path, _ in network.named_modules():
        if path not in modules:
            raise UserError(f"it lacks the module {name}.{path}")
        state = modules[path].state
        for key, expected in layout.get_record(network, path)[1].items():
            if (
                key in _BEHAVIOR_ATTRIBUTES
                and key in state
                and not _is_equal(actual := simplify_value(state[key]), expected)
            ):
                raise UserError(f"{name}.{path} has {key} = {actual!r:.40}, and only {expected!r} can be reproduced")
    return network


def _is_equal(actual: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(actual, int | float):
        return math.isclose(actual, expected, rel_tol=1e-6)
    return bool(actual == expected)


def simplify_value(value: Any) -> Any:
    """Return a scalar or a list of scalars, which is safe to compare and print, or else an `OpaqueObject`."""
    is_sequence = isinstance(value, list | tuple)
    items = [item.item() if isinstance(item, np.generic) else item for item in (value if is_sequence else [value])]
    if not all(isinstance(item, str | int | float | None) for item in items):
        return OpaqueObject()
    return items if is_sequence else items[0]
