"""What a recipe builds: networks, their optimizers, and the phases of an iteration."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from torch_utils.devices import draw_noise
from torch_utils.graphs import Tensors


class MicroBatch(NamedTuple):
    pixels: Tensor  # Uint8 [batch, height, width, channels], on the device.
    labels: Tensor
    rng: np.random.Generator  # On the host, so that no draw waits for the device.
    image_count: int  # Before this iteration.

    def draw_noise(self, *shape: int) -> Tensor:
        """Noise images are too large to draw on the host, so only their seed is."""
        return draw_noise(shape, self.pixels.device, int(self.rng.integers(1 << 63)))


class Loss(NamedTuple):
    """The scalar to differentiate, and values for the log."""

    value: Tensor
    stats: Mapping[str, Tensor] = {}


class Adam(NamedTuple):
    lr: float
    betas: tuple[float, float] = (0.0, 0.99)

    def correct_for_lazy_steps(self, interval: int) -> "Adam":
        """Compensate for one extra step in `interval` (Karras et al. 2020, Appendix B)."""
        ratio = interval / (interval + 1)
        return Adam(self.lr * ratio, (self.betas[0] ** ratio, self.betas[1] ** ratio))


class Phase(NamedTuple):
    """One optimizer step of one or several networks, every `interval` iterations, with the interval as its weight.

    `draw_inputs` makes every choice that varies between iterations, and returns it as tensors on the host or the
    device. `compute_loss` gets them on the device, and must suit a CUDA graph: see `GraphRunner`.
    """

    name: str
    network: str | tuple[str, ...]
    draw_inputs: Callable[[MicroBatch], Tensors]
    compute_loss: Callable[[Tensors], Loss]
    interval: int = 1

    @property
    def network_names(self) -> tuple[str, ...]:
        return (self.network,) if isinstance(self.network, str) else self.network


class Objective:
    """The trainer saves and restores `networks` and their optimizers, and keeps an EMA of the network called G."""

    def __init__(
        self, networks: Mapping[str, nn.Module], optimizers: Mapping[str, Adam], phases: Sequence[Phase]
    ) -> None:
        self.networks, self.optimizers, self.phases = nn.ModuleDict(networks), dict(optimizers), list(phases)

    def get_adam(self, network: str, image_count: int) -> Adam:
        """The settings for the next step. Override this for a schedule."""
        return self.optimizers[network]

    def get_running_statistics(self) -> list[Tensor]:
        """Tensors outside the networks that the phases update, to be averaged over the processes."""
        return []

    def get_counters(self) -> list[Tensor]:
        """The other tensors that the phases modify, which are not averaged."""
        return []

    def finish_iteration(self, iteration: int) -> None:
        """Called after the last phase."""

    def get_progress(self) -> dict[str, float]:
        """Scalars for each tick's log, by name, such as `Progress/augment`."""
        return {}

    def get_augment_state(self) -> dict[str, Tensor]:
        """A snapshot's `augment_pipe`."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """The state outside the networks. Every rank must call this."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """The inverse of `state_dict`."""
