"""EQ-T and EQ-R: how closely the image follows a transform of the input (Karras et al. 2021, Appendix E).

Each feature function gives a sample's summed squared error, and the number of pixels that were compared.
"""

import torch
from torch import Tensor

from aliasfree.equivariance import compute_equivariance_error
from aliasfree.extractors.psnr import compute_psnr
from aliasfree.generation import build_inverse_transforms
from dnnlib.errors import UserError
from metrics.sampling import GeneratedBatch

MAX_SHIFT = 1 / 8  # Image widths.


def measure_integer_shift(batch: GeneratedBatch, _: object) -> Tensor:
    return _measure_shift(batch, is_integer=True)


def measure_fractional_shift(batch: GeneratedBatch, _: object) -> Tensor:
    return _measure_shift(batch, is_integer=False)


def measure_rotation(batch: GeneratedBatch, _: object) -> Tensor:
    angles = batch.uniform[:, 0] * torch.pi
    rotated = _generate_transformed(batch, torch.zeros_like(batch.uniform), angles)
    return compute_equivariance_error(batch.images, rotated, angles=angles).sum_squares()


def compute_pooled_psnr(rows: Tensor) -> float:
    """The peak signal-to-noise ratio, in decibels, of the squared error pooled over all samples."""
    error, pixel_count = rows.double().sum(0).tolist()
    if not pixel_count:
        raise UserError("No transformed sample overlaps its original, so there is no equivariance score. Raise `num`.")
    return compute_psnr(error / pixel_count)


def _measure_shift(batch: GeneratedBatch, is_integer: bool) -> Tensor:
    width = batch.G.img_size[1]
    shifts = batch.uniform * (MAX_SHIFT * width)
    shifts = shifts.round() if is_integer else shifts
    shifted = _generate_transformed(batch, shifts / width, shifts.new_zeros(len(shifts)))
    return compute_equivariance_error(batch.images, shifted, shifts=shifts, is_integer=is_integer).sum_squares()


def _generate_transformed(batch: GeneratedBatch, shifts: Tensor, angles: Tensor) -> Tensor:
    """With the same noise inputs as `batch.images`."""
    return batch.synthesize(batch.ws, batch.draw_noise(), build_inverse_transforms(shifts, angles))
