"""The equivariance error (Karras et al. 2021, Appendix E), which the metrics and the viewer share."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.ops import warps

MASK_TOLERANCE = 1e-3


class EquivarianceError(NamedTuple):
    difference: Tensor  # `[batch, channels, height, width]`, zero outside `mask`.
    mask: Tensor  # `[batch, 1, height, width]`: where both images are defined.

    def sum_squares(self) -> Tensor:
        """`[batch, 2]`: the squared error, averaged over channels and summed over pixels, and the pixel count."""
        return torch.stack([self.difference.square().mean(1).sum((1, 2)), self.mask.sum((1, 2, 3))], dim=1)


def compute_equivariance_error(
    original: Tensor,
    generated: Tensor,
    *,
    angles: Tensor | None = None,
    shifts: Tensor | None = None,
    is_integer: bool = False,
) -> EquivarianceError:
    """Compare images `generated` from a transformed input with the `original` ones, rotated and then shifted.

    `angles` is `[batch]`, in radians. `shifts` is `[batch, 2]`, in pixels, which are whole if `is_integer`.
    """
    warped, mask = original, torch.ones_like(original[:, :1], dtype=torch.bool)
    generated_mask = mask
    if angles is not None:
        warped, mask = warps.rotate(warped, angles)
        generated, generated_mask = warps.pseudo_rotate(generated, angles)
    if shifts is not None:
        shift = warps.shift_integer if is_integer else warps.shift_fractional
        warped, shift_mask = shift(warped, shifts)
        if angles is not None:  # The shift's filter must read only pixels that the rotation has defined.
            shift_mask = shift_mask & ((shift(mask.float(), shifts)[0] - 1).abs() < MASK_TOLERANCE)
        mask = shift_mask
    mask = mask & generated_mask
    return EquivarianceError((generated - warped) * mask, mask)
