"""The metrics compared with torch-fidelity and SciPy: agreement from files to score, and speed."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import scipy.linalg
import torch
from torch import Tensor
from torch_fidelity import calculate_metrics

from aliasfree.data import Dataset
from aliasfree.data.preparation import open_for_network
from aliasfree.extractors import Extractors, Weights, files
from aliasfree.images import save_png, tile_images
from aliasfree_cli import options
from benchmarks.common import measure_seconds, prepare_device
from metrics import scores
from metrics.feature_stats import FeatureSpec, StatsRequest, collect_stats
from metrics.image_sets import ImageSet

CPU = torch.device("cpu")
TIMED_IMAGES = 128
MOSAIC_SIDES = (100, 700)  # The range of heights and widths.
_TORCHVISION_LAYERS = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}


def write_torchvision_vgg16(path: Path) -> Path:
    """Save the published VGG16 weights in torchvision's layout, which torch-fidelity reads."""
    tensors = files.read_tensors(files.find_weights("vgg16", None).path)
    for source, target in _TORCHVISION_LAYERS.items():
        tensors[f"{target}.weight"] = tensors.pop(f"{source}.weight").flatten(1)
        tensors[f"{target}.bias"] = tensors.pop(f"{source}.bias")
    torch.save(tensors, path)
    return path


def write_mosaics(dataset: Dataset, indices: np.ndarray, count: int, directory: Path) -> Path:
    """Write images of random sizes, tiled from `indices` so that they have detail at every size."""
    rng, columns = np.random.default_rng(indices[0]), -(-MOSAIC_SIDES[1] // min(dataset.size))
    directory.mkdir(parents=True)
    for number in range(count):
        mosaic = tile_images(np.stack([dataset.read(index)[1] for index in rng.choice(indices, columns**2)]), columns)
        height, width = rng.integers(*MOSAIC_SIDES, 2, endpoint=True)
        save_png(mosaic[:height, :width], directory / f"{number:05d}.png")
    return directory


def compare_scores(dataset: Dataset, count: int, inception: Path, device: torch.device) -> Iterator[str]:
    """Run `calc-metrics --images` and torch-fidelity on the same two directories."""
    with tempfile.TemporaryDirectory() as directory:
        halves = np.array_split(np.arange(len(dataset)), 2)  # The halves of a sorted data set differ.
        fake, real = (str(write_mosaics(dataset, half, count, Path(directory, str(half[0])))) for half in halves)
        command = [sys.executable, "-m", "aliasfree_cli", "calc-metrics", f"--images={fake}", f"--data={real}"]
        command += ["--metrics=fid50k_full,kid50k_full,pr50k3_full", f"--inception={inception}"]
        output = subprocess.check_output([*command, f"--device={device}", "--verbose=0"], text=True)
        actual = [score for line in output.splitlines() for score in json.loads(line)["results"].values()]
        flags = {"input1": fake, "input2": real, "cuda": device.type == "cuda", "cache": False, "verbose": False}
        flags |= {"batch_size": 1, "save_cpu_ram": True, "kid_subsets": 1, "kid_subset_size": min(count, 1000)}
        vgg16 = write_torchvision_vgg16(Path(directory, "vgg16.pth"))
        expected = calculate_metrics(fid=True, kid=True, feature_extractor_weights_path=str(inception), **flags)
        expected |= calculate_metrics(prc=True, feature_extractor_weights_path=str(vgg16), **flags)
    keys = ("frechet_inception_distance", "kernel_inception_distance_mean", "precision", "recall")
    for key, score in zip(keys, actual, strict=True):
        yield f"{key:32} aliasfree {score:.7g}, torch-fidelity {expected[key]:.7g}"


def compute_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows.double().mean(0), rows.double().T.cov(correction=0)


def time_frechet() -> str:
    first, second = (compute_moments(torch.randn(4096, 2048) @ torch.randn(2048, 2048)) for _ in range(2))
    duration = measure_seconds(lambda: scores.compute_frechet_distance(*first, *second), CPU)
    baseline = measure_seconds(lambda: scipy.linalg.sqrtm(first[1].numpy() @ second[1].numpy()), CPU, 1)
    return f"Fréchet distance at 2048 features: {duration:.2f} s; sqrtm: {baseline:.2f} s, {baseline / duration:.1f}x"


def time_extraction(images: ImageSet, weights: Weights, device: torch.device) -> str:
    """From a directory of files to their features, with the network's loading."""
    with tempfile.TemporaryDirectory() as directory:
        for index in range(TIMED_IMAGES):
            save_png(images.dataset.read(index)[1], Path(directory, f"{index}.png"))

        def extract_features() -> None:
            need = StatsRequest(FeatureSpec("inception"), TIMED_IMAGES, rows=True)
            source, extractors = ImageSet(open_for_network(directory)), Extractors(weights, device)
            collect_stats(lambda count: source.iterate_batches(count, device), [need], extractors, None)

        flags = {"cuda": device.type == "cuda", "cache": False, "verbose": False, "isc": True}
        flags |= {"feature_extractor_weights_path": weights.inception}  # type: ignore[dict-item]
        duration, baseline = (
            measure_seconds(run, CPU, 1)
            for run in (extract_features, lambda: calculate_metrics(input1=directory, **flags))
        )
    speedup = baseline / duration
    return f"Features of {TIMED_IMAGES} files: {duration:.1f} s; torch-fidelity: {baseline:.1f} s, {speedup:.2f}x"


@click.command(help=f"{__doc__} FILE is a copy of Inception that you trust.")
@click.argument("data")
@click.option("--count", type=click.IntRange(4, 1000), default=50, show_default=True, help="Images on each side.")
@options.weights("--inception")
@options.device
@torch.no_grad()
def main(data: str, count: int, inception: str | None, device: str | None) -> None:
    target, dataset = prepare_device(device), open_for_network(data)
    for line in compare_scores(dataset, count, files.find_weights("inception", inception).path, target):
        click.echo(line)
    click.echo(time_frechet())
    click.echo(time_extraction(ImageSet(dataset), Weights(inception), target))


if __name__ == "__main__":
    main()
