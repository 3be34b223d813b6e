"""Data sets: conversion beside a plain loop, start-up at two counts, and the loader's throughput."""

import io
import multiprocessing
import os
import tempfile
import threading
import time
import tracemalloc
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from unittest import mock

import click
import numpy as np
from PIL import Image, ImageOps

from aliasfree.data import open_dataset
from aliasfree.data.preparation import write_dataset
from aliasfree.data.scan_cache import MIN_AGE_NS
from training.components.loader import load_batches


def generate_photo(seed: int, width: int, height: int) -> Image.Image:
    """Upscaled noise plus pixel noise, which compresses about as well as a photograph."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize(
        (width, height), Image.Resampling.BICUBIC
    )
    return Image.fromarray((np.asarray(shapes) + rng.normal(0, 5, (height, width, 1))).clip(0, 255).astype(np.uint8))


def write_photos(directory: Path, count: int) -> Path:
    """JPEGs of 3 megapixels; all but the first 8 are hard links."""
    directory.mkdir()
    for index in range(count):
        if index < 8:
            generate_photo(index, *((2048, 1536), (1536, 2048))[index % 2]).save(directory / f"{index}.jpg", quality=90)
        else:
            (directory / f"{index}.jpg").hardlink_to(directory / f"{index % 8}.jpg")
    return directory


def write_zip(path: Path, count: int, side: int) -> Path:
    file = io.BytesIO()
    generate_photo(0, side, side).save(file, "PNG", compress_level=0)
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(count):
            archive.writestr(f"{index % 10}/{index}.png", file.getvalue())
    return path


def measure_call_seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def measure_conversion(directory: Path, count: int) -> str:
    source = write_photos(directory / "photos", count)
    sample = list(islice(source.iterdir(), 40))

    def run_plain_loop() -> None:
        for path in sample:
            ImageOps.fit(Image.open(path), (256, 256), Image.Resampling.LANCZOS).save(
                io.BytesIO(), "PNG", compress_level=0
            )

    photos_per_second = count / measure_call_seconds(
        lambda: write_dataset(source, directory / "out.zip", size=(256, 256), transform="center-crop")
    )
    speedup = photos_per_second * measure_call_seconds(run_plain_loop) / len(sample)
    return f"conversion to 256x256: {photos_per_second:.0f} photos/s, {speedup:.1f}x a plain Pillow loop"


def measure_startup(directory: Path, count: int) -> tuple[float, float, int]:
    """The seconds of a first and a second opening, and the second's peak bytes."""
    path = write_zip(directory / f"{count}.zip", count, 16)
    time.sleep(MIN_AGE_NS / 1e9)
    with mock.patch.dict(os.environ, ALIASFREE_CACHE=str(directory / "cache")):
        first, second = (measure_call_seconds(lambda: open_dataset(path, labeled=True)) for _ in range(2))
        tracemalloc.start()
        open_dataset(path, labeled=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return first, second, peak


def measure_loaders(side: int, process_count: int = 1) -> str:
    """The slowest of `process_count` loaders that run at once, as those of a machine's GPUs do."""
    with (
        tempfile.TemporaryDirectory() as directory,
        multiprocessing.get_context("spawn").Manager() as manager,
        ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool,
    ):
        path, barrier = write_zip(Path(directory, "images.zip"), 64, side), manager.Barrier(process_count)
        duration = max(pool.map(_time_loader, [path] * process_count, [barrier] * process_count))
    return f"loader at {side}x{side}: {duration * 1000:.2f} s/kimg in each of {process_count} processes"


def _time_loader(path: Path, barrier: threading.Barrier) -> float:
    """Seconds per image, with the batch of 4 that each of eight GPUs gets."""
    dataset = open_dataset(path)
    count = 2**15 // max(dataset.size[0], 128)
    stream = load_batches(dataset, 4, start=0, seed=0, mirror=True, workers=3)
    next(stream)
    barrier.wait()
    return measure_call_seconds(lambda: sum(1 for _ in islice(stream, count))) / (4 * count)


@click.command(help=__doc__)
@click.option("--photos", default=2000, show_default=True)
def main(photos: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        click.echo(measure_conversion(directory, photos))
        for count in (100_000, 1_000_000):
            first, second, peak = measure_startup(directory, count)
            click.echo(f"opening {count:,} images: {first:.1f} s, and then {second:.1f} s and {peak / 1e6:.0f} MB")
        for side in (32, 64, 256, 1024):
            click.echo(measure_loaders(side))


if __name__ == "__main__":
    main()
