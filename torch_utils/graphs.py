"""Replays functions as CUDA graphs, so that a pass costs the host one launch instead of hundreds."""

import gc
import logging
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.devices import copy_to_device
from torch_utils.random_state import preserve_random_state

Tensors = Mapping[str, Tensor]
TOLERANCE = 1e-2  # Relative. The eager pass has the same kernels, but some of cuDNN's sum in a varying order.

log = logging.getLogger(__name__)


class Graph(NamedTuple):
    replay: Callable[[], None]
    outputs: Tensors


class GraphRunner:
    """Runs functions of tensors on `device`: as graphs on a GPU, and eagerly elsewhere or after any failure.

    A function must do the same operations whenever its inputs have the same names and shapes. It must not read a value
    on the host, or draw from any generator but the device's default one. It may modify the tensors in `state`. The
    graphs share one memory pool, so a result is valid only until the next call.
    """

    def __init__(self, device: torch.device, state: Sequence[Tensor] = (), eager_calls: int = 0) -> None:
        """A function runs eagerly `eager_calls` times before it is worth a capture."""
        self.device, self.enabled = device, are_graphs_enabled(device)
        self._state, self._eager_calls = list(state), eager_calls
        self._call_counts: dict[Hashable, int] = {}
        self._verified: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Tensors, Graph]] = {}  # With their inputs.
        self._backend: CudaBackend | None = None

    def run(self, name: Hashable, function: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        """`name` identifies `function`. `inputs` may be on the host."""
        key = name, *((label, tensor.shape, tensor.dtype) for label, tensor in inputs.items())
        if key in self._graphs:
            static_inputs, graph = self._graphs[key]
            for label, tensor in inputs.items():
                source = tensor.pin_memory() if tensor.device != self.device else tensor
                static_inputs[label].copy_(source, non_blocking=True)
            graph.replay()
            return graph.outputs
        inputs = {label: copy_to_device(tensor, self.device) for label, tensor in inputs.items()}
        if key not in self._verified:
            self.release_graphs()  # An eager pass cannot use the pool's memory, and would need as much again.
        if self.enabled:
            self._call_counts[key] = self._call_counts.get(key, 0) + 1
        if not self.enabled or self._call_counts[key] <= self._eager_calls:
            return function(inputs)
        initial_state = [tensor.clone() for tensor in self._state]
        try:
            return self._run_new_graph(key, function, inputs, initial_state)
        except Exception as error:  # An error of the function itself recurs below.
            reason = str(error).partition("\n")[0]
        self.enabled = False
        self.release_graphs()
        self._restore_state(initial_state)
        outputs = function(inputs)
        log.warning("Running without CUDA graphs, which is slower: %s.", reason.rstrip("."))
        return outputs

    def release_graphs(self) -> None:
        """Frees the graphs' memory. A graph is captured again when it is next needed."""
        self._graphs.clear()
        if self._backend is not None:
            self._backend = None
            torch.cuda.empty_cache()

    def _run_new_graph(
        self, key: Hashable, function: Callable[[Tensors], Tensors], inputs: Tensors, initial_state: list[Tensor]
    ) -> Tensors:
        backend = self._backend = self._backend or CudaBackend(self.device)
        inputs, expected = {label: tensor.clone() for label, tensor in inputs.items()}, None
        if key not in self._verified:  # The eager pass also builds kernels and tunes cuDNN, which a capture cannot.
            with preserve_random_state(self.device):  # So that dropout draws the same masks in the replay.
                outputs = backend.warm_up(lambda: function(inputs))
            expected = [tensor.to("cpu", copy=True) for tensor in (*outputs.values(), *self._state)]
            for tensor in filter(Tensor.is_floating_point, outputs.values()):
                tensor.fill_(torch.nan)  # The graph may write to the same buffers.
            outputs = tensor = None  # type: ignore[assignment]
            self._restore_state(initial_state)
        graph = backend.capture(lambda: function(inputs))
        graph.replay()
        if expected is not None:
            _check_results([*graph.outputs.values(), *self._state], expected)
        self._verified.add(key)
        self._graphs[key] = inputs, graph
        return graph.outputs

    def _restore_state(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self._state, values, strict=True):
            tensor.copy_(value)


def are_graphs_enabled(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("ALIASFREE_EAGER") != "1"


def _check_results(results: Sequence[Tensor], references: Sequence[Tensor]) -> None:
    """A scaled float16 gradient may overflow, and then must do so in both passes."""
    for result, reference in zip(results, references, strict=True):
        actual, expected = result.cpu().float(), reference.float()
        finite = expected.isfinite()
        if (actual.isfinite() != finite).float().mean() > (0 if finite.all() else TOLERANCE):
            raise ArithmeticError("a graph's result is not finite where the eager one is")
        finite &= actual.isfinite()
        error, norm = (actual - expected).where(finite, 0).norm(), expected.where(finite, 0).norm()
        if error > TOLERANCE * norm:
            raise ArithmeticError(f"a graph's result differs from the eager one by {error / norm:.1g}")


class CudaBackend:
    """Captures graphs into one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, _get_capture_stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Tensors]) -> Tensors:
        """Runs `function` on the capture stream, so that cuBLAS allocates that stream's workspace outside the pool."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            torch.cuda.synchronize(self._device)

    def capture(self, function: Callable[[], Tensors]) -> Graph:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), _pause_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's threads keep running.
            try:
                outputs = function()
            except BaseException:
                self._abort_capture(graph)
                raise
            graph.capture_end()
        return Graph(graph.replay, outputs)

    def _abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # PyTorch leaves its allocator and its random generator in capture mode, until a capture succeeds.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                torch._C._cuda_releasePool(self._device.index, self._pool)
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial.capture_end()


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
