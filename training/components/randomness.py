"""Every random choice follows from the seed and a position in the run, so there is no random state to save."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    ORDER = 0
    GRID = 1
    PHASE = 2
    TORCH = 3
    DATA = 4


def create_rng(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def derive_seed(seed: int, stream: Stream, *position: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *position)).generate_state(1, np.uint64)[0] >> 1)
