"""Converts the generators in the `.pkl` files of autonomousvision/stylegan-xl."""

import re
from typing import Any

from torch import Tensor

from aliasfree.checkpoints.foreign.inference import is_same_filter
from aliasfree.checkpoints.foreign.nvidia import simplify_value
from aliasfree.checkpoints.snapshot import assemble_network
from aliasfree.checkpoints.unpickle import PickledModule
from aliasfree.families.stylegan_xl import StyleGANXLConfig
from aliasfree.networks import Generator
from aliasfree.networks.schedule import LayerSpec
from dnnlib.errors import UserError


def is_generator(module: Any) -> bool:
    """Its mapping network embeds a class with a table."""
    if not isinstance(module, PickledModule):
        return False
    embedding = module.get_modules().get("mapping.embed")
    return module.class_name == "SuperresGenerator" or getattr(embedding, "class_name", None) == "Embedding"


def build_generator(module: PickledModule, name: str) -> Generator:
    """The stem and its super-resolution stages become one sequence of consecutively numbered layers."""
    synthesis, mapping = module.get_child("synthesis"), module.get_child("mapping")
    names = [str(simplify_value(key)) for key in synthesis.get_attribute("layer_names", list)]
    layers, tensors = [synthesis.get_child(key) for key in names], module.get_tensors()
    sizes = [int(match[1]) for key in names if (match := re.fullmatch(r"L\d+_(\d{1,5})_\d+", key))]
    if not 0 < len(sizes) == len(layers):
        raise UserError(f"its {name} has no layers with StyleGAN3's names, so it is damaged")
    values = {
        **_read_values(mapping, "z_dim", "c_dim", "w_dim", "w_avg_beta", map_depth="num_layers"),
        **_read_values(synthesis, "output_scale", "num_fp16_res", "channel_base", "channel_max", "img_channels"),
        **_read_values(layers[0], "conv_clamp", "magnitude_ema_beta"),
        "img_size": (_read_values(module, "img_resolution")["img_resolution"],) * 2,
        "lr_multiplier": _read_values(mapping.get_child("fc0"), "bias_gain")["bias_gain"],
        "embedding_shape": tuple(_read_values(mapping.get_child("embed"), "num_embeddings", "embedding_dim").values()),
        "fourier_input": _read_signal(layers[0], "in", sizes[0])
        | _read_values(synthesis.get_child("input"), cutoff="bandwidth"),
        "layers": list(map(_read_layer, layers, [sizes[0], *sizes], sizes)),
    }
    config = StyleGANXLConfig.parse(values, f"its StyleGAN-XL network {name} is not supported")
    for key, layer, spec in zip(names, layers, table := config.build_layer_table(), strict=True):
        _check_layer(layer, spec, f"{name}.synthesis.{key}")
    renamed = {f"synthesis.{key}": f"synthesis.{spec.name}" for key, spec in zip(names, table, strict=True)}

    def rename_tensor(key: str) -> str:
        prefix = ".".join(key.split(".")[:2])
        return renamed.get(prefix, prefix) + key.removeprefix(prefix)

    converted = {rename_tensor(key): tensor for key, tensor in tensors.items()}
    if len(converted) < len(tensors):
        raise UserError(f"its {name} has a layer that its `layer_names` omits, so it is damaged")
    return assemble_network(Generator, config, converted, name)


def _read_values(module: PickledModule, *names: str, **renamed: str) -> dict[str, Any]:
    return {
        key: simplify_value(module.get_attribute(name))
        for key, name in (dict(zip(names, names, strict=True)) | renamed).items()
    }


def _read_signal(layer: PickledModule, side: str, size: int) -> dict[str, Any]:
    names = {"channels": "channels", "rate": "sampling_rate", "cutoff": "cutoff", "half_width": "half_width"}
    return _read_values(layer, **{key: f"{side}_{name}" for key, name in names.items()}) | {"size": (size, size)}


def _read_layer(layer: PickledModule, input_size: int, output_size: int) -> dict[str, Any]:
    design = _read_values(
        layer, "filter_size", kernel="conv_kernel", radial="down_radial", lrelu_rate="tmp_sampling_rate"
    )
    return design | {"input": _read_signal(layer, "in", input_size), "output": _read_signal(layer, "out", output_size)}


def _check_layer(layer: PickledModule, spec: LayerSpec, name: str) -> None:
    expected = {"up_factor": spec.up, "down_factor": spec.down, "padding": list(spec.padding)}
    for key, actual in _read_values(layer, *expected).items():
        if actual != expected[key]:
            raise UserError(f"{name} has {key} = {actual!r:.40}, and only {expected[key]!r} can be reproduced")
    tensors: dict[str, Tensor] = layer.get_tensors()
    for key, taps in (("up_filter", spec.design_up_filter()), ("down_filter", spec.design_down_filter())):
        if taps is not None and not is_same_filter(tensors.get(key), taps):
            raise UserError(f"{name}.{key} is not the filter that its settings give, so fine-tuning would change it")
