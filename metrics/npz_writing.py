"""Writes images, or their feature statistics, as the `.npz` files that pytorch-fid and ADM's evaluator read."""

import zipfile
from typing import Any

import numpy as np
from numpy.lib import format as npy

from aliasfree import defaults
from aliasfree.extractors import Extractors, Weights
from aliasfree.extractors.networks import PREPROCESSING_VERSION
from aliasfree.images import to_rgb
from aliasfree.model import Device, Network
from aliasfree.outputs import prepare_output
from aliasfree.parameters import FrechetFeatureName, ImageCount, Location, Seed
from dnnlib.errors import UserError
from dnnlib.files import atomic_path
from dnnlib.validation import validate_arguments
from metrics.feature_stats import FeatureSpec, StatsRequest, count_images, use_measurement_mode
from metrics.npz_reading import IMAGES_KEY
from metrics.parameters import Images, WeightSources
from metrics.sources import open_source


@validate_arguments
def save_image_batch(
    source: Network | Images,
    output: Location,
    *,
    num: ImageCount | None = None,
    seed: Seed = defaults.SEED,
    device: Device = None,
    **sampling: Any,
) -> int:
    """Write `arr_0`, uint8 `[count, height, width, 3]`, a batch at a time, and return the count."""
    with prepare_output(output, [".npz"]) as path:
        images = open_source(source, num, defaults.METRIC_SAMPLES, seed, device, sampling)
        with (
            atomic_path(path) as temporary,
            zipfile.ZipFile(temporary, "w") as archive,
            archive.open(f"{IMAGES_KEY}.npy", "w", force_zip64=True) as file,
        ):
            shape, count = (images.image_count, *images.size, 3), 0
            npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            for pixels in images.iterate_images():
                if pixels.shape[1:] != images.size:
                    raise UserError("The images differ in size. Convert them to one size with dataset-tool.")
                file.write(to_rgb(pixels[None].float())[0].round().byte().permute(1, 2, 0).numpy(force=True).tobytes())
                count += 1
            if count < images.image_count:
                raise UserError(f"{images.image_count - count} of the images cannot be read. Remove or replace them.")
    return count


@validate_arguments
def save_statistics(
    source: Network | Images,
    output: Location,
    *,
    features: FrechetFeatureName = defaults.STATISTICS_FEATURES,
    num: ImageCount | None = None,
    seed: Seed = defaults.SEED,
    weights: WeightSources = None,
    device: Device = None,
    **sampling: Any,
) -> int:
    """Write the mean `mu` and the covariance `sigma` of `features`, and return the number of images."""
    with prepare_output(output, [".npz"]) as path:
        images = open_source(source, num, defaults.METRIC_SAMPLES, seed, device, sampling)
        extractors, need = (
            Extractors(weights or Weights(), images.device),
            StatsRequest(FeatureSpec(features), images.image_count, rows=False),
        )
        with use_measurement_mode():
            stats = images.sequence.compute_stats([need], extractors, "Images")[need]
        if (count := count_images(stats) or 0) < 2:
            raise UserError(f"A covariance needs at least 2 images, and there is {count}. Give more.")
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            np.savez(
                file,
                mu=stats["mean"].numpy(),
                sigma=stats["covariance"].numpy() * count / (count - 1),
                count=count,
                features=features,
                extractor=extractors.get_identity(features)[0],
                preprocessing=PREPROCESSING_VERSION,
            )
    return count
