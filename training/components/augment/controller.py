"""The probability of augmenting, and how it adapts (Karras et al. 2020, Section 3)."""

import logging

import numpy as np
import torch
from torch import Tensor

from torch_utils import distributed
from torch_utils.devices import AsyncHostCopy

INTERVAL = 4  # Iterations between adjustments.
LEAK_P, LEAK_KIMG = 0.8, 100  # Karras et al. 2020, Section 2.3, find no leaks below this p.

log = logging.getLogger(__name__)


class AdaController:
    """Moves `p` so that the mean sign of the real images' logits approaches `target`; None keeps `p` fixed.

    An adjustment uses the signs of the interval before the last, whose copy to the host is complete.
    """

    def __init__(
        self, p: float, target: float | None, batch: int, ada_kimg: float, device: torch.device, can_leak: bool = True
    ) -> None:
        self.p, self.target, self.step = p, target, batch / (ada_kimg * 1000)
        self.signs = torch.zeros(2, device=device)  # Their sum and count. Integers, so sums are exact.
        self.previous = AsyncHostCopy(torch.zeros(2))
        self._warning_interval = min(LEAK_KIMG, ada_kimg / 5) * 1000 / batch  # In iterations.
        self._high_p_iterations, self._can_leak = 0, can_leak

    def record_logits(self, real_logits: Tensor) -> None:
        self.signs[0].add_(real_logits.detach().sign().nansum())
        self.signs[1].add_(real_logits.numel())

    def update_probability(self, iteration: int) -> None:
        if (iteration + 1) % INTERVAL:
            return
        total, count = self.previous.result().tolist()
        if count and self.target is not None:
            self.p = float(np.clip(self.p + np.sign(total / count - self.target) * self.step * INTERVAL, 0, 1))
        self.previous = AsyncHostCopy(distributed.all_reduce_sum(self.signs.clone()))
        self.signs.zero_()
        if self._can_leak:
            self._warn_of_leaks()

    def _warn_of_leaks(self) -> None:
        self._high_p_iterations = self._high_p_iterations + INTERVAL if self.p > LEAK_P else 0
        if self._high_p_iterations >= self._warning_interval and distributed.get_rank() == 0:
            self._high_p_iterations = 0
            log.warning(
                "ADA's p has stayed above %g, where augmentations may leak into the samples. If they are rotated or "
                "discolored, use more images, `mirror`, a higher `target` or fewer transforms in `augpipe`.",
                LEAK_P,
            )

    def state_dict(self) -> dict[str, Tensor]:
        """Every process must call this."""
        signs = distributed.all_reduce_sum(self.signs.clone())
        return {"p": torch.tensor(self.p, dtype=torch.float64), "signs": signs, "previous": self.previous.result()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self.target is not None:
            self.p = state["p"].item()
        self.signs.copy_(state["signs"] * (distributed.get_rank() == 0))
        self.previous = AsyncHostCopy(state["previous"].clone())
