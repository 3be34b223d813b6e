"""Converts the TensorFlow pickles of NVlabs/stylegan2 and NVlabs/stylegan2-ada: a tuple (G, D, Gs)."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from aliasfree.checkpoints.foreign import inference
from aliasfree.checkpoints.foreign.nvidia import drop_architecture, simplify_value
from aliasfree.checkpoints.pickle_interpreter import UnknownObject
from aliasfree.checkpoints.unpickle import convert_array
from aliasfree.networks import Discriminator, Generator
from dnnlib.errors import UserError

MAX_VARIABLES = 4096
_REMEDY = "and only StyleGAN2 can be reproduced. Use the code that made it"
_FIXED_OPTIONS = {
    "nonlinearity": "lrelu",
    "mapping_nonlinearity": "lrelu",
    "normalize_latents": True,
    "use_noise": True,
    "resample_kernel": [1, 3, 3, 1],
    "score_size": 1,
    "score_max": 1,
    "use_pagan": False,
    "use_spectral_norm": False,
    "adaptive_dropout": 0,
}
# Options that are read below, that the variables' shapes imply, or that do not change a network's result.
_ACCEPTED_OPTIONS = re.compile(
    r"architecture|conv_clamp|num_fp16_res|mapping_(lrmul|layers|fmaps)|mbstd_(group_size|num_features)|(d?latent|label)_size"
    r"|dlatent_(avg_beta|broadcast)|fmap_(base|decay|min|max|const)|label_fmaps|resolution(_[hw])?|num_channels|min_[hw]|res_log2"
    r"|truncation_\w+|style_mixing_prob|randomize_noise|fused_modconv|dtype|impl|structure|freeze_layers|augment_strength"
)
_LAYER_NAMES = {
    "Conv": "conv",
    "Conv0": "conv0",
    "Conv0_up": "conv0",
    "Conv1": "conv1",
    "Conv1_down": "conv1",
    "Skip": "skip",
    "FromRGB": "fromrgb",
    "ToRGB": "torgb",
    "Dense0": "fc",
}


def is_network(value: Any) -> bool:
    return isinstance(value, UnknownObject) and value.path.startswith(("dnnlib.tflib.", "tfutil."))


def build_generator(network: Any, name: str) -> Generator:
    options, variables = _read_network(network, name)
    for pattern, kind in (
        ("StyleMod", "a StyleGAN of 2018"),
        ("ToRGB_lod", "a progressively grown GAN"),
    ):
        if any(pattern in key for key in variables):
            raise UserError(f"{name} is {kind}, {_REMEDY}")
    options = drop_architecture(options, name)
    if (level := variables.pop("lod", None)) is not None and level.any():
        raise UserError(f"{name} is a progressively grown GAN, {_REMEDY}")
    settings = _read_precision(options, name) | {
        "lr_multiplier": options.get("mapping_lrmul", 0.01),
        "w_avg_beta": options.get("dlatent_avg_beta") or 0.995,
    }
    if (table := variables.pop("LabelConcat/weight", None)) is not None:  # It has no bias and no run-time gain.
        variables["LabelEmbed/weight"] = table * math.prod(table.shape[:1]) ** 0.5
        variables["LabelEmbed/bias"], settings["normalize_jointly"] = table.new_zeros(table.shape[-1:]), True
    return inference.build_generator(_convert_variables(variables, _convert_generator_variable, name), name, **settings)


def build_discriminator(network: Any, name: str) -> Discriminator:
    options, variables = _read_network(network, name)
    tensors = _convert_variables(variables, _convert_discriminator_variable, name)
    if options.get("label_size") and "mapping.embed.weight" not in tensors:
        raise UserError(f"{name} has a logit for each class, whereas ours projects on the label")
    if not isinstance(multiplier := options.get("mapping_lrmul", 0.1), int | float):
        raise UserError(f"{name} has mapping_lrmul = {multiplier!r:.40}, which is not a number")
    # Our discriminator's mapping network has a learning rate multiplier of 0.01.
    tensors |= {key: tensor * (multiplier / 0.01) for key, tensor in tensors.items() if key.startswith("mapping.fc")}
    group_size = options.get("mbstd_group_size", None if network.state.get("build_func_name") == "D_main" else 4)
    return inference.build_discriminator(tensors, name, mbstd_group_size=group_size, **_read_precision(options, name))


def _read_network(network: Any, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options and the variables of a network and its components."""
    state = network.state if is_network(network) and isinstance(network.state, dict) else {}
    components = state.get("components") or {}
    if not (state and isinstance(components, dict) and all(map(is_network, components.values()))):
        raise UserError(f"its {name} is not a complete TensorFlow network")
    options: dict[str, Any] = {}
    variables: dict[str, Tensor] = {}
    array_ids: set[int] = set()
    for part in (state, *(component.state for component in components.values())):
        match part:
            case {"static_kwargs": dict(arguments), "variables": list(pairs)} if (
                len(pairs) + len(variables) <= MAX_VARIABLES
            ):
                options |= {str(key): simplify_value(value) for key, value in arguments.items()}
            case _:
                raise UserError(f"its {name} is not a complete TensorFlow network")
        for pair in pairs:
            # Each array is converted once, so the tensors take no more memory than the file.
            if (
                not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str))
                or id(pair[1]) in array_ids
            ):
                raise UserError(f"its {name} has a variable that is damaged or occurs twice")
            array_ids.add(id(pair[1]))
            variables[pair[0]] = convert_array(pair[1])
    return options, variables


