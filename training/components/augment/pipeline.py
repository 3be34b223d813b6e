"""Draws ADA's matrices on the host, and applies them to images on the device, differentiably."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from torch_utils import devices
from torch_utils.ops.affine_warp import warp_images
from training.components.augment.transforms import COLOR, GEOMETRY, AugmentSampler, draw_matrices


def draw_augmentation(
    sampler: AugmentSampler, shape: tuple[int, int, int], p: float, names: Collection[str]
) -> dict[str, Tensor]:
    """The matrices for images of `shape`, `[channels, height, width]`. Their shapes do not depend on the draws."""
    geometry, color = draw_matrices(sampler, shape[1:], p, names)
    matrices = {}
    if any(transform.__name__ in names for transform in GEOMETRY):
        matrices["warp"] = np.linalg.inv(geometry)[:, :2]
    if any(transform.__name__ in names for transform in COLOR):
        matrices["color"] = _adapt_color_matrices(color, shape[0])
    return {name: torch.from_numpy(array.astype(np.float32)) for name, array in matrices.items()}


def apply_augmentation(images: Tensor, matrices: Mapping[str, Tensor]) -> Tensor:
    if "warp" in matrices:
        warp = warp_images if devices.is_accelerator(images.device) else _warp_moved_images
        images = warp(images, matrices["warp"])
    if "color" in matrices:
        linear, offset = matrices["color"].to(images.dtype).split(images.shape[1], dim=2)
        images = torch.baddbmm(offset, linear, images.flatten(2)).unflatten(2, images.shape[2:])
    return images


def _warp_moved_images(images: Tensor, matrices: Tensor) -> Tensor:
    """The wavelet is orthogonal, so the identity returns an image as it was. A CPU can skip that work."""
    (indices,) = (matrices != torch.eye(2, 3)).any((1, 2)).nonzero(as_tuple=True)
    if len(indices) in (0, len(images)):
        return warp_images(images, matrices) if len(indices) else images
    return images.index_copy(0, indices, warp_images(images.index_select(0, indices), matrices[indices]))


def _adapt_color_matrices(matrices: np.ndarray, channels: int) -> np.ndarray:
    """`[batch, channels, channels + 1]`. A gray image is treated as RGB and then averaged, and alpha is unchanged."""
    linear, offset = matrices[:, :3, :3], matrices[:, :3, 3:]
    if channels == 1:
        linear, offset = linear.sum(2, keepdims=True).mean(1, keepdims=True), offset.mean(1, keepdims=True)
    result, colors = np.tile(np.eye(channels, channels + 1), (len(matrices), 1, 1)), min(channels, 3)
    result[:, :colors, :colors], result[:, :colors, -1:] = linear, offset
    return result
