"""Finds the networks in a file's contents, and names what a file seems to be if it has none that we can build."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from aliasfree.checkpoints.foreign import inference, nvidia, own_classes, rosinality, stylegan_xl, tensorflow
from aliasfree.checkpoints.pickle_interpreter import UnknownObject
from aliasfree.checkpoints.snapshot import Snapshot
from aliasfree.checkpoints.torch_format import is_tensor_dict
from aliasfree.checkpoints.unpickle import PickledModule, adopt_module
from aliasfree.networks import BaseGenerator, Discriminator
from dnnlib.errors import UserError

# The keys under which programs store a network, in order of preference.
_AVERAGE_KEYS = ("G_ema", "g_ema")
_GENERATOR_KEYS, _DISCRIMINATOR_KEYS = ("G", "g", "generator"), ("D", "d", "discriminator")
_WRAPPER_KEYS = ("state_dict", "model")
_GENERATOR_MARKER = re.compile(r"(|.*\.)(mapping\.w_avg|input\.input)")
_OTHER_KINDS = {
    r"(^|\.)(down_blocks|input_blocks|diffusion_model|time_embed(ding)?)\.": "a part of a diffusion model",
    r"(^|\.)lora_": "a LoRA adapter",
    r"(^|\.)(g_mapping|g_synthesis|progression)\.": "a StyleGAN of 2018",
    r"(^|\.)(final_linear\.0|b4\.out)\.weight": "a discriminator alone",
    r"(^|\.)(body\.0\.res_layer|styles\.0\.)": "an encoder without its generator",
    r"(^|\.)(visual|text_model|transformer|attn|attention)\.": "a transformer, such as CLIP",
    r"(^|\.)(features\.0|layer1\.0|Conv2d_1a_3x3)\.": "an image classifier",
    r"^(eigvec|w|ws|latent|latents)$": "a file of latents or directions",
}


def build_snapshot(contents: Any) -> Snapshot:
    """Only one generator is required. Other entries that cannot be built are listed in `omitted`."""
    entries = _name_entries(contents)
    # An unusable average is an error, as the raw generator would give other images.
    keys = [key for key in _AVERAGE_KEYS if entries.get(key) is not None] or [*_GENERATOR_KEYS, *_WRAPPER_KEYS]
    key = next((key for key in keys if _is_network(entries.get(key))), None)
    if key is None:
        raise UserError(f"it is {_describe_contents(contents)}. Give a StyleGAN checkpoint")
    omitted: dict[str, str] = {}
    mean = entries.get("latent_avg") if isinstance(entries.get("latent_avg"), Tensor) else None
    read_generator = partial(build_generator, latent_avg=mean, omitted=omitted)
    readers: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
        **dict.fromkeys(_GENERATOR_KEYS, ("G", read_generator)),
        **dict.fromkeys(_DISCRIMINATOR_KEYS, ("D", build_discriminator)),
        "augment_pipe": ("augment_pipe", nvidia.read_augment_state),
    }
    components = {"G_ema": read_generator(entries[key], key)}
    for name, value in entries.items():
        role, read = readers.get(name, (str(name), None))
        try:
            if name in (key, "latent_avg") or value is None or getattr(value, "path", None) == nvidia.PLACEHOLDER_CLASS:
                continue
            if read:
                components[role] = read(value, name)
            elif isinstance(value, PickledModule | Tensor) or (
                _is_state_dict(value) and any(t.numel() > 1 for t in value.values())
            ):
                raise UserError(f"its entry '{name}' is not part of a StyleGAN snapshot")
        except UserError as error:
            omitted[role] = str(error)
    provenance, augment_state = nvidia.read_metadata(entries)
    return Snapshot(**({"augment_pipe": augment_state} | components), provenance=provenance, omitted=omitted)  # type: ignore[arg-type]


def build_generator(
    value: Any, name: str, latent_avg: Tensor | None = None, omitted: dict[str, str] | None = None
) -> BaseGenerator:
    if tensorflow.is_network(value):
        return tensorflow.build_generator(value, name)
    if own_classes.is_network(value):
        return own_classes.build_generator(value, name)
    if not _is_state_dict(value):
        module = adopt_module(value)
        return (stylegan_xl if stylegan_xl.is_generator(module) else nvidia).build_generator(module, name)
    tensors = _select_generator(value)
    if omitted is not None and (other_count := len(value) - len(tensors)):
        omitted[f"rest of {name}"] = (
            f"{other_count} tensors of its {name} belong to another network, such as an encoder"
        )
    if "input.input" in tensors:
        return rosinality.build_generator(tensors, name, latent_avg)
    return inference.build_generator(tensors, name)


def build_discriminator(value: Any, name: str) -> Discriminator:
    if tensorflow.is_network(value):
        return tensorflow.build_discriminator(value, name)
    if own_classes.is_network(value):
        return own_classes.build_discriminator(value, name)
    if not _is_state_dict(value):
        return nvidia.build_discriminator(adopt_module(value), name)
    return (rosinality if "final_conv.0.weight" in value else inference).build_discriminator(value, name)


def _name_entries(contents: Any) -> Mapping[Any, Any]:
    if isinstance(contents, list | tuple) and len(contents) == 3 and any(map(tensorflow.is_network, contents)):
        return dict(zip(("G", "D", "G_ema"), contents, strict=True))
    return contents if isinstance(contents, dict) and not _is_state_dict(contents) else {"G_ema": contents}


def _is_state_dict(value: Any) -> bool:
    return is_tensor_dict(value) and bool(value)


def _is_network(value: Any) -> bool:
    return isinstance(value, PickledModule | UnknownObject) or _is_state_dict(value)


def _select_generator(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those under the generator's prefix, such as an encoder's `decoder.`, without it."""
    prefixes = [match[1] for key in tensors if (match := _GENERATOR_MARKER.fullmatch(key))]
    prefixes = [prefix for prefix in prefixes if "ema" in prefix.lower()] or prefixes
    if not prefixes:
        raise UserError(f"it is {_describe_contents(tensors)}. Give a StyleGAN checkpoint")
    if len(prefixes) > 1:
        raise UserError(f"it has several generators, under {', '.join(prefixes):.200}. Save one's state dict alone")
    return {key.removeprefix(prefixes[0]): tensor for key, tensor in tensors.items() if key.startswith(prefixes[0])}


def _describe_contents(contents: Any) -> str:
    if not isinstance(contents, dict):
        return f"a pickle without a G_ema network, of the type {type(contents).__name__}"
    tables = [contents, *(value for value in list(contents.values())[:100] if isinstance(value, dict))]
    keys = [key[:300] for table in tables for key in table if isinstance(key, str)]
    for pattern, kind in _OTHER_KINDS.items():
        if any(re.search(pattern, key) for key in keys):
            return f"apparently {kind}"
    return f"a file of another program, without a G_ema network, that has the keys {', '.join(keys[:5]) or 'none':.200}"
