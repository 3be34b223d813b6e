"""StyleGAN-XL's mapping network: a class selects a row of a table, and truncation moves toward that class's mean."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aliasfree.networks.config import MappingSettings
from aliasfree.networks.mapping import Dense, StyleMapping, check_matrix, draw_normal


class ClassTable(nn.Module):
    """An unconditional generator's files have it too, so there it is a constant."""

    constant_buffers = ("weight",)
    weight: Tensor

    def __init__(self, shape: tuple[int, int], *, is_learned: bool) -> None:
        super().__init__()
        if is_learned:
            self.weight = nn.Parameter(draw_normal(*shape))
        else:
            self.register_buffer("weight", draw_normal(*shape))


class ClassMapping(StyleMapping):
    def __init__(self, config: MappingSettings, num_ws: int, table_shape: tuple[int, int]) -> None:
        c_dim, w_dim = config.c_dim, config.w_dim
        super().__init__(config.z_dim, c_dim, w_dim, num_ws, config.map_depth, config.lr_multiplier, config.w_avg_beta)
        self.embed = ClassTable(table_shape, is_learned=bool(c_dim))  # type: ignore[assignment]
        if c_dim:
            self.embed_proj, self.w_avg = Dense(table_shape[1], w_dim), torch.zeros(c_dim, w_dim)

    def embed_labels(self, c: Tensor) -> Tensor:
        return self.embed_proj(F.embedding(c.argmax(1), self.get_parameter("embed.weight")), activated=True)

    def update_average(self, w: Tensor, c: Tensor | None) -> None:
        if not self.c_dim:
            return super().update_average(w, c)
        members = check_matrix("c", c, self.c_dim).T
        counts = members.sum(1, keepdim=True)
        self.w_avg.lerp_(members @ w / counts.clamp(min=1), counts.clamp(max=1) * (1 - self.w_avg_beta))

    def get_average(self, w: Tensor, c: Tensor | None) -> Tensor:
        """A latent that comes without its class gets the nearest class's mean."""
        if not self.c_dim:
            return self.w_avg
        if c is not None:
            return self.w_avg[c.argmax(1)]
        return self.w_avg[torch.cdist(w.mean(-2).reshape(-1, self.w_dim), self.w_avg).argmin(1)].view(
            *w.shape[:-2], 1, -1
        )
