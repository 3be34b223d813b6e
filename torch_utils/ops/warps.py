"""The image operators of the equivariance metrics (Karras et al. 2021, Appendix E).

Each takes `[batch, channels, height, width]` and one transform for each sample. It returns the image, and a
`[batch, 1, height, width]` mask of the pixels that nothing outside the input could have changed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

LOBES = 3  # Of the Lanczos window.
OVERSAMPLING = 4  # Before the bilinear step of a rotation.
SINC_RADIUS = 64  # Pixels after which the ideal filters are cut off.


def evaluate_lanczos_window(x: Tensor) -> Tensor:
    return torch.where(x.abs() < LOBES, torch.sinc(x / LOBES), 0)


def shift_integer(x: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Translate right and down by `shift`, `[batch, 2]` pixels, rounded."""
    integer_shift = shift.round().long()
    return _translate_pixels(x, integer_shift), _compute_valid_mask(x, integer_shift, 0, 0)


def shift_fractional(x: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Translate right and down by `shift`, `[batch, 2]` pixels, with a Lanczos filter."""
    integer_shift = shift.floor()
    distances = torch.arange(-LOBES, LOBES + 1, device=x.device) + (shift - integer_shift)[..., None]
    taps = torch.sinc(distances) * evaluate_lanczos_window(distances)
    taps_x, taps_y = (taps / taps.sum(2, keepdim=True)).unbind(1)
    x = _correlate_samples(x, taps_x[:, None, None, :], (0, LOBES))
    x = _correlate_samples(x, taps_y[:, None, :, None], (LOBES, 0))
    return _translate_pixels(x, integer_shift.long()), _compute_valid_mask(x, integer_shift.long(), LOBES, LOBES - 1)


def rotate(x: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate counterclockwise by `angle`, `[batch]` radians, keeping the frequencies that both pixel grids can hold."""
    phases = _split_phases(_design_common_band_filter(angle, OVERSAMPLING), OVERSAMPLING)
    padded = F.pad(x, (2 * LOBES - 1, 2 * LOBES) * 2)
    fine = F.pixel_shuffle(_correlate_samples(padded, phases, (0, 0)), OVERSAMPLING)  # Sample t lies on pixel t / 4.

    height, width = x.shape[2:]
    rows, columns = (torch.arange(side, device=x.device) - (side - 1) / 2 for side in (height, width))
    u, v = _rotate_points(columns, rows[:, None], angle)
    u, v = (u + (width - 1) / 2) * OVERSAMPLING, (v + (height - 1) / 2) * OVERSAMPLING
    grid = torch.stack([u * 2 / (fine.shape[3] - 1) - 1, v * 2 / (fine.shape[2] - 1) - 1], dim=3)
    margin = 2 * LOBES * OVERSAMPLING
    mask = _is_in_range(u.round(), margin - 2, fine.shape[3] - margin - 2)
    mask = mask & _is_in_range(v.round(), margin - 2, fine.shape[2] - margin - 2)
    return F.grid_sample(fine, grid, align_corners=True), mask[:, None]


def pseudo_rotate(x: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Remove the frequencies that `rotate` would remove in producing `x`, without rotating."""
    radius = 2 * LOBES - 1
    x = _correlate_samples(x, _design_common_band_filter(-angle, 1)[:, None], (radius, radius))
    return x, _compute_valid_mask(x, x.new_zeros(len(x), 2), radius, radius)


def _design_common_band_filter(angle: Tensor, rate: int) -> Tensor:
    """A sinc convolved with a rotated sinc, in a window built in the same way from Lanczos windows."""
    taps, window_grid, sinc_grid = (
        torch.arange(1 - radius * rate, radius * rate, device=angle.device) / rate
        for radius in (2 * LOBES, 2 * LOBES, SINC_RADIUS)
    )
    factors = []
    for kernel, grid in ((torch.sinc, sinc_grid), (evaluate_lanczos_window, window_grid)):
        u, v = _rotate_points(grid, grid[:, None], -angle)
        axis_aligned = kernel(taps[:, None] - grid)  # Separable, so convolving with it is two matrix products.
        factors.append(axis_aligned @ (kernel(u) * kernel(v)) @ axis_aligned.T)
    f = factors[0] * factors[1]
    return f / f.sum((1, 2), keepdim=True)


def _split_phases(f: Tensor, rate: int) -> Tensor:
    """`[batch, rate ** 2, taps, taps]` correlation filters, in `pixel_shuffle`'s order, that each sum to 1."""
    phases = F.pixel_unshuffle(F.pad(f, (1, 0, 1, 0))[:, None], rate).flip(2, 3)
    return phases / phases.sum((2, 3), keepdim=True)


def _rotate_points(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos()[:, None, None], angle.sin()[:, None, None]
    return cos * x - sin * y, sin * x + cos * y


def _correlate_samples(x: Tensor, filters: Tensor, padding: tuple[int, int]) -> Tensor:
    """Each sample has its own `[count, height, width]` filters, and each of its channels becomes `count` channels."""
    y = F.conv2d(x.transpose(0, 1), filters.flatten(0, 1)[:, None], padding=padding, groups=len(x))
    return y.unflatten(1, filters.shape[:2]).transpose(0, 1).flatten(1, 2)


def _get_source_indices(x: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column that each pixel comes from."""
    rows, columns = (torch.arange(side, device=x.device) for side in x.shape[2:])
    return (rows - shift[:, 1:])[:, None, :, None], (columns - shift[:, :1])[:, None, None, :]


def _translate_pixels(x: Tensor, shift: Tensor) -> Tensor:
    rows, columns = _get_source_indices(x, shift)
    x = x.gather(2, rows.clamp(0, x.shape[2] - 1).expand_as(x))
    return x.gather(3, columns.clamp(0, x.shape[3] - 1).expand_as(x))


def _compute_valid_mask(x: Tensor, shift: Tensor, before: int, after: int) -> Tensor:
    rows, columns = _get_source_indices(x, shift)
    return _is_in_range(rows, before, x.shape[2] - after) & _is_in_range(columns, before, x.shape[3] - after)


def _is_in_range(index: Tensor, start: int, stop: int) -> Tensor:
    return (index >= start) & (index < stop)
