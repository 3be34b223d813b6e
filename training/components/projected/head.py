"""The small, spectrally normalized discriminator of one feature map."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from aliasfree.networks.mapping import LRELU_SLOPE

MIN_WIDTH = 64  # Doubles with each layer.
MAX_FINAL_SIDE, LOGIT_KERNEL = 8, 4


class Head(nn.Module):
    """Maps features of `shape`, `[channels, height, width]`, to logits, `[batch, patches]`, high for real images.

    It has no batch normalization, which gave no better scores, and would tie a logit to the rest of its micro-batch.
    """

    def __init__(self, shape: tuple[int, ...], max_width: int, c_dim: int) -> None:
        super().__init__()
        channels, *size = shape
        self.body = nn.Sequential()
        while not self.body or max(size) > MAX_FINAL_SIDE:
            width, stride = min(MIN_WIDTH << len(self.body) // 2, max_width), 2 if max(size) > MAX_FINAL_SIDE else 1
            self.body.extend([spectral_norm(nn.Conv2d(channels, width, 3, stride, 1)), nn.LeakyReLU(LRELU_SLOPE)])
            channels, size = width, [math.ceil(side / stride) for side in size]
        kernel = min(size[0], LOGIT_KERNEL), min(size[1], LOGIT_KERNEL)
        self.out = spectral_norm(nn.Conv2d(channels, 1, kernel, bias=False))
        self.embed = nn.Parameter(torch.randn(c_dim, channels) / math.sqrt(channels)) if c_dim else None
        self.eval()  # Otherwise each pass would advance the power iteration.

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        x = self.body(x)
        logits = self.out(x).flatten(1)
        if self.embed is None:
            return logits
        return logits + (x.mean((2, 3)) * (c @ self.embed)).sum(1, keepdim=True)  # Miyato and Koyama 2018.

    @torch.no_grad()
    def update_spectral_norms(self) -> None:
        """One step of the power iteration, which PyTorch takes when it computes a weight in training mode."""
        for layer in self.train().modules():
            if isinstance(layer, nn.Conv2d):
                _ = layer.weight
        self.eval()
