"""Average power spectra of data sets and generators (Karras et al. 2021, Appendix A)."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import InstanceOf
from torch import Tensor

from aliasfree import defaults
from aliasfree.arrays import check_archive, convert_array_errors
from aliasfree.images import to_rgb
from aliasfree.model import Device, Network
from aliasfree.networks.sizes import Size
from aliasfree.outputs import prepare_output
from aliasfree.parameters import ImageCount, InterpolationFactor, KaiserBeta, Location, PixelMean, PixelStd, Seed
from dnnlib.errors import UserError
from dnnlib.files import atomic_path
from dnnlib.validation import validate_arguments
from metrics.parameters import Images
from metrics.sources import ImageSequence, open_source

VERSION = 1
MAX_SIDE = 16384  # Of a spectrum.
ESTIMATE_IMAGE_COUNT = 1000  # For a mean and a standard deviation that are not given.


class Spectrum(NamedTuple):
    power: np.ndarray  # In `fft2`'s order.
    image_size: Size
    mean: float  # The pixels were normalized with this and `std`.
    std: float


@validate_arguments
def compute_pixel_stats(
    source: Network | Images, *, num: ImageCount | None = None, seed: Seed = defaults.SEED, device: Device = None
) -> tuple[float, float]:
    """Return the mean and the standard deviation of the pixels of a network or a set of images, in 0..255."""
    return _compute_moments(_iterate_levels(_open_images(source, num, seed, device)))


@validate_arguments
def compute_spectrum(
    source: Network | Images,
    *,
    mean: PixelMean | None = None,
    std: PixelStd | None = None,
    beta: KaiserBeta = defaults.SPECTRUM_BETA,
    interp: InterpolationFactor = defaults.SPECTRUM_INTERP,
    num: ImageCount | None = None,
    seed: Seed = defaults.SEED,
    device: Device = None,
) -> Spectrum:
    """Return the average power spectrum. Spectra are comparable if they have the same `mean` and `std`."""
    images = _open_images(source, num, seed, device)
    _check_interpolation(images.size, interp)
    if mean is None or std is None:
        source_mean, source_std = _compute_moments(_iterate_levels(images, ESTIMATE_IMAGE_COUNT))
        mean, std = source_mean if mean is None else mean, std or source_std or 1
    return Spectrum(
        compute_average_spectrum(_iterate_levels(images), images.size, mean, std, beta, interp).numpy(),
        images.size,
        mean,
        std,
    )


def _open_images(source: Network | Images, num: int | None, seed: int, device: Device) -> ImageSequence:
    return open_source(source, num, defaults.SPECTRUM_SAMPLES, seed, device, {}, crop=True)


def _iterate_levels(images: ImageSequence, limit: int | None = None) -> Iterator[Tensor]:
    """Yield each image as float64 RGB in 0..255."""
    return (to_rgb(pixels[None].double())[0] for pixels in images.iterate_images(limit))


def _compute_moments(images: Iterable[Tensor]) -> tuple[float, float]:
    """The mean and the standard deviation of all values."""
    count, mean, square = _sum_terms(
        torch.stack([x.new_ones(()), x.mean(), x.square().mean()]) for x in images
    ).tolist()
    return mean / count, math.sqrt(max(square / count - (mean / count) ** 2, 0))


def _check_interpolation(size: Size, interp: int) -> None:
    if max(size) * interp > MAX_SIDE:
        raise UserError(
            f"A spectrum has at most {MAX_SIDE} values a side. Give `interp` up to {MAX_SIDE // max(size)}."
        )


def compute_average_spectrum(
    images: Iterable[Tensor], size: Size, mean: float, std: float, beta: float, interp: int
) -> Tensor:
    """`interp` times as large as the images, in `fft2`'s order. White noise of deviation `std` has a power of 1.

    Padding to twice the size keeps all of an image's autocorrelation, so only the average is interpolated further.
    """
    rows, columns = (torch.from_numpy(np.kaiser(side, beta)) for side in size)
    window, padded, count = rows.outer(columns) / (rows.norm() * columns.norm()), [2 * side for side in size], 0

    def compute_powers() -> Iterator[Tensor]:
        nonlocal window, count
        for image in images:
            window, count = window.to(image.device), count + 1
            yield torch.view_as_real(torch.fft.rfft2((image - mean) / std * window, padded)).square().sum(3).mean(0)

    correlation = torch.fft.irfft2(_sum_terms(compute_powers()).cpu() / count, padded)
    for axis, side in enumerate(size):
        lags, shape = torch.arange(2 * side), [*correlation.shape[:axis], side * interp, *correlation.shape[axis + 1 :]]
        indices = torch.where(lags < side, lags, lags - 2 * side) % shape[axis]
        correlation = correlation.new_zeros(shape).index_add_(axis, indices, correlation)
    return torch.fft.fft2(correlation).real.clamp(min=0)


def _sum_terms(terms: Iterable[Tensor]) -> Tensor:
    if not isinstance(total := sum(terms), Tensor):
        raise UserError("None of the images could be read. Check that the files are complete.")
    return total


@validate_arguments
def save_spectrum(spectrum: InstanceOf[Spectrum], output: Location) -> None:
    """Write an `.npz` file for `plot_heatmap` and `plot_slices`."""
    height, width = size = spectrum.image_size
    with prepare_output(output, [".npz"]) as path, atomic_path(path) as temporary, temporary.open("wb") as file:
        np.savez(file, spectrum=spectrum.power, image_size=height if height == width else size, version=VERSION)


def load_spectrum(path: Path) -> tuple[np.ndarray, Size]:
    remedy = "Make one with avg-spectra calc"
    try:
        if not path.is_file():
            raise UserError(f"it is not a file. {remedy}.")
        with convert_array_errors(remedy), np.load(path, mmap_mode="r", allow_pickle=False) as file:
            check_archive(file, 10 * MAX_SIDE**2, VERSION)
            spectrum, (height, width) = file["spectrum"], map(int, np.broadcast_to(file["image_size"], 2))
            if spectrum.ndim != 2 or not all(2 <= side <= MAX_SIDE for side in spectrum.shape):
                raise UserError(f"its shape is {list(spectrum.shape)}. {remedy}.")
            if not np.isfinite(spectrum).all():
                raise UserError(f"some of its values are NaN or infinite. {remedy}.")
            return spectrum.astype(float, casting="same_kind"), (height, width)
    except UserError as error:
        raise UserError(f"Cannot read a spectrum from {path}: {error}") from error
