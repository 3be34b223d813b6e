"""Peak signal-to-noise ratio of images in -1..1."""

import math

PEAK = 2
MAX_PSNR = 200.0  # Decibels. The rounding of float32 images alone gives about 160.


def compute_psnr(mean_squared_error: float) -> float:
    """Return decibels, at most `MAX_PSNR`, so that identical images have a finite score."""
    return min(10 * math.log10(PEAK**2 / mean_squared_error), MAX_PSNR) if mean_squared_error else MAX_PSNR
