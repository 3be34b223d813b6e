"""LPIPS, the learned perceptual distance of Zhang et al. 2018, on VGG16."""

import math
from importlib.metadata import distribution
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aliasfree.extractors.files import read_tensors
from aliasfree.extractors.networks import Vgg16, normalize_imagenet
from dnnlib.errors import FormatError, UserError

MIN_SIDE, MAX_SIDE = 16, 256
BLOCK_CHANNELS = (64, 128, 256, 512, 512)


class Lpips(nn.Module):
    """Embeds images so that LPIPS is the squared distance between two embeddings."""

    def __init__(self, vgg: Vgg16) -> None:
        super().__init__()
        self.layers = vgg.network.features[:-1]
        self.scales = nn.ParameterList(weight.sqrt() for weight in read_channel_weights(get_weights_path()))

    def forward(self, rgb: Tensor) -> list[Tensor]:
        """Images are resized by area averaging so that their sides are within `MIN_SIDE`..`MAX_SIDE`."""
        resize_factor = min(MAX_SIDE / max(rgb.shape[2:]), 1)
        size = [max(round(side * resize_factor), MIN_SIDE) for side in rgb.shape[2:]]
        x, activations = normalize_imagenet(F.interpolate(rgb, size, mode="area")), []
        for layer in self.layers:
            if isinstance(layer, nn.MaxPool2d):
                activations.append(x)
            x = layer(x)
        return [
            _normalize_channels(activation) * (scale / math.sqrt(activation[0, 0].numel()))
            for activation, scale in zip([*activations, x], self.scales, strict=True)
        ]


def get_weights_path() -> Path:
    """The learned channel weights, which the `lpips` package installs."""
    return Path(str(distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")))


def read_channel_weights(path: Path) -> list[Tensor]:
    """Return one `[1, channels, 1, 1]` tensor for each block of VGG16."""
    shapes = {f"lin{block}.model.1.weight": (1, channels, 1, 1) for block, channels in enumerate(BLOCK_CHANNELS)}
    try:
        tensors = read_tensors(path)
        if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
            raise FormatError("unexpected tensor names or shapes")
    except (FormatError, FileNotFoundError) as error:
        reason = error if isinstance(error, FormatError) else "no such file"
        raise UserError(
            f"Cannot read the LPIPS weights {path} ({reason}). Run: pip install --force-reinstall --no-deps lpips"
        ) from error
    return [tensors[name] for name in shapes]


def compute_distance(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """Return the LPIPS of each pair of samples in two batches of embeddings."""
    return torch.stack([(a - b).square().sum((1, 2, 3)) for a, b in zip(first, second, strict=True)]).sum(0)


def _normalize_channels(x: Tensor) -> Tensor:
    return x * (x.square().sum(1, keepdim=True) + 1e-20).rsqrt()
