"""Fully connected layers, and the mapping network that turns a latent and a label into w."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aliasfree.networks.tensors import check_shape

LRELU_SLOPE = 0.2
LRELU_GAIN = math.sqrt(2)


def draw_normal(*shape: int, std: float = 1) -> Tensor:
    """Initial weights. Loading builds a network on the meta device, where any arithmetic costs a second of imports."""
    tensor = torch.empty(shape)
    return tensor if tensor.is_meta else tensor.normal_(std=std)


def normalize_rows(x: Tensor) -> Tensor:
    """Scale each row to a mean square of 1."""
    return x * (x.square().mean(-1, keepdim=True) + 1e-8).rsqrt()


class Dense(nn.Module):
    """An affine layer with an equalized learning rate: its weights are scaled at run time, not at initialization."""

    def __init__(self, in_features: int, out_features: int, bias: float = 0, lr_multiplier: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(draw_normal(out_features, in_features, std=1 / lr_multiplier))
        self.bias = nn.Parameter(torch.full([out_features], bias / lr_multiplier))
        self.in_features, self.out_features = in_features, out_features
        self.weight_gain, self.bias_gain = lr_multiplier / math.sqrt(in_features), lr_multiplier

    def forward(self, x: Tensor, activated: bool = False) -> Tensor:
        """If `activated`, a leaky ReLU follows. It commutes with its gain, which the matrix product applies."""
        gain = LRELU_GAIN if activated else 1
        y = torch.addmm(self.bias, x, self.weight.T, beta=self.bias_gain * gain, alpha=self.weight_gain * gain)
        return F.leaky_relu(y, LRELU_SLOPE) if activated else y


class Mapping(nn.Module):
    """Maps a latent, a label or both to one vector."""

    normalize_jointly = False  # Whether the latent and the embedded label are normalized as one vector.

    def __init__(self, z_dim: int, c_dim: int, w_dim: int, depth: int, lr_multiplier: float = 0.01) -> None:
        super().__init__()
        self.z_dim, self.c_dim, self.w_dim, self.num_layers = z_dim, c_dim, w_dim, depth
        self.embed = Dense(c_dim, w_dim) if c_dim else None
        for index in range(depth):
            in_features = w_dim if index else z_dim + (w_dim if c_dim else 0)
            self.add_module(f"fc{index}", Dense(in_features, w_dim, lr_multiplier=lr_multiplier))

    def forward(self, z: Tensor | None, c: Tensor | None) -> Tensor:
        parts = [check_matrix("z", z, self.z_dim)] if self.z_dim else []
        if self.c_dim:
            parts.append(self.embed_labels(check_matrix("c", c, self.c_dim)))
        x = (
            normalize_rows(torch.cat(parts, 1))
            if self.normalize_jointly
            else torch.cat([*map(normalize_rows, parts)], 1)
        )
        for index in range(self.num_layers):
            x = self.get_submodule(f"fc{index}")(x, activated=True)
        return x

    def embed_labels(self, c: Tensor) -> Tensor:
        assert self.embed is not None
        return self.embed(c)


class StyleMapping(Mapping):
    """The generator's mapping: one w for each layer, which truncation interpolates toward the running average."""

    w_avg: Tensor

    def __init__(
        self, z_dim: int, c_dim: int, w_dim: int, num_ws: int, depth: int, lr_multiplier: float, w_avg_beta: float
    ) -> None:
        super().__init__(z_dim, c_dim, w_dim, depth, lr_multiplier)
        self.num_ws, self.w_avg_beta = num_ws, w_avg_beta
        self.register_buffer("w_avg", torch.zeros(w_dim))

    def forward(
        self,
        z: Tensor | None,
        c: Tensor | None = None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        update_emas: bool = False,
    ) -> Tensor:
        """Return `[batch, num_ws, w_dim]`. Truncation acts on the first `truncation_cutoff` of them, or on all."""
        w = super().forward(z, c)
        if update_emas:
            self.update_average(w.detach(), c)
        ws = w[:, None].repeat(1, self.num_ws, 1)
        if truncation_psi != 1:
            ws[:, :truncation_cutoff] = self.get_average(w, c).lerp(w, truncation_psi)[:, None]
        return ws

    def truncate_latents(self, w: Tensor, psi: float) -> Tensor:
        """`w` is `[..., num_ws, w_dim]`."""
        return self.get_average(w, None).lerp(w, psi)

    def get_average(self, w: Tensor, c: Tensor | None) -> Tensor:
        return self.w_avg

    def update_average(self, w: Tensor, c: Tensor | None) -> None:
        self.w_avg.lerp_(w.mean(0), 1 - self.w_avg_beta)


def check_matrix(name: str, x: Tensor | None, width: int) -> Tensor:
    return check_shape(name, x, width).float()
