"""Samples beside their nearest training images, to show whether a generator has memorized them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from aliasfree import defaults
from aliasfree.conditioning import LabelSpec
from aliasfree.extractors import Extractors, Weights
from aliasfree.images import check_grid_size, fill_grid, to_pil, to_rgb
from aliasfree.latents import Sources, list_seeds
from aliasfree.model import Network, generate_images, resolve_model
from aliasfree.modules import get_device
from aliasfree.parameters import FeatureName, NeighborCount, Truncation
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments
from metrics import scores
from metrics.feature_stats import FeatureSpec, StatsRequest, get_extractor_batch_size
from metrics.image_sets import ImageSet
from metrics.parameters import Images, WeightSources
from metrics.training_set import open_training_data, was_mirrored

BASELINE_IMAGE_COUNT = 1000  # Real images from which the typical distance is estimated.


class Neighbors(NamedTuple):
    image: Image.Image  # A row for each sample: the sample, then its neighbors by increasing distance.
    names: list[str]  # Of each sample's nearest image.
    distances: list[float]
    typical_distance: float  # The median distance from a real image to the nearest other one.
    data_path: Path  # Of the real images.


@validate_arguments
def find_neighbors(
    network: Network,
    seeds: Sources = defaults.NEAREST_SEEDS,
    *,
    data: Images | None = None,
    mirror: bool | None = None,
    label: LabelSpec = None,
    trunc: Truncation = defaults.TRUNC,
    neighbors: NeighborCount | None = None,
    features: FeatureName = defaults.NEAREST_FEATURES,
    weights: WeightSources = None,
) -> Neighbors:
    """Find the real images that are nearest to the image of each seed. `data` and `mirror` default to training's."""
    model, seed_list, count = resolve_model(network), list_seeds(seeds), neighbors or defaults.NEAREST_NEIGHBORS
    check_grid_size(len(seed_list), count + 1, model.G.img_size)
    samples = generate_images(model, seed_list, label=label, truncation_psi=trunc)
    dataset = open_training_data(model, data, needs_images=True, needs_labels=False)
    assert dataset is not None
    reals = ImageSet(dataset, was_mirrored(model) if mirror is None else mirror)
    if neighbors and neighbors > (real_count := reals.count_images(with_mirrored=True)):
        raise UserError(f"`neighbors` exceeds the number of real images, {real_count}. Lower it.")
    extractors = Extractors(weights or Weights(), get_device(model.G))
    return _search_neighbors(list(samples), reals, extractors, features, count)


@torch.no_grad()
def _search_neighbors(
    samples: list[np.ndarray], reals: ImageSet, extractors: Extractors, extractor: str, count: int
) -> Neighbors:
    device, need = (
        extractors.device,
        StatsRequest(FeatureSpec(extractor), reals.count_images(with_mirrored=True), rows=True),
    )
    reals.compute_key(need.images, verbose=True)
    stats = reals.compute_stats([need], extractors, "Real images")[need]
    rows, count = stats["rows"], min(count, len(stats["rows"]))
    parts = torch.from_numpy(np.stack(samples)).permute(0, 3, 1, 2).split(get_extractor_batch_size(device))
    features = torch.cat([extractors[extractor](to_rgb(part.to(device).float())) for part in parts])
    distances, row_indices = scores.find_nearest(features, rows, count, device)
    image_indices = stats["indices"][row_indices].tolist()
    cells = (
        cell
        for sample, row in zip(samples, image_indices, strict=True)
        for cell in (sample, *map(reals.read_image, row))
    )
    grid = fill_grid(cells, len(samples), count + 1, reals.dataset.size, reals.dataset.channels)
    # An image may be close to its own mirror image.
    unmirrored = rows[: int((stats["indices"] < len(reals.dataset)).sum())]
    if len(unmirrored) < 2:
        raise UserError(
            "The typical distance needs at least 2 readable real images. Give a larger data set with `data`."
        )
    typical = scores.find_nearest(unmirrored[:BASELINE_IMAGE_COUNT], unmirrored, 2, device)[0][:, 1].sqrt().median()
    files = reals.dataset.list_original_names()
    names = [
        files[index] + ", mirrored" * mirrored
        for index, mirrored in (reals.get_origin(row[0]) for row in image_indices)
    ]
    return Neighbors(to_pil(grid), names, distances[:, 0].sqrt().tolist(), float(typical), reals.dataset.origin.path)
