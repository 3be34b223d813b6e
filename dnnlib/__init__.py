"""Helpers that need no PyTorch: errors, validated settings, atomic writes and cached downloads."""

from dnnlib import util
from dnnlib.errors import UserError
from dnnlib.util import EasyDict

__all__ = ["EasyDict", "UserError", "util"]
