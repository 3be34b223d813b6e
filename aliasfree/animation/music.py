"""Lets a sound drive a video: loudness and onsets set the pace of the walk, and three bands push along directions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from aliasfree.audio import iterate_samples
from aliasfree.editing import Directions
from aliasfree.parameters import Edit
from dnnlib.errors import UserError
from torch_utils.devices import copy_to_device

SAMPLE_RATE, HOP, WINDOW = 24_000, 240, 1024
FEATURE_RATE = SAMPLE_RATE // HOP  # Independent of the frame rate, so that no onset falls between two frames.
BAND_EDGES = (20, 200, 2000, 12_000)  # Of bass, midrange and treble, in hertz.
RELEASE_SECONDS = 0.15  # A level rises at once, and decays with this time constant.
SILENCE = 1e-3  # -60 dB of full scale. Nothing below this is amplified to a full level.
MIN_BAND_SHARE = 0.05  # Of the loudness: a weaker band is leakage from another.
BASE_PACE, ONSET_PACE = 0.1, 2.0  # Relative to the pace at full loudness.
MAX_SECONDS = 6 * 3600


class Music(NamedTuple):
    """Levels from 0 to 1, at `FEATURE_RATE`."""

    seconds: float
    loudness: np.ndarray
    onsets: np.ndarray
    bands: np.ndarray  # [count, 3]


def analyze_audio(path: Path, max_seconds: float | None = None) -> Music:
    """Only the levels are held in memory: 2 kB for each second."""
    window, edges = np.hanning(WINDOW).astype(np.float32), np.ceil(np.array(BAND_EDGES[:-1]) * WINDOW / SAMPLE_RATE)
    buffer, rows, sample_count = np.zeros(WINDOW // 2, np.float32), [], 0
    previous: np.ndarray = np.zeros((1, WINDOW // 2 + 1))
    for samples in iterate_samples(path, SAMPLE_RATE, padding=WINDOW):
        if (sample_count := sample_count + len(samples)) > MAX_SECONDS * SAMPLE_RATE:
            raise UserError(f"{path} is longer than the limit of {MAX_SECONDS // 3600} hours. Give `seconds`.")
        if len(buffer := np.concatenate([buffer, samples])) >= WINDOW:
            magnitudes = abs(np.fft.rfft(sliding_window_view(buffer, WINDOW)[::HOP] * window)) * (2 / window.sum())
            compressed = np.sqrt(magnitudes)
            flux = np.diff(compressed, axis=0, prepend=previous).clip(min=0).sum(1)
            rows.append(np.column_stack([flux, np.add.reduceat(magnitudes**2, edges.astype(int), axis=1)]))
            buffer, previous = buffer[len(magnitudes) * HOP :], compressed[-1:]
        if max_seconds and sample_count > max_seconds * SAMPLE_RATE + WINDOW:
            break
    if sample_count <= WINDOW:
        raise UserError(f"{path} has no sound. Give an audio file, such as an MP3 or a WAV.")
    features = np.nan_to_num(np.concatenate(rows), posinf=0)
    flux, loudness, bands = features[:, 0], np.sqrt(features[:, 1:].sum(1)), np.sqrt(features[:, 1:])
    band_floor = max(SILENCE, MIN_BAND_SHARE * np.percentile(loudness, 99))
    return Music(
        (sample_count - WINDOW) / SAMPLE_RATE,
        _compute_envelope(loudness, SILENCE),
        _compute_envelope((flux - np.median(flux)).clip(min=0), 1),
        np.column_stack([_compute_envelope(band, band_floor) for band in bands.T]),
    )


def _compute_envelope(values: np.ndarray, min_peak: float) -> np.ndarray:
    """In logarithms, an exponential decay from each value is a running maximum on a slope."""
    levels = (values / max(np.percentile(values, 99), min_peak)).clip(1e-9, 1)
    slope = np.arange(len(values)) / (RELEASE_SECONDS * FEATURE_RATE)
    return np.asarray(np.exp(np.maximum.accumulate(np.log(levels) + slope) - slope))


def create_pace(music: Music, fps: float, frame_count: int) -> Callable[[np.ndarray], np.ndarray]:
    """A map from frames to the fraction of the walk that is complete."""
    pace = BASE_PACE + music.loudness + ONSET_PACE * music.onsets
    distances, knots = np.concatenate([[0], np.cumsum(pace)]), np.arange(len(pace) + 1) * fps / FEATURE_RATE
    total = np.interp(frame_count, knots, distances)
    return lambda frames: np.interp(frames, knots, distances) / total


def create_band_offsets(
    music: Music, fps: float, directions: Directions, bands: Sequence[int] | None, strength: float
) -> Callable[[np.ndarray], Tensor]:
    """A map from frames to offsets in W. By default, each band moves a third of the styles, from coarse to fine."""
    if bands:
        edits = [Edit(index, strength) for index in bands]
    else:
        G = directions.G
        styles = np.arange(G.config.has_input_transform, G.num_ws)  # A change of the pose would shake the image.
        thirds = enumerate(np.array_split(styles, 3))
        edits = [Edit(index % len(directions.values), strength, part.tolist() or None) for index, part in thirds]
    offsets = torch.stack([directions.compute_offset([edit], "bands") for edit in edits])

    def get_offsets(frames: np.ndarray) -> Tensor:
        levels = music.bands[np.rint(frames * FEATURE_RATE / fps).astype(int).clip(max=len(music.bands) - 1)]
        return torch.tensordot(copy_to_device(torch.from_numpy(levels).float(), offsets.device), offsets, dims=1)

    return get_offsets
