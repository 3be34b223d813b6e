"""Pretrained feature extractors. Their libraries are slow to import, so each loader imports its own."""

from aliasfree.extractors.loading import Extractors, Weights

__all__ = ["Extractors", "Weights"]
