"""Dynamic loss scaling (Micikevicius et al. 2018, Section 3.2), with all of its state on the device."""

import torch
from torch import Tensor

INITIAL_SCALE, MIN_SCALE, MAX_SCALE = 2.0**14, 2.0**-8, 2.0**24
GROWTH_INTERVAL = 500  # Steps without overflow after which the scale doubles.


class LossScale:
    """Keeps one phase's float16 gradients from underflowing. A step that overflows is skipped and halves the scale.

    The scale depends only on the reduced gradients, so all processes have the same one.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), INITIAL_SCALE, device=device)
        self.finite_steps = torch.zeros((), dtype=torch.int32, device=device)

    def unscale(self, gradients: Tensor, term_count: int) -> Tensor:
        """Turns a sum of `term_count` scaled gradients into their mean, and updates the scale.

        Returns 1 if any is infinite or NaN, and otherwise 0.
        """
        overflow, factor = torch.zeros_like(self.scale), (self.scale * term_count).reciprocal()
        torch._amp_foreach_non_finite_check_and_unscale_([gradients], overflow, factor)
        torch._amp_update_scale_(self.scale, self.finite_steps, overflow, 2, 0.5, GROWTH_INTERVAL)
        self.scale.clamp_(MIN_SCALE, MAX_SCALE)
        return overflow

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors."""
        return {"scale": self.scale, "finite_steps": self.finite_steps}
