"""Saving and loading networks. Loading never runs code from a file."""

from aliasfree.checkpoints.api import export_checkpoint
from aliasfree.checkpoints.loading import load_generator, load_snapshot, locate_checkpoint, open_snapshot
from aliasfree.checkpoints.native import save_snapshot
from aliasfree.checkpoints.snapshot import Provenance, Snapshot

__all__ = [
    "Provenance",
    "Snapshot",
    "export_checkpoint",
    "load_generator",
    "load_snapshot",
    "locate_checkpoint",
    "open_snapshot",
    "save_snapshot",
]
