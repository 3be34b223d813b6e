"""Perceptual path length in W, at the paths' ends (Karras et al. 2019, Equation 3; 2020, Section 3)."""

from torch import Tensor

from aliasfree.extractors import Extractors, lpips
from aliasfree.images import to_rgb
from metrics.sampling import GeneratedBatch

STEP = 1e-4


def compute_lengths(batch: GeneratedBatch, extractors: Extractors) -> Tensor:
    """The squared perceptual speed at which an image starts to move toward another of its class."""
    moved = batch.ws.lerp(batch.G.mapping(batch.other_z, batch.c), STEP)
    ends = (batch.synthesize(ws, batch.draw_noise(), force_fp32=True) for ws in (batch.ws, moved))
    first, second = (extractors["lpips"](to_rgb((images + 1) * 127.5)) for images in ends)
    return (lpips.compute_distance(first, second) / STEP**2)[:, None]
