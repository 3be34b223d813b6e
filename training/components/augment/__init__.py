"""Adaptive discriminator augmentation (Karras et al. 2020, "Training GANs with Limited Data", Appendix B)."""

from training.components.augment.controller import AdaController
from training.components.augment.pipeline import apply_augmentation, draw_augmentation
from training.components.augment.transforms import AugmentSampler, parse_transforms

__all__ = ["AdaController", "AugmentSampler", "apply_augmentation", "draw_augmentation", "parse_transforms"]
