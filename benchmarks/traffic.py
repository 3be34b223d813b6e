"""Counts an iteration's GPU launches, memory traffic, peak memory and layout conversions on the `meta` device."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest import mock

import click
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.common import MODELS, build_config, build_generator
from torch_utils import devices
from torch_utils.graphs import GraphRunner
from torch_utils.ops.activation.jobs import Activate, Gate, GateGradient, MeanSquare
from torch_utils.ops.affine_warp.job import Warp
from torch_utils.ops.upfirdn2d.job import Resample
from torch_utils.ops.weights.jobs import Pack, PackGradient
from training.components.loader import Batch
from training.components.updater import build_updater

META = torch.device("meta")
MIN_FEATURE_MAP_SIZE = 1 << 20  # Elements.
_OPS_WITHOUT_LAUNCH = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "detach")
_JOB_TYPES = (Activate, Gate, GateGradient, MeanSquare, Pack, PackGradient, Resample, Warp)


class TrafficCounter(TorchDispatchMode):
    """An op counts as one launch that reads its inputs and writes its outputs once."""

    def __init__(self) -> None:
        super().__init__()
        self.in_graph, self._live_bytes = False, 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.reset_counts()

    def reset_counts(self) -> None:
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.conversions: Counter[tuple[int, ...]] = Counter()
        self.graph_trace: list[str] = []  # Ops with their layouts and scalar arguments, where a graph would hold them.
        self.peak_bytes = 0

    def track_memory(self, tensor: Tensor) -> None:
        if tensor.is_meta and (storage := tensor.untyped_storage()) not in self._storages:
            self._storages.add(storage)
            self._add_live_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_live_bytes, -storage.nbytes())

    def _add_live_bytes(self, count: int) -> None:
        self._live_bytes += count
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def count_launch(self, name: str, values: Any) -> None:
        if self.in_graph:
            self.graph_trace.append(repr((name, tree_map_only(Tensor, _describe_tensor, values))))
        if tensors := [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]:
            self.launches[name] += 1
            self.bytes[name] += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        result: Any = None if name.startswith("_amp_") else op(*args, **kwargs or {})  # The meta device lacks those.
        if name.startswith("convolution"):  # cuDNN keeps the layout, and the meta device does not.
            result = _to_channels_last(result) if name == "convolution" else tuple(map(_to_channels_last, result))
        tree_map_only(Tensor, self.track_memory, result)
        if not (op.is_view or name in _OPS_WITHOUT_LAUNCH):
            self.count_launch(name, (args, kwargs, result))
        if name in ("clone", "_to_copy") and _is_feature_map(result) and result.stride(1) != args[0].stride(1):
            self.conversions[tuple(result.shape)] += 1
        return result


@contextmanager
def count_traffic() -> Iterator[TrafficCounter]:
    traffic = TrafficCounter()

    def launch_job(job: Any, launch: Callable[..., Any], kernel: object) -> Any:
        grids: list[object] = []
        results = launch(job, lambda grid, _: grids.append(grid))
        for index, grid in enumerate(grids):
            traffic.count_launch(type(job).__name__, (grid, tuple(job), () if index else results))
        return results

    def run_function(runner: GraphRunner, name: str, function: Callable[..., Any], inputs: dict[str, Tensor]) -> Any:
        copies = {label: tensor.to(META, copy=True) for label, tensor in inputs.items()}
        with mock.patch.object(traffic, "in_graph", True):
            return function(copies)

    with ExitStack() as stack:
        for job_type in _JOB_TYPES:
            stack.enter_context(mock.patch.object(job_type, "launch", partialmethod(launch_job, job_type.launch)))
        stack.enter_context(mock.patch.object(GraphRunner, "run", run_function))
        yield stack.enter_context(traffic)


def count_iteration(name: str, iteration: int, batch: int = 4) -> TrafficCounter:
    """With ADA, and without config R's blur."""
    config = build_config(name, torch.device("cpu"), batch).replace_values(blur_sigma=0)
    data = Batch(torch.zeros(batch, *config.G.img_size, config.G.img_channels).byte(), torch.zeros(batch, 0))
    with devices.precision("fp16"), count_traffic() as traffic:
        updater = build_updater(config, None, META)
        for _ in range(2):  # The first also uploads constants.
            traffic.reset_counts()
            updater.iteration = iteration
            updater.step(data)
    return traffic


def count_generator_pass(name: str, batch: int = 4) -> TrafficCounter:
    """Forward and backward, from z to the gradients of all parameters."""
    G = build_generator(name, torch.device("cpu"))
    with devices.precision("fp16"), count_traffic() as traffic:
        z, d_images = (torch.empty(batch, *shape, device=META) for shape in ([G.z_dim], [G.img_channels, *G.img_size]))
        G.to(META)
        for _ in range(2):
            traffic.reset_counts()
            torch.autograd.grad(G(z), list(G.parameters()), d_images)
    return traffic


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tensor.device} {tensor.dtype} {tensor.shape} {tensor.stride()} {tensor.is_meta or tensor.tolist()}"


def _to_channels_last(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.ndim != 4 else torch.empty_like(tensor, memory_format=torch.channels_last)


def _is_feature_map(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[1] > 4 and tensor.shape[2] > 3 and tensor.numel() >= MIN_FEATURE_MAP_SIZE


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
@click.option(
    "--ops", default=0, help="Also list this many of the ops with the most traffic, and of the most frequent."
)
@click.option("--batch", default=4, show_default=True)
def main(models: tuple[str, ...], batch: int, ops: int) -> None:
    for name in models or ("T-256", "R-256", "S2-256", "T-1024", "R-1024"):
        counts = count_generator_pass(name, batch), count_iteration(name, 1, batch), count_iteration(name, 0, batch)
        for label, traffic in zip(("generator", "iteration", "regularized"), counts, strict=True):
            totals = f"{traffic.launches.total()} launches, {traffic.bytes.total() / 1e9:.1f} GB moved"
            totals += f", peak {traffic.peak_bytes / 2**30:.1f} GB"
            click.echo(f"{name:7} {label:12} {totals}, {traffic.conversions.total()} layout conversions")
            for op in dict.fromkeys(op for n in (traffic.bytes, traffic.launches) for op, _ in n.most_common(ops)):
                click.echo(f"    {op:28} {traffic.launches[op]:5} {traffic.bytes[op] / 1e9:8.2f} GB")
            if ops:
                click.echo(f"    conversions: {dict(traffic.conversions)}")


if __name__ == "__main__":
    main()
