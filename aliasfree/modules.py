"""The device and the mode of a module."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn


def get_device(G: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(G.parameters(), G.buffers())), torch.device("cpu"))


@contextmanager
def use_eval_mode(G: nn.Module) -> Iterator[None]:
    """Put `G` in evaluation mode, and then restore the mode of each submodule."""
    training_modules = [module for module in G.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
