"""Maps samples of more than 8 bits to 0..255, with one range for a whole data set."""

from typing import Literal

import numpy as np

type SampleKind = Literal["integer", "float"]
type Range = tuple[float, float]
type IntensityRanges = dict[SampleKind, Range]  # The values of black and white.

FULL_16_BIT_RANGE = (0, 65535)
_SENSOR_DEPTHS = (8, 10, 12, 14, 16)
_BLOCK_SAMPLES = 1 << 20  # Bounds the floating-point temporaries.


def find_extremes(samples: np.ndarray) -> Range:
    """The minimum and maximum of the finite samples, or zeros if there are none."""
    finite = samples[np.isfinite(samples)] if samples.dtype.kind == "f" else samples
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)


def choose_range(kind: SampleKind, minimum: float, maximum: float) -> Range:
    """The smallest conventional range that holds the extremes, or else the extremes themselves."""
    if minimum < 0:
        return minimum, maximum if maximum > minimum else 0
    white_levels = [2**depth - 1 for depth in _SENSOR_DEPTHS] if kind == "integer" else [1]
    return 0, next((white for white in white_levels if maximum <= white), maximum)


def quantize_samples(samples: np.ndarray, intensity_range: Range) -> np.ndarray:
    """Uint8. NaN becomes 0, and values outside the range are clipped."""
    black, white = intensity_range
    if samples.dtype == np.uint8 and intensity_range == (0, 255):
        return samples
    dtype = np.float32 if samples.dtype == np.float32 and intensity_range == (0, 1) else np.float64
    pixels, row_count = np.empty(samples.shape, np.uint8), max(_BLOCK_SAMPLES // samples[0].size, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for row in range(0, len(samples), row_count):
            values = (samples[row : row + row_count].astype(dtype) - black) * (255 / (white - black))
            pixels[row : row + row_count] = np.nan_to_num(values).clip(0, 255).round()
    return pixels
