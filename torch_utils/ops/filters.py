"""Low-pass filter design (Karras et al. 2021, Appendix C). Frequencies are in the units of `rate`."""

import numpy as np
import torch
from torch import Tensor


def build_kaiser_window(taps: int, half_width: float, rate: float) -> np.ndarray:
    """The Kaiser window whose transition band reaches `half_width` to either side of the cutoff."""
    attenuation = 2.285 * (taps - 1) * np.pi * (4 * half_width / rate) + 7.95  # Decibels.
    if attenuation > 50:
        return np.kaiser(taps, 0.1102 * (attenuation - 8.7))
    excess = max(attenuation - 21, 0)
    return np.kaiser(taps, 0.5842 * excess**0.4 + 0.07886 * excess)


def design_sinc_filter(taps: int, cutoff: float, half_width: float, rate: float) -> Tensor:
    """A separable windowed sinc, as `[taps]` values that sum to 1."""
    ideal = np.sinc(2 * cutoff * _get_tap_positions(taps, rate))
    return _normalize_taps(ideal * build_kaiser_window(taps, half_width, rate))


def design_jinc_filter(taps: int, cutoff: float, half_width: float, rate: float) -> Tensor:
    """A radially symmetric windowed jinc, as `[taps, taps]` values that sum to 1."""
    from scipy.special import j1  # Imported lazily: it takes 0.1 s, and only config R needs it.

    x = _get_tap_positions(taps, rate)
    angle = np.maximum(2 * np.pi * cutoff * np.hypot(x[:, None], x), 1e-20)  # j1(r) / r is smooth at zero.
    window = build_kaiser_window(taps, half_width, rate)
    return _normalize_taps(j1(angle) / angle * np.outer(window, window))


def build_binomial_filter() -> Tensor:
    """StyleGAN2's resampling filter, `[4, 4]`."""
    taps = (1, 3, 3, 1)
    return torch.tensor([[row * column / 64 for column in taps] for row in taps])


def _get_tap_positions(taps: int, rate: float) -> np.ndarray:
    return (np.arange(taps) - (taps - 1) / 2) / rate


def _normalize_taps(taps: np.ndarray) -> Tensor:
    return torch.tensor(taps / taps.sum(), dtype=torch.float32)
