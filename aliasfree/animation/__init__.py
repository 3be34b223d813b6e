"""Videos: a track gives each frame's latents and camera, and an `Animation` renders them."""

from aliasfree.animation.api import save_video

__all__ = ["save_video"]
