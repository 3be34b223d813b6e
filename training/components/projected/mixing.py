"""Fixed random projections, which keep a discriminator from ignoring part of the features."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_CHANNELS = 256


class RandomProjection(nn.Module):
    """A 1x1 convolution with orthogonal weights, which are part of the training state and never trained."""

    constant_buffers = ("weight",)
    weight: Tensor

    def __init__(self, in_channels: int, out_channels: int, gain: float = 1) -> None:
        super().__init__()
        self.register_buffer("weight", nn.init.orthogonal_(torch.empty(out_channels, in_channels), gain))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.movedim(1, -1), self.weight).movedim(-1, 1)


class FeatureMixer(nn.Module):
    """`examples` are a backbone's feature maps, finest first. They give the shapes and the magnitudes."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.widths = [min(x.shape[1], MAX_CHANNELS) for x in examples]
        self.channel_projections = nn.ModuleList(
            RandomProjection(x.shape[1], width, 1 / float(x.std()))
            for x, width in zip(examples, self.widths, strict=True)
        )
        self.scale_projections = nn.ModuleList(RandomProjection(coarse, fine) for fine, coarse in pairwise(self.widths))

    def mix_channels(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [project(x.float()) for project, x in zip(self.channel_projections, features, strict=True)]

    def mix_scales(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Add each map, with the coarser ones in it, to the next finer one."""
        mixed = [features[-1]]
        for project, x in reversed(list(zip(self.scale_projections, features[:-1], strict=True))):
            mixed.insert(0, (x + F.interpolate(project(mixed[0]), x.shape[2:], mode="bilinear")) / math.sqrt(2))
        return mixed
