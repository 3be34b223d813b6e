"""Plots of average power spectra."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from aliasfree import defaults
from aliasfree.data.headers import CONTACT_SHEET, CONTENT_KEY
from aliasfree.outputs import prepare_output
from aliasfree.parameters import PLOT_SUFFIXES, Dpi, Location, SmoothingSigma, parse_path
from dnnlib.console import escape_control_characters
from dnnlib.errors import require_extra
from dnnlib.files import atomic_path
from dnnlib.validation import validate_arguments
from metrics.spectra import load_spectrum

FLOOR = 1e-12  # -120 dB.


def to_decibels(spectrum: np.ndarray, smooth: float) -> np.ndarray:
    """`smooth` is the deviation of a Gaussian, in the spectrum's own samples."""
    from scipy import ndimage

    return 10 * np.log10(np.maximum(ndimage.gaussian_filter(spectrum, smooth, mode="wrap"), FLOOR))


def compute_profile(levels: np.ndarray, diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Cycles per pixel, and the levels there, along the horizontal axis or at 45 degrees to it."""
    from scipy import ndimage

    frequencies = np.linspace(0, 0.5, max(levels.shape) // 2 + 1)
    coordinates = [frequencies * diagonal * levels.shape[0], frequencies * levels.shape[1]]
    return frequencies * np.sqrt(1 + diagonal), ndimage.map_coordinates(levels, coordinates, order=1, mode="grid-wrap")


@validate_arguments
def plot_heatmap(
    file: Location, output: Location, *, dpi: Dpi = defaults.PLOT_DPI, smooth: SmoothingSigma = defaults.HEATMAP_SMOOTH
) -> None:
    """Plot the spectrum in `file`."""
    figure, (spectrum, _) = _create_figure(6, 5), load_spectrum(parse_path(file))
    axes = figure.subplots()
    levels = np.fft.fftshift(to_decibels(spectrum, smooth))
    image = axes.imshow(levels, extent=(-0.5, 0.5, 0.5, -0.5), vmin=-40, vmax=20, cmap="viridis")
    axes.set(xlabel="cycles per pixel, x", ylabel="cycles per pixel, y", title=_escape_label(Path(file).stem))
    figure.colorbar(image, label="dB")
    _save_figure(figure, output, dpi)


@validate_arguments
def plot_slices(
    files: Annotated[list[Location], Field(min_length=1)],
    output: Location,
    *,
    dpi: Dpi = defaults.PLOT_DPI,
    smooth: SmoothingSigma = defaults.SLICES_SMOOTH,
) -> None:
    """Plot the spectra in `files` together, along the horizontal axis and the diagonal."""
    figure = _create_figure(11, 4.5)
    panels = figure.subplots(1, 2, sharey=True)
    for file in files:
        levels = to_decibels(load_spectrum(parse_path(file))[0], smooth)
        for diagonal, axes in enumerate(panels):
            axes.plot(*compute_profile(levels, bool(diagonal)))
    for title, axes in zip(("0°", "45°"), panels, strict=True):
        axes.set(title=title, xlabel="cycles per pixel", ylabel="dB")
        axes.grid(alpha=0.3)
    panels[1].legend(panels[1].lines, [_escape_label(Path(file).stem) for file in files])
    _save_figure(figure, output, dpi)


def _create_figure(width: float, height: float) -> Any:
    require_extra("plots", "matplotlib")
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _escape_label(text: str) -> str:
    """Matplotlib reads what is between dollar signs as mathematics."""
    return escape_control_characters(text).replace("$", r"\$")


def _save_figure(figure: Any, output: Location, dpi: float) -> None:
    with prepare_output(output, PLOT_SUFFIXES) as path, atomic_path(path) as temporary:
        file_format = path.suffix[1:].lower()
        metadata = {CONTENT_KEY: CONTACT_SHEET} if file_format == "png" else None
        figure.savefig(temporary, format=file_format, dpi=dpi, metadata=metadata)