def _read_precision(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Also refuses the options that we cannot reproduce."""
    for key, value in options.items():
        if not (_ACCEPTED_OPTIONS.fullmatch(key) or (key in _FIXED_OPTIONS and value == _FIXED_OPTIONS[key])):
            raise UserError(f"{name} has the option {key:.80} = {value!r:.40}, {_REMEDY}")
    return {"conv_clamp": options.get("conv_clamp"), "num_fp16_res": options.get("num_fp16_res", 0)}


def _convert_variables(
    variables: Mapping[str, Tensor], convert: Callable[[str, Tensor], tuple[str, Tensor] | None], name: str
) -> dict[str, Tensor]:
    tensors = {}
    for key, tensor in variables.items():
        if key.endswith("weight"):  # (in, out), or (height, width, in, out).
            tensor = tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor.transpose(0, -1)
        if not (converted := convert(key, tensor)):
            raise UserError(f"its variable {name}/{key:.100} is unknown, {_REMEDY}")
        tensors[converted[0]] = converted[1]
    return tensors


def _convert_mapping_variable(key: str, tensor: Tensor) -> tuple[str, Tensor] | None:
    if match := re.fullmatch(r"(?:LabelEmbed|(?:Dense|Mapping)(\d+))/(weight|bias)", key):
        return f"mapping.{'embed' if match[1] is None else 'fc' + match[1]}.{match[2]}", tensor
    return None


def _convert_generator_variable(key: str, tensor: Tensor) -> tuple[str, Tensor] | None:
    if key in ("dlatent_avg", "4x4/Const/const"):
        return ("mapping.w_avg", tensor) if key == "dlatent_avg" else ("synthesis.b4.const", tensor.squeeze(0))
    if match := re.fullmatch(r"noise(\d\d?)", key):
        return f"{inference.get_convolution_name(int(match[1]))}.noise_const", tensor.squeeze(0).squeeze(0)
    if not (match := re.fullmatch(r"(\d+)x\1/(Conv|Conv0_up|Conv1|ToRGB)/(\w+)", key)):
        return _convert_mapping_variable(key, tensor)
    resolution, layer, part = match.groups()
    if layer == "Conv0_up" and tensor.ndim == 4:
        tensor = tensor.flip(2, 3)
    layer_name = "conv1" if layer == "Conv" else _LAYER_NAMES[layer]
    # There, 1 is added to a style after its bias.
    return f"synthesis.b{resolution}.{layer_name}.{part.replace('mod_', 'affine.')}", tensor + (part == "mod_bias")


def _convert_discriminator_variable(key: str, tensor: Tensor) -> tuple[str, Tensor] | None:
    if key.startswith("Output/"):
        return key.replace("Output/", "b4.out."), tensor
    if (match := re.fullmatch(r"(\d+)x\1/(\w+)/(\w+)", key)) and match[2] in _LAYER_NAMES:
        return f"b{match[1]}.{_LAYER_NAMES[match[2]]}.{match[3]}", tensor
    return _convert_mapping_variable(key, tensor)
