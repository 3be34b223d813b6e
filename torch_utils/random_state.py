"""The global random generators, for code that does not take one as an argument."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds the host's generator and that of `device`, without waiting for it."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def preserve_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Restores the generators that `seed_device` sets."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextmanager
def seed_host_generators(seed: int) -> Iterator[None]:
    """Seeds the generators of Python, NumPy and PyTorch for the block, and then restores them."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
