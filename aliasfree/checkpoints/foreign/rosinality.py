"""Converts the state dicts of rosinality/stylegan2-pytorch."""

import re

import torch
from torch import Tensor

from aliasfree.checkpoints.foreign import inference
from aliasfree.checkpoints.foreign.inference import Tensors
from aliasfree.networks import Discriminator, Generator
from dnnlib.errors import UserError
from torch_utils.ops.filters import build_binomial_filter

MEAN_SAMPLE_SHAPE = 10, 1000  # Batches, and their size.
_PRECISION = {"num_fp16_res": 0, "conv_clamp": None}  # Without a clamp, float16 could overflow.
# Our name of each of a layer's tensors, and how many leading dimensions of size 1 it loses.
_LAYER_TENSORS = {
    "conv.weight": ("weight", 1),
    "conv.modulation.weight": ("affine.weight", 0),
    "conv.modulation.bias": ("affine.bias", 0),
    "noise.weight": ("noise_strength", 1),
    "activate.bias": ("bias", 0),
}
_DISCRIMINATOR_TENSORS = {
    "conv1.0.weight": "conv0.weight",
    "conv1.1.bias": "conv0.bias",
    "conv2.1.weight": "conv1.weight",
    "conv2.2.bias": "conv1.bias",
    "skip.1.weight": "skip.weight",
    "convs.0.0.weight": "fromrgb.weight",
    "convs.0.1.bias": "fromrgb.bias",
    "final_conv.0.weight": "b4.conv.weight",
    "final_conv.1.bias": "b4.conv.bias",
    "final_linear.0.weight": "b4.fc.weight",
    "final_linear.0.bias": "b4.fc.bias",
    "final_linear.1.weight": "b4.out.weight",
    "final_linear.1.bias": "b4.out.bias",
}


def build_generator(tensors: Tensors, name: str, latent_avg: Tensor | None) -> Generator:
    """Without `latent_avg`, the mean of W is estimated, as that program does."""
    converted = dict(
        _convert_generator_tensor(key, tensor, name) for key, tensor in _drop_filters(tensors, name, 4).items()
    )
    w_dim = converted.get("synthesis.b4.conv1.affine.weight", torch.ones(1)).shape[-1:].numel()
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in converted if key.endswith("noise_strength")]:  # Its early versions stored no noise.
        if (side := int(key.split(".")[1][1:])) <= 4096 and (
            noise_key := key.replace("strength", "const")
        ) not in converted:
            converted[noise_key] = torch.randn(side, side, generator=generator)
    has_mean = latent_avg is not None and latent_avg.shape[-1:] == (w_dim,) and latent_avg.numel() > 0
    converted["mapping.w_avg"] = (
        latent_avg.reshape(-1, w_dim)[0] if latent_avg is not None and has_mean else torch.zeros(w_dim)
    )
    G = inference.build_generator(converted, name, **_PRECISION)
    if not has_mean:
        batches = torch.randn(*MEAN_SAMPLE_SHAPE, G.z_dim, generator=generator)
        G.mapping.w_avg.copy_(torch.stack([G.mapping(z)[:, 0].mean(0) for z in batches]).mean(0))
    return G


def build_discriminator(tensors: Tensors, name: str) -> Discriminator:
    block_count, converted = sum(key.endswith("conv1.0.weight") for key in tensors), {}
    for key, tensor in _drop_filters(tensors, name, 1).items():
        match = re.fullmatch(r"convs\.([1-9]\d?)\.(.*)", key)
        number, part = (int(match[1]), match[2]) if match else (1, key)
        if part not in _DISCRIMINATOR_TENSORS or number > block_count:
            raise _create_unknown_error(name, key)
        target = _DISCRIMINATOR_TENSORS[part]
        converted[target if target.startswith("b4.") else f"b{8 << block_count - number}.{target}"] = tensor
    return inference.build_discriminator(converted, name, **_PRECISION)


def _drop_filters(tensors: Tensors, name: str, gain: float) -> dict[str, Tensor]:
    for key, tensor in tensors.items():
        if key.endswith(".kernel") and not inference.is_same_filter(tensor, gain * build_binomial_filter()):
            raise UserError(f"its filter {name}.{key} is not StyleGAN2's (1, 3, 3, 1). Use the code that made it")
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(".kernel")}


def _convert_generator_tensor(key: str, tensor: Tensor, name: str) -> tuple[str, Tensor]:
    if key == "input.input":
        return "synthesis.b4.const", tensor.squeeze(0)
    if match := re.fullmatch(r"style\.(\d{1,4})\.(weight|bias)", key):
        return f"mapping.fc{int(match[1]) - 1}.{match[2]}", tensor
    if match := re.fullmatch(r"noises\.noise_(\d\d?)", key):
        return f"{inference.get_convolution_name(int(match[1]))}.noise_const", tensor.squeeze(0).squeeze(0)
    if match := re.fullmatch(r"(conv|to_rgb)(?:1|s\.(\d\d?))\.(.*)", key):
        index, part = int(match[2] or -1) + 1, match[3]
        layer = inference.get_convolution_name(index) if match[1] == "conv" else f"synthesis.b{4 << index}.torgb"
        if part == "bias":
            return f"{layer}.bias", tensor.flatten()
        if part in _LAYER_TENSORS:
            target, is_wrapped = _LAYER_TENSORS[part]
            return f"{layer}.{target}", tensor.squeeze(0) if is_wrapped else tensor
    raise _create_unknown_error(name, key)


def _create_unknown_error(name: str, key: str) -> UserError:
    return UserError(f"its tensor {name}.{key:.100} is not part of rosinality's StyleGAN2. Use the code that made it")
