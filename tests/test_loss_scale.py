"""Float16 training, which a CPU emulates by rounding where a GPU stores."""

import copy

import pytest
import torch

from benchmarks import common
from benchmarks.gpu_verification import compute_gradient_errors
from benchmarks.train import build_step
from torch_utils import devices
from training.components import loss_scale

from support import assert_same_run, get_only_run, read_final_state, run_command, write_preset

CPU = torch.device("cpu")


@pytest.mark.parametrize(("name", "batch"), [("T-256", 4), ("T-128", 32), ("R-64", 64), ("S2-128", 32)])
def test_float16_gradients_are_within_five_percent(name, batch, monkeypatch):
    monkeypatch.setitem(common.MODELS, name, {"cbase": 2048, "cmax": 16 if name[0] != "R" else 8})
    monkeypatch.setitem(common.DESIGNS, name, {} if name.startswith("S2") else {"num_layers": 8})
    errors = compute_gradient_errors(name, batch, CPU)
    assert len(errors) >= 3 and max(errors.values()) < 0.05, errors


def test_unscaled_float16_gradients_underflow(monkeypatch):
    """The same comparison, with the gradients that a batch of 1024 would give each image."""
    monkeypatch.setattr(loss_scale, "INITIAL_SCALE", 4 / 1024)
    monkeypatch.setitem(common.MODELS, "T-64", {"cbase": 2048, "cmax": 16})
    assert compute_gradient_errors("T-64", 4, CPU)["Gmain"] > 0.2


def test_an_overflow_skips_the_step_and_halves_the_scale():
    with devices.precision("fp16"):
        updater, step = build_step("T-32", CPU, 4)
        updater.loss_scales["Gmain"].scale.fill_(2.0**40)
        before = copy.deepcopy(updater.get_live_tensors())
        step(1)
    after = updater.get_live_tensors()
    generator_keys = [f"G.{name}" for name in updater.optimizers["G"].parameters]
    assert all(after[key].equal(before[key]) for key in (*generator_keys, *(k for k in after if "adam.G" in k)))
    assert after["loss_scale.Gmain.scale"] == loss_scale.MAX_SCALE and after["adam.D.b4.out.bias.step"] == 1


def test_scale_halves_on_overflow_and_doubles_after_growth_interval(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    scaler, history = loss_scale.LossScale(CPU), []
    for value in (1, 1, torch.inf, 1, torch.nan, 1, 1):
        gradients = torch.tensor([value, 6.0]) * scaler.scale
        overflow = scaler.unscale(gradients, 3)
        assert gradients[1] == 2 and overflow == (value != 1)
        history.append(scaler.scale.item() / loss_scale.INITIAL_SCALE)
    assert history == [1, 2, 1, 1, 0.5, 0.5, 1]


@pytest.mark.parametrize("base", ["stylegan3-t", "stylegan2"])
def test_a_float16_run_resumes_exactly(base, train, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    train += [write_preset(tmp_path, base=base, kimg=0.064), "--precision=fp16", "--p=0.5"]
    run_command(*train, f"--outdir={tmp_path / 'whole'}")
    run_command(*train, "--kimg=0.028")
    run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.064")
    assert_same_run(get_only_run(tmp_path), get_only_run(tmp_path, "whole"))
    assert read_final_state(get_only_run(tmp_path))["loss_scale.Gmain.scale"] != loss_scale.INITIAL_SCALE
