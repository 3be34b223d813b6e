"""One iteration of any objective: gradient accumulation, optimizer steps and the EMA."""

from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from aliasfree.checkpoints.container import flatten_state, select_prefix
from aliasfree.checkpoints.naming import format_ema_suffix
from aliasfree.data import Labels
from aliasfree.networks import BaseGenerator, Discriminator
from torch_utils import devices, distributed
from torch_utils.devices import copy_to_device
from torch_utils.graphs import GraphRunner, Tensors
from torch_utils.modules import list_mutable_buffers
from torch_utils.random_state import seed_device
from training.components.ema import Ema
from training.components.loader import Batch
from training.components.loss_scale import LossScale
from training.components.optimizer import Optimizer
from training.components.randomness import Stream, create_rng, derive_seed
from training.components.reduction import GradientAccumulator, flatten_into
from training.components.stats import Stats
from training.config.resolved import ResolvedConfig
from training.recipes.base import RecipeContext
from training.recipes.objective import MicroBatch, Objective, Phase


class PhaseLayout(NamedTuple):
    """What a phase's two flat results hold."""

    parameters: dict[str, Tensor]  # Those that have a gradient.
    stat_sizes: dict[str, int]


def build_updater(config: ResolvedConfig, labels: Labels | None, device: torch.device) -> "Updater":
    with torch.random.fork_rng(devices=[]):  # On the CPU, so that a seed gives the same networks on any device.
        torch.default_generator.manual_seed(config.run.seed)
        G, D = config.G.build().to(device), None if config.D is None else Discriminator(config.D).to(device)
        objective = config.recipe.build(RecipeContext(G, D, config, labels))
    objective.networks.to(device)
    return Updater(objective, config)


