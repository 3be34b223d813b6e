"""The photos that projection reproduces, and the loss between them and generated images."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from aliasfree.data import decoding, resizing
from aliasfree.data.directory import DirectorySource
from aliasfree.extractors import lpips
from aliasfree.images import from_pixels, to_rgb
from aliasfree.networks import Generator
from aliasfree.parameters import Location, parse_path
from dnnlib.errors import UserError
from dnnlib.validation import validate_value

PIXEL_WEIGHT = 5.0  # Of the mean squared error, beside LPIPS.
MAX_TARGETS = 100_000

Target = Image.Image | Path
Embedder = Callable[[Tensor], list[Tensor]]  # From RGB in 0..255 to LPIPS's features.


def list_targets(targets: object, excluded: Path | None = None) -> dict[str, Target]:
    """Name each image uniquely, for its output files. A directory gives its images, except those in `excluded`."""
    named: dict[str, Target] = {}
    used_names: set[str] = set()
    for item in targets if isinstance(targets, list | tuple) else [targets]:
        for target in _expand_target(item, excluded):
            stem = target.stem if isinstance(target, Path) else "image"
            name, copy = stem, 1
            while name.casefold() in used_names:
                name = f"{stem}-{(copy := copy + 1)}"
            used_names.add(name.casefold())
            named[name] = target
    if not 1 <= len(named) <= MAX_TARGETS:
        raise UserError(f"`target` has {len(named):,} images. Give from 1 to {MAX_TARGETS:,}.")
    return named


def _expand_target(target: object, excluded: Path | None) -> Iterable[Target]:
    if isinstance(target, Image.Image):
        return [target]
    if (path := parse_path(validate_value("target", target, Location))).is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"The image {path} does not exist. Give `target` an image file or a directory of them.")
    if excluded and excluded.resolve() == path.resolve():
        raise UserError(f"The results would be mixed with the photos in {path}. Give another `outdir`.")
    source = DirectorySource(path)
    files = [path / name for name in dict.fromkeys(map(source.get_filename, source.names))]
    is_inside = excluded and excluded.resolve().is_relative_to(path.resolve())
    return [
        file for file in files if not (excluded and is_inside and file.resolve().is_relative_to(excluded.resolve()))
    ]


def read_target(target: Target, G: Generator) -> np.ndarray:
    """Return the target upright, center-cropped, and with the size and the channels of the generator's images."""

    def resize_target(image: Image.Image) -> np.ndarray:
        return np.array(decoding.to_array(resizing.resize_image(image, G.img_size, "center-crop", G.img_channels)))

    if isinstance(target, Image.Image):
        if not min(target.size):
            raise UserError("`target` has no pixels. Give another image.")
        return resize_target(target.copy())
    try:
        with decoding.open_image_file(lambda: target.open("rb"), str(target)) as image:
            return resize_target(image)
    except decoding.UnreadableImage as error:
        raise UserError(f"Cannot use {error}. Give a complete PNG, JPEG, WebP, BMP or TIFF file.") from error


class ImageLoss:
    """LPIPS and the squared error, from each of a batch of images in -1..1 to its own expected one."""

    def __init__(self, expected: Tensor, embed: Embedder) -> None:
        self.expected, self._embed = expected, embed
        with torch.no_grad():
            self._features = self._compute_features(expected)

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, embed: Embedder, device: torch.device) -> "ImageLoss":
        return cls(from_pixels(torch.from_numpy(pixels).to(device)), embed)

    def __call__(self, images: Tensor) -> Tensor:
        # Values beyond -1..1 are clipped on saving, so they are no error where the target is saturated.
        clipped = torch.where((self.expected.abs() == 1) & (images * self.expected > 1), self.expected, images)
        return self.compute_lpips(clipped) + PIXEL_WEIGHT * (clipped - self.expected).square().mean((1, 2, 3))

    def compute_lpips(self, images: Tensor) -> Tensor:
        return lpips.compute_distance(self._compute_features(images), self._features)

    def compare_all(self, images: Tensor) -> Tensor:
        """`[len(images), len(expected)]`: the loss of every pair."""
        scale = (PIXEL_WEIGHT / images[0].numel()) ** 0.5
        first, second = [scale * images, *self._compute_features(images)], [scale * self.expected, *self._features]
        distances = (torch.cdist(a.flatten(1), b.flatten(1)).square() for a, b in zip(first, second, strict=True))
        return torch.stack(list(distances)).sum(0)

    def _compute_features(self, images: Tensor) -> list[Tensor]:
        return self._embed(to_rgb((images + 1) * 127.5))
