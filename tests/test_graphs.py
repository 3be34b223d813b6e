"""CUDA graphs without a GPU: a backend records a function's operations on a CPU, and replays only those."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import metrics
from aliasfree import generate_images, load_generator
from aliasfree.data import Labels
from benchmarks.traffic import count_generator_pass, count_iteration
from torch_utils import devices, graphs
from torch_utils.graphs import Graph, GraphRunner
from torch_utils.ops.filtered_lrelu.lane_cpu import CpuKernel
from torch_utils.ops.runtime import streaming
from training.components.loader import Batch
from training.components.updater import build_updater
from training.config.presets import load_options
from training.config.resolution import resolve_config

from support import DATA, make_one_hot, write_backbone, write_preset

CPU = torch.device("cpu")


class Recorder(TorchDispatchMode):
    """As in a capture, scalar arguments and addresses are fixed, and reading a value on the host is an error."""

    def __init__(self):
        super().__init__()
        self.steps, self.originals = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if op._schema.is_mutable:
            target = (kwargs or {}).get("out", args[0])
            self.originals.append((target, target.clone()))
        call = partial(op, *args, **kwargs or {})
        result = call()
        outputs = [] if op._schema.is_mutable else tree_leaves(result)
        skipped = op.is_view or "empty" in op.__name__ or "unsafe_view" in op.__name__
        self.steps.append(lambda: skipped or list(map(copy_result, outputs, tree_leaves(call()))))
        return result

    @torch.no_grad()
    def replay(self):
        for step in self.steps:
            step()


def copy_result(target, source):
    if isinstance(target, torch.Tensor):
        target.data.copy_(source)


@pytest.fixture
def replays(monkeypatch):
    """Enables graphs on the CPU. The list has one entry for each replay."""
    active, log = [], []

    class Backend:
        def __init__(self, device):
            pass

        def warm_up(self, function):
            return function()

        def capture(self, function):
            active.append(recorder := Recorder())
            try:
                with recorder:
                    outputs = function()
            finally:
                active.pop()
                for target, original in reversed(recorder.originals):  # A capture computes nothing.
                    target.data.copy_(original)
            return Graph(lambda: log.append(recorder.replay()), outputs)

    def record_launches(kernel):
        def launch_and_record(*arguments):
            for recorder in active:
                recorder.steps.append(partial(kernel, *arguments))
            kernel(*arguments)

        return launch_and_record

    monkeypatch.setattr(graphs, "CudaBackend", Backend)
    monkeypatch.setattr(graphs, "are_graphs_enabled", lambda device: True)
    monkeypatch.setattr(streaming, "get_kernel", lambda *key, get=streaming.get_kernel: record_launches(get(*key)))
    monkeypatch.setattr(CpuKernel, "launch", record_launches(CpuKernel.launch))
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    return log


@pytest.mark.parametrize(
    ("base", "precision", "recipe", "step_count"),
    [
        ("stylegan3-t", "fp16", "stylegan", 9 + 9 + 3),
        ("stylegan3-r", "fp32", "stylegan", 9 + 9 + 3),
        ("stylegan2", "fp32", "stylegan", 9 + 9 + 3 + 3),
        ("stylegan3-t", "fp32", "projected", 9 + 3),
        ("stylegan3-t", "fp32", "r3gan", 9 + 9),
    ],
)
def test_replayed_training_equals_eager_training(base, precision, recipe, step_count, replays, tmp_path):
    """With ADA, classes, accumulation, style mixing, and a blur whose filter shrinks and then ends."""
    preset = write_preset(tmp_path, base=base, r1_interval=3, blur_sigma=0.8, blur_kimg=0.08, ada_kimg=0.2)
    flags = {"cfg": preset.removeprefix("--cfg="), "data": "", "batch": 8, "batch_gpu": 4, "p": 0.5}
    flags |= write_backbone(tmp_path) | {"pixel_weight": 1} if recipe == "projected" else {"recipe": recipe}
    flags |= {"burn_in_kimg": 0.05} if recipe == "r3gan" else {}
    config, results = resolve_config(load_options(flags | {"precision": precision}), (16, 16), 3, 3), []
    batches = [
        Batch(torch.randint(256, (8, 16, 16, 3)).byte(), make_one_hot(torch.randint(3, (8,)), 3)) for _ in range(9)
    ]
    for enabled in (False, True):
        updater = build_updater(config, Labels(np.arange(3), 3), CPU)
        updater.graphs.enabled = enabled
        with devices.precision(precision):
            for batch in batches:
                updater.step(batch)
        updater.stats.reduce_pending()
        results.append((updater.state_dict(), updater.stats.pop_summary()))
    assert updater.graphs.enabled and len(replays) == 2 * step_count
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["stylegan3-t-64", "stylegan2-64"])
def test_replayed_images_equal_eager_images(name, replays):
    G = load_generator(DATA / f"{name}.pkl")
    replayed = list(generate_images(G, range(7), batch=2))
    assert len(replays) == 2  # The first batch and the shorter last one are eager.
    eager = [image for start in range(0, 7, 2) for image in generate_images(G, range(7)[start : start + 2])]
    assert len(replays) == 2 and np.array_equal(replayed, eager)


def test_random_noise_differs_between_replays(replays, caplog):
    images = generate_images(load_generator(DATA / "stylegan2-64.pkl"), [0] * 4, batch=1, noise_mode="random")
    assert len({image.tobytes() for image in images}) == 4 and len(replays) == 3 and not caplog.text


def test_replayed_metrics_equal_eager_metrics(replays, monkeypatch):
    monkeypatch.setattr(metrics.sampling, "choose_batch_size", lambda G: 2)
    G = load_generator(DATA / "stylegan3-r-64.pkl")
    replayed = metrics.evaluate("eqr50k", G, num=8)["results"]
    monkeypatch.setattr(graphs, "are_graphs_enabled", lambda device: False)
    assert replayed == metrics.evaluate("eqr50k", G, num=8)["results"] and len(replays) == 6


def test_forward_hooks_run_for_every_batch(replays):
    G, calls = load_generator(DATA / "stylegan3-t-64.pkl"), []
    G.synthesis.layers[1].register_forward_hook(lambda *_: calls.append(1))
    assert len(list(generate_images(G, range(4), batch=1))) == len(calls) == 4 and not replays


@pytest.mark.parametrize(
    ("fault", "reason"), [("host read", "not permitted"), ("host value", "differs"), ("NaN", "not finite")]
)
def test_a_failure_falls_back_to_eager_with_one_warning(fault, reason, replays, caplog):
    total, call_count = torch.zeros(()), iter(range(9))

    def accumulate(inputs):
        total.add_(inputs["x"].item() if fault == "host read" else inputs["x"])
        return {"y": inputs["x"] * (2 if next(call_count) != 1 else {"host value": 3, "NaN": torch.nan}.get(fault, 2))}

    runner = GraphRunner(CPU, [total])
    assert [runner.run("sum", accumulate, {"x": torch.tensor(x)})["y"].item() for x in (1.0, 4.0)] == [2, 8]
    assert total == 5 and len(caplog.records) == 1 and reason in caplog.text


def test_exception_in_captured_function_propagates(replays, caplog):
    with pytest.raises(KeyError):
        GraphRunner(CPU).run("lookup", lambda inputs: inputs["absent"], {})
    assert not caplog.text


@pytest.mark.parametrize("name", ["T-256", "R-256", "S2-256"])
def test_iterations_with_different_draws_have_the_same_trace(name):
    first, second = (count_iteration(name, iteration) for iteration in (16, 48))
    assert len(first.graph_trace) > 1000 and first.graph_trace == second.graph_trace and not first.conversions


@pytest.mark.parametrize("name", ["T-256", "R-256"])
def test_launch_counts(name):
    iteration = count_iteration(name, 1)
    assert count_generator_pass(name).launches.total() <= 400 and iteration.launches.total() <= 1000
    assert iteration.launches["filtered_lrelu"] == 2 * 14