class Updater:
    """Trains the parameters of `objective` that require gradients, on the device that they are on."""

    def __init__(self, objective: Objective, config: ResolvedConfig) -> None:
        self.objective, self.config = objective, config
        self.iteration = 0
        self.stats = Stats()
        G, options = cast(BaseGenerator, objective.networks["G"]), config.optimizer
        self.ema = Ema(G, options, options.ema_kimg)
        # By the suffix of their names in the state and of their snapshots' names.
        self.emas = {"": self.ema} | {format_ema_suffix(kimg): Ema(G, options, kimg) for kimg in options.extra_ema_kimg}
        self.device = next(self.ema.G.parameters()).device
        self.optimizers = {
            name: Optimizer(objective.networks[name], adam) for name, adam in objective.optimizers.items()
        }
        objective.networks.requires_grad_(False)
        statistics = [*list_mutable_buffers(objective.networks), *objective.get_running_statistics()]
        self._averaged_statistics = list(filter(Tensor.is_floating_point, statistics))
        self.loss_scales = {phase.name: LossScale(self.device) for phase in objective.phases if self._uses_float16()}
        self.graphs = GraphRunner(self.device, [*statistics, *objective.get_counters()])
        sizes = (sum(map(Tensor.numel, self._get_parameters(phase).values())) for phase in objective.phases)
        self._gradient_buffer = torch.empty(max(sizes), device=self.device)
        self._layouts: dict[str, PhaseLayout] = {}

    @property
    def image_count(self) -> int:
        """Images trained on so far."""
        return self.iteration * self.config.optimizer.batch

    def step(self, batch: Batch) -> None:
        """Train on this rank's slice of one batch."""
        pixels, labels = copy_to_device(batch.pixels, self.device), copy_to_device(batch.labels, self.device)
        for index, phase in enumerate(self.objective.phases):
            if self.iteration % phase.interval == 0:
                # For modules that draw from PyTorch's own generator, such as dropout.
                position = self.iteration, index, distributed.get_rank()
                seed_device(self.device, derive_seed(self.config.run.seed, Stream.TORCH, *position))
                micro_batches = self.split_batch(pixels, labels, index)
                gradients, overflow = self.compute_gradients(phase, micro_batches)
                for name in phase.network_names:
                    self.optimizers[name].settings = self.objective.get_adam(name, self.image_count)
                    self.optimizers[name].step(select_prefix(gradients, name), overflow)
        self._average_running_statistics()
        for ema in self.emas.values():
            ema.update(self.image_count)
        self.objective.finish_iteration(self.iteration)
        self.iteration += 1

    def split_batch(self, pixels: Tensor, labels: Tensor, phase_index: int) -> list[MicroBatch]:
        """Random draws depend on a micro-batch's offset in the whole batch, not on the rank that has it."""
        size, offset = self.config.hardware.batch_gpu, distributed.get_rank_slice(self.config.optimizer.batch).start
        return [
            MicroBatch(
                pixels[start : start + size],
                labels[start : start + size],
                create_rng(self.config.run.seed, Stream.PHASE, self.iteration, phase_index, offset + start),
                self.image_count,
            )
            for start in range(0, len(pixels), size)
        ]

    def compute_gradients(
        self, phase: Phase, micro_batches: list[MicroBatch]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """The mean over all micro-batches of all processes, so that Adam's state suits any number of GPUs.

        The gradients, called `NETWORK.PARAMETER`, are valid until the next call. They come with the loss scale's
        overflow flag, if there is one.
        """
        accumulator = GradientAccumulator(len(micro_batches))
        for micro_batch in micro_batches:
            results = self.graphs.run(phase.name, partial(self._differentiate, phase), phase.draw_inputs(micro_batch))
            accumulator.add(results["gradients"])
            sizes = self._layouts[phase.name].stat_sizes
            self.stats.record_values(
                dict(zip(sizes, results["stats"].clone().split(list(sizes.values())), strict=True))
            )
        return accumulator.compute_mean(self._layouts[phase.name].parameters, self.loss_scales.get(phase.name))

    def state_dict(self) -> dict[str, Tensor]:
        """With the configuration, all that the following iterations depend on. Every rank must call this."""
        progress = {"objective": self.objective.state_dict(), "trainer": {"iteration": torch.tensor(self.iteration)}}
        return self.get_live_tensors() | flatten_state(progress)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.get_live_tensors().items():
            tensor.copy_(state[name])
        self.objective.load_state_dict(select_prefix(state, "objective"))
        self.iteration = int(state["trainer.iteration"])

    def get_live_tensors(self) -> dict[str, Tensor]:
        networks = {name: network.state_dict() for name, network in self.objective.networks.items()}
        optimizers = {f"adam.{name}": optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        scales = {f"loss_scale.{name}": scale.state_dict() for name, scale in self.loss_scales.items()}
        emas = {f"G_ema{suffix}": ema.G.state_dict() for suffix, ema in self.emas.items()}
        return flatten_state(networks | emas | optimizers | scales)

    def _get_parameters(self, phase: Phase) -> dict[str, Tensor]:
        return flatten_state({name: self.optimizers[name].parameters for name in phase.network_names})

    def _uses_float16(self) -> bool:
        precision = self.config.hardware.precision
        dtype = devices.PRECISIONS[precision] if precision else devices.get_reduced_dtype(self.device)
        return self.config.has_reduced_layers and dtype == torch.float16

    def _differentiate(self, phase: Phase, inputs: Tensors) -> Tensors:
        """One micro-batch's scaled gradients and its statistics, each as one flat tensor."""
        parameters, loss_scale = self._get_parameters(phase), self.loss_scales.get(phase.name)
        try:
            for parameter in parameters.values():
                parameter.requires_grad_(True)
            loss = phase.compute_loss(inputs)
            weighted = loss.value * (loss_scale.scale * phase.interval if loss_scale else phase.interval)
            results = torch.autograd.grad(weighted, list(parameters.values()), allow_unused=True)
        finally:
            for parameter in parameters.values():
                parameter.requires_grad_(False)
        gradients = {name: result for name, result in zip(parameters, results, strict=True) if result is not None}
        stats = loss.stats or {f"Loss/{phase.name}/loss": loss.value}
        stat_sizes = {name: values.numel() for name, values in stats.items()}
        self._layouts[phase.name] = PhaseLayout({name: parameters[name] for name in gradients}, stat_sizes)
        return {
            "gradients": flatten_into(self._gradient_buffer, list(gradients.values())),
            "stats": torch.cat([values.detach().flatten() for values in stats.values()]),
        }

    def _average_running_statistics(self) -> None:
        if distributed.get_world_size() > 1 and (buffers := self._averaged_statistics):
            torch._foreach_copy_(buffers, distributed.split_views(distributed.all_reduce_flat_mean(buffers), buffers))
