"""The correctness steps of the GPU check. Each returns its summary, or raises."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import cast
from unittest import mock

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from aliasfree import Generator, generate_images, load_generator
from aliasfree.generation import draw_latents
from benchmarks.common import MODELS, build_generator
from benchmarks.train import build_step
from torch_utils import devices
from torch_utils.graphs import GraphRunner, Tensors
from torch_utils.modules import list_mutable_buffers
from torch_utils.ops.filtered_lrelu import filtered_lrelu, selection, self_check
from torch_utils.ops.filtered_lrelu.variant import Variant
from torch_utils.ops.filters import design_sinc_filter
from torch_utils.ops.runtime import streaming
from torch_utils.ops.runtime.self_check import CheckResult, compute_max_error, require_tolerances
from training.components.updater import Updater
from training.recipes.projected import ProjectedRecipe

SHAPES = [(2, 19, 23, 21), (1, 130, 38, 54), (3, 16, 150, 77)]
TRAIN_SCRIPT = Path(__file__).parent.parent / "train.py"


def require_condition(condition: bool, summary: str) -> str:
    if not condition:
        raise ArithmeticError(summary)
    return summary


def check_fused_kernel(variant: Variant, rank: int | None, device: torch.device) -> str:
    """The tensor-core kernel if there is a `rank`, and otherwise the lane kernel."""
    if rank:
        kernel = selection.TENSOR_CORE_KERNELS.build_kernel((variant, rank), device)
    else:
        kernel = selection.LANE_KERNELS.build_kernel(variant, device)
    shapes = [(batch, channels + -channels % (8 if rank else 1), *size) for batch, channels, *size in SHAPES]
    results = [result for shape in shapes for result in self_check.check_kernel(kernel, device, shape, rank)]
    return _summarize_results("tensor-core" if rank else "lane", results)


def _summarize_results(kernel_name: str, results: list[CheckResult]) -> str:
    require_tolerances(kernel_name, results)
    errors = {result.label: result.error for result in sorted(results, key=lambda result: result.error)}
    return ", ".join(f"error {error:.1e} in {label}" for label, error in errors.items())


def check_speedup(variant: Variant, rank: int, device: torch.device) -> str:
    speedup = selection.measure_speedup(variant, rank, device)
    return require_condition(speedup > 1, f"{speedup:.1f}x the speed of the lane kernel")


def check_streaming_kernel(variant: streaming.Variant, device: torch.device) -> str:
    return _summarize_results(
        "streaming", streaming.check_kernel(streaming.build_kernel(variant, device), variant, device)
    )


def check_huge_tensor(device: torch.device) -> str:
    """The last of 65 images starts at element 2^31, and must equal the result for that image alone."""
    f = design_sinc_filter(12, 3, 2, 16).to(device)
    x = torch.randn(65, 512, 512, 128, device=device, dtype=torch.float16).permute(0, 3, 1, 2)

    def compute_last_image(x: torch.Tensor) -> torch.Tensor:
        y = filtered_lrelu(x.requires_grad_(), f, f, None, 2, 2, [11, 10, 11, 10])
        return torch.stack([y[-1], torch.autograd.grad(y, x, y)[0][-1]]).detach()

    difference = (compute_last_image(x[-1:].clone()) - compute_last_image(x)).abs().max().item()
    return require_condition(difference < 1e-2, f"largest difference {difference:.1e}")


def check_build_time(name: str) -> str:
    """In a new process with empty caches, from the first call of each layer's `filtered_lrelu` to its result."""
    with tempfile.TemporaryDirectory() as cache:
        code = f"from benchmarks.gpu_verification import measure_build_time; print(measure_build_time({name!r}))"
        environment = os.environ | {"ALIASFREE_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
        duration = float(subprocess.check_output([sys.executable, "-c", code], env=environment))
    return require_condition(duration < 10, f"{duration:.1f} s to build and check the tensor-core kernels")


def measure_build_time(name: str) -> float:
    device = devices.select_device()
    layers = build_generator(name, device).synthesis.layers[:-1]  # type: ignore[index]
    x, started = torch.ones(1, 16, 64, 64, device=device, dtype=torch.float16), time.perf_counter()
    for layer in layers:
        if (spec := layer.spec).fp16:
            filtered_lrelu(x, layer.up_filter, layer.down_filter, None, spec.up, spec.down, spec.padding)
    return time.perf_counter() - started


def check_float16_gradients(name: str, batch: int, device: torch.device) -> str:
    errors = compute_gradient_errors(name, batch, device)
    summary = ", ".join(f"{phase} {error:.1%}" for phase, error in errors.items())
    return require_condition(all(error < 0.05 for error in errors.values()), summary)


def compute_gradient_errors(name: str, batch: int, device: torch.device) -> dict[str, float]:
    """Each phase's gradients against those of float32 without TF32, on the same weights and draws."""
    results = []
    for precision in ("fp32", "fp16"):
        with devices.precision(precision), devices.allow_tf32(precision != "fp32"):
            results.append(_compute_all_gradients(name, batch, device))
    return {phase: compute_max_error([results[1][phase]], [expected]) for phase, expected in results[0].items()}


def _compute_all_gradients(name: str, batch: int, device: torch.device) -> dict[str, torch.Tensor]:
    updater, _ = build_step(name, device, batch)
    updater.graphs.enabled, G = False, cast(Generator, updater.objective.networks["G"])
    shape, rng = (batch, *G.img_size, G.img_channels), torch.Generator().manual_seed(0)
    pixels, labels = torch.randint(256, shape, generator=rng).byte().to(device), torch.zeros(batch, 0, device=device)
    results = {}
    for index, phase in enumerate(updater.objective.phases):
        statistics, overflow = _list_statistics(updater), cast(object, True)
        initial_statistics = [tensor.clone() for tensor in statistics]
        while overflow:  # As in a run, until the loss scale no longer overflows.
            torch._foreach_copy_(statistics, initial_statistics)
            gradients, overflow = updater.compute_gradients(phase, updater.split_batch(pixels, labels, index))
        results[phase.name] = torch.cat([gradient.flatten() for gradient in gradients.values()]).cpu()
    return results


def _list_statistics(updater: Updater) -> list[torch.Tensor]:
    return [*list_mutable_buffers(updater.objective.networks), *updater.objective.get_running_statistics()]


def check_training_graphs(name: str, device: torch.device) -> str:
    """Six iterations with different draws and with accumulation, replayed and eager."""
    updates = []
    for enabled in (True, False):
        updater, step = build_step(name, device, 8)
        updater.config, updater.graphs.enabled = updater.config.replace_values(batch_gpu=4), enabled
        for network, adam in updater.objective.optimizers.items():  # Adam would amplify the differences of rounding.
            updater.objective.optimizers[network] = adam._replace(lr=0)
        for iteration in (0, 1, 2, 16, 17, 32):
            step(iteration)
        require_condition(updater.graphs.enabled == enabled, "the graphs were disabled")
        states = (optimizer.state_dict() for optimizer in updater.optimizers.values())
        squares = [torch.cat([value.flatten() for key, value in s.items() if "square" in key]).sqrt() for s in states]
        updates.append([tensor.cpu() for tensor in (*squares, *_list_statistics(updater))])
    # An accumulator is zero between iterations, and has no relative error.
    replayed, eager = zip(*(pair for pair in zip(*updates, strict=True) if any(map(torch.any, pair))), strict=True)
    error = compute_max_error(replayed, eager)
    return require_condition(error < 1e-2, f"Adam's moments and the running statistics differ by {error:.1e}")


def check_recipe_graphs(recipe: str, device: torch.device) -> str:
    """The same for another recipe. Its backbone has random weights, so that it needs no download."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"recipe": recipe}
        if recipe == "projected":
            options["backbone_weights"] = f"{directory}/backbone.safetensors"
            save_file(timm.create_model(ProjectedRecipe().backbone).state_dict(), options["backbone_weights"])
        with mock.patch.dict(MODELS["T-64"], options):
            return check_training_graphs("T-64", device)


def check_generation_graphs(name: str, device: torch.device) -> str:
    G = build_generator(name, device)
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as spy:
        replayed = np.stack(list(generate_images(G, range(11), batch=2))).astype(int)
    with mock.patch.dict(os.environ, ALIASFREE_EAGER="1"):
        difference = abs(replayed - np.stack(list(generate_images(G, range(11), batch=2)))).max()
    return require_condition(
        spy.call_count == 4 and difference <= 1, f"{spy.call_count} replays, pixels within {difference}"
    )


def check_graph_fallback(device: torch.device) -> str:
    """A function that reads a value on the host cannot be captured. Later graphs and random draws must still work."""

    def scale_by_sum(inputs: Tensors) -> Tensors:
        return {"y": inputs["x"] * inputs["x"].sum().item()}

    failing, working, x = GraphRunner(device), GraphRunner(device), torch.ones(3)
    with mock.patch("torch_utils.graphs.log") as log:
        first = failing.run("read", scale_by_sum, {"x": x})["y"].tolist()
    torch.randn(3, device=device)
    second = working.run("double", lambda inputs: {"y": inputs["x"] * 2}, {"x": x})["y"].tolist()
    valid = (first, second, failing.enabled, working.enabled) == ([3] * 3, [2] * 3, False, True)
    return require_condition(valid and log.warning.call_count == 1, "falls back with one warning")


def check_commands(device: torch.device, kimg: float, *flags: str) -> str:
    """Trains the demo through the command line, then compares its images in mixed precision with a CPU's."""
    with tempfile.TemporaryDirectory() as outdir:
        command = [sys.executable, str(TRAIN_SCRIPT), "--cfg=demo", f"--outdir={outdir}", f"--kimg={kimg}"]
        command += ["--metric-samples=256" if device.type == "cuda" else "--metric-samples=32", "--aug=ada", "--p=0.3"]
        process = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=180)
        require_condition(process.returncode == 0 and "slower" not in process.stderr, process.stderr[-2000:])
        (run,) = Path(outdir).iterdir()
        loss = json.loads((run / "stats.jsonl").read_text().splitlines()[-1])["Loss/D/loss"]["mean"]
        G = load_generator(run)
    z = draw_latents(range(8), G.z_dim)
    expected = G(z)
    error = compute_max_error([G.to(device)(z.to(device))], [expected])
    return require_condition(
        math.isfinite(loss) and error < 1e-2, f"D loss {loss:.2f}, images within {error:.1e} of a CPU's"
    )
