"""Measures generators and sets of images."""

from metrics.api import evaluate, evaluate_many
from metrics.catalog import METRICS, check_metric_names
from metrics.nearest import find_neighbors
from metrics.npz_writing import save_image_batch, save_statistics
from metrics.spectra import compute_pixel_stats, compute_spectrum, save_spectrum
from metrics.spectrum_plots import plot_heatmap, plot_slices
from metrics.sticking import draw_sticking

__all__ = [
    "METRICS",
    "check_metric_names",
    "compute_pixel_stats",
    "compute_spectrum",
    "draw_sticking",
    "evaluate",
    "evaluate_many",
    "find_neighbors",
    "plot_heatmap",
    "plot_slices",
    "save_image_batch",
    "save_spectrum",
    "save_statistics",
]
