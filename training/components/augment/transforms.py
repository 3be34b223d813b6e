"""ADA's transforms as random matrices, drawn on the host: 3x3 on centered pixel coordinates, and 4x4 on RGB."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from aliasfree.networks.sizes import Size

GRAY_AXIS = np.array([1, 1, 1, 0]) / math.sqrt(3)
LUMA = np.outer(GRAY_AXIS, GRAY_AXIS)  # Projects a color on the gray axis.


@dataclass(frozen=True)
class AugmentSampler:
    """One draw for each of `count` images. All are made from `quantiles`, which are uniform in 0..1."""

    quantiles: Callable[[int], np.ndarray]
    count: int

    def draw_integer(self, choices: int) -> np.ndarray:
        return np.floor(self.quantiles(self.count) * choices)

    def draw_uniform(self, limit: float) -> np.ndarray:
        return (2 * self.quantiles(self.count) - 1) * limit

    def draw_normal(self, std: float) -> np.ndarray:
        return ndtri(self.quantiles(self.count).clip(min=1e-12)) * std

    def apply_with_probability(self, matrices: np.ndarray, p: float) -> np.ndarray:
        return np.where(self.quantiles(self.count)[:, None, None] < p, matrices, np.eye(matrices.shape[-1]))


def _build_affine(sampler: AugmentSampler, rows: Iterable[Iterable[np.ndarray | float]]) -> np.ndarray:
    entries = [np.broadcast_to(entry, sampler.count) for row in (*rows, (0, 0, 1)) for entry in row]
    return np.stack(entries, axis=1).reshape(-1, 3, 3)


def _build_rotation(sampler: AugmentSampler, angle: np.ndarray) -> np.ndarray:
    return _build_affine(sampler, [(np.cos(angle), np.sin(angle), 0), (-np.sin(angle), np.cos(angle), 0)])


def xflip(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return _build_affine(sampler, [(1 - 2 * sampler.draw_integer(2), 0, 0), (0, 1, 0)])


def rotate90(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return _build_rotation(sampler, sampler.draw_integer(4) * math.pi / 2)


def xint(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return _build_affine(
        sampler, [(1, 0, sampler.draw_uniform(size[1] / 8).round()), (0, 1, sampler.draw_uniform(size[0] / 8).round())]
    )


def scale(sampler: AugmentSampler, size: Size) -> np.ndarray:
    factor = 2 ** sampler.draw_normal(0.2)
    return _build_affine(sampler, [(factor, 0, 0), (0, factor, 0)])


def rotate(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return _build_rotation(sampler, sampler.draw_uniform(math.pi))


def aniso(sampler: AugmentSampler, size: Size) -> np.ndarray:
    factor = 2 ** sampler.draw_normal(0.2)
    return _build_affine(sampler, [(factor, 0, 0), (0, 1 / factor, 0)])


def xfrac(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return _build_affine(sampler, [(1, 0, sampler.draw_normal(size[1] / 8)), (0, 1, sampler.draw_normal(size[0] / 8))])


def brightness(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return np.eye(4) + np.multiply.outer(sampler.draw_normal(0.2), np.outer([1, 1, 1, 0], [0, 0, 0, 1]))


def contrast(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return np.eye(4) + np.multiply.outer(2 ** sampler.draw_normal(0.5) - 1, np.diag([1, 1, 1, 0]))


def lumaflip(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return np.eye(4) - np.multiply.outer(2 * sampler.draw_integer(2), LUMA)


def hue(sampler: AugmentSampler, size: Size) -> np.ndarray:
    """Rodrigues' rotation about the gray axis."""
    angle, cross = sampler.draw_uniform(math.pi), np.pad(np.cross(np.eye(3), GRAY_AXIS[:3]), (0, 1))
    return np.eye(4) + np.multiply.outer(np.sin(angle), cross) + np.multiply.outer(1 - np.cos(angle), cross @ cross)


def saturation(sampler: AugmentSampler, size: Size) -> np.ndarray:
    return np.eye(4) + np.multiply.outer(2 ** sampler.draw_normal(1) - 1, np.diag([1, 1, 1, 0]) - LUMA)


Transform = Callable[[AugmentSampler, Size], np.ndarray]
# Rotation comes before and after the anisotropic scaling, which therefore gets a random direction.
GEOMETRY: tuple[Transform, ...] = (xflip, rotate90, xint, scale, rotate, aniso, rotate, xfrac)
COLOR: tuple[Transform, ...] = (brightness, contrast, lumaflip, hue, saturation)
NAMES = tuple(dict.fromkeys(transform.__name__ for transform in GEOMETRY + COLOR))
GROUPS = {"blit": NAMES[:3], "geom": NAMES[3:7], "color": NAMES[7:], "all": NAMES}
# At p = 1 these are uniform over a group, so they make different distributions of images equal.
LEAKING_NAMES = frozenset({"xflip", "rotate90", "rotate", "lumaflip", "hue"})


class Matrices(NamedTuple):
    geometry: np.ndarray
    color: np.ndarray


def draw_matrices(sampler: AugmentSampler, size: Size, p: float, names: Collection[str]) -> Matrices:
    """Each of the transforms in `names` is applied with probability `p`."""

    def compose_transforms(transforms: Iterable[Transform], side: int) -> np.ndarray:
        total = np.tile(np.eye(side), (sampler.count, 1, 1))
        for transform in transforms:
            if transform.__name__ in names:
                probability = 1 - math.sqrt(1 - p) if transform is rotate else p  # At least one of the two, with p.
                total = sampler.apply_with_probability(transform(sampler, size), probability) @ total
        return total

    return Matrices(compose_transforms(GEOMETRY, 3), compose_transforms(COLOR, 4))


def parse_transforms(names: Iterable[str]) -> tuple[str, ...]:
    """The transforms that these names of transforms and of groups stand for."""
    selected: set[str] = set()
    for name in names:
        if name not in NAMES and name not in GROUPS:
            raise ValueError(f"there is no transform '{name}'. Choose from {', '.join([*GROUPS, *NAMES])}.")
        selected.update(GROUPS.get(name, [name]))
    if not selected:
        raise ValueError("no transform is selected. To do without augmentation, give `aug=noaug`.")
    return tuple(name for name in NAMES if name in selected)
