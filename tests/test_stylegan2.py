import json

import numpy as np
import pytest
import torch

import metrics
from aliasfree import Generator, StyleGAN2Config, load, load_generator, load_snapshot
from aliasfree.checkpoints.container import select_prefix
from aliasfree.generation import draw_latents
from metrics import sampling
from torch_utils import devices
from training import RecipeContext
from training.components.updater import Updater
from training.config.presets import load_options
from training.config.resolution import resolve_config
from training.recipes import objective as objective_module
from training.recipes.objective import MicroBatch

from support import (
    DATA,
    STYLEGAN2,
    assert_same_run,
    compute_error,
    get_error_line,
    get_only_run,
    load_reference,
    make_one_hot,
    read_json_lines,
    run_command,
    write_images,
    write_preset,
)

NETWORK = DATA / "stylegan2-64.pkl"


def build_objective(**flags):
    snapshot = load_snapshot(NETWORK)
    options = load_options({"cfg": "stylegan2", "data": "", "aug": "noaug", "batch": 4, "device": "cpu", **flags})
    config = resolve_config(options, (64, 64), 3, 0)
    return config.recipe.build(
        RecipeContext(snapshot.G.requires_grad_(), snapshot.D.requires_grad_(), config, None)
    ), config


@pytest.mark.parametrize("name", STYLEGAN2)
def test_images_match_the_reference(name, path):
    G, expected = load_generator(DATA / f"{name}.pkl"), load_reference(name)
    z, c = draw_latents([0, 1, 85], G.z_dim), make_one_hot([1, 1, 1], G.c_dim)
    assert compute_error(G.mapping(z, c), expected["ws"]) < 1e-5
    assert compute_error(G(z, c, noise_mode="const"), expected["images"]) < 1e-4
    assert compute_error(G(z, c, noise_mode="const", truncation_psi=0.7), expected["images_trunc"]) < 1e-4


def test_gradients_match_the_reference(path, monkeypatch):
    (objective, config), expected = build_objective(mixing=0, pl_interval=1), load_reference("stylegan2-64")
    G, batch = objective.G, MicroBatch(torch.zeros(4, 64, 64, 3), torch.zeros(4, 0), np.random.default_rng(0), 0)
    noise = torch.cat([values.flatten() for name, values in G.named_buffers() if name.endswith("noise_const")])
    probe = torch.tensor(np.random.RandomState(0).randn(2, 3, 64, 64)).float()

    def draw_fixed_latents(_, count):
        return {
            "z": draw_latents(range(10, 10 + count), G.z_dim),
            "c": batch.labels[:count],
            "noise": noise.repeat(count, 1),
        }

    objective.draw_latents = draw_fixed_latents
    monkeypatch.setattr(objective_module, "draw_noise", lambda *_: probe)
    updater = Updater(objective, config)
    for label, phase in zip(["Gmain", "Greg"], objective.phases, strict=False):
        actual = select_prefix(updater.compute_gradients(phase, [batch])[0], "G")
        expected_gradients = {
            key.split("/")[2]: value for key, value in expected.items() if key.startswith(f"grad/{label}/")
        }
        assert len(expected_gradients) > 50 and not any(
            actual[key].any() for key in actual.keys() - expected_gradients.keys()
        )
        for key, gradient in expected_gradients.items():
            assert compute_error(actual[key], gradient) < 1e-3, (label, key)
    assert objective.pl_mean.item() == pytest.approx(0.01 * expected["path_lengths"].mean().item(), rel=1e-4)


def test_recipe_defaults():
    objective, config = build_objective()
    assert (config.G.map_depth, config.recipe.mixing) == (8, 0.9)
    assert [(phase.network, phase.interval) for phase in objective.phases] == [("G", 1), ("G", 4), ("D", 1), ("D", 16)]
    rate, (_, beta) = objective.optimizers["G"]
    assert (rate, beta) == pytest.approx((0.002 * 4 / 5, 0.99 ** (4 / 5)))
    with torch.device("meta"):  # Karras et al. 2020 give 30 million for 1024x1024.
        assert sum(p.numel() for p in Generator(StyleGAN2Config(img_size=(1024, 1024))).parameters()) // 10**6 == 30


def test_style_mixing_has_probability_0_9_and_any_cutoff():
    objective, _ = build_objective()
    batch = MicroBatch(torch.zeros(1, 3, 64, 64), torch.zeros(1, 0), np.random.default_rng(0), 0)
    objective.G.synthesis.forward = lambda *_, **__: None
    mixed = [objective.generate_images(objective.draw_latents(batch, 1))[1][0] for _ in range(300)]
    cutoff_counts = np.bincount([int((ws == ws[0]).all(1).sum()) for ws in mixed])
    assert cutoff_counts[0] == 0 and cutoff_counts[1:].all() and 15 < cutoff_counts[10] < 45


def test_noise_modes():
    model = load(NETWORK, "cpu")
    const, repeated, none, random, other = (
        model.images(0, noise_mode=mode)[0] for mode in ("const", "const", "none", "random", "random")
    )
    assert const == repeated and len({image.tobytes() for image in (const, none, random, other)}) == 4


def test_float16_agrees_with_float32(monkeypatch):
    G = load_generator(DATA / "stylegan2-ada-32-cond.pkl")
    z, c = draw_latents([0], G.z_dim), make_one_hot([1], 3)
    monkeypatch.setattr(devices, "get_reduced_dtype", lambda device: torch.float16)
    assert 1e-5 < compute_error(G(z, c, noise_mode="const"), G(z, c, noise_mode="const", force_fp32=True)) < 1e-2


def test_a_metric_has_its_own_noise_for_each_sample(tmp_path, monkeypatch):
    G, data = load_generator(NETWORK), write_images(tmp_path, 4, (64, 64))
    expected = metrics.evaluate("fd_pixels", G, data=data, num=7)["results"]
    monkeypatch.setattr(sampling, "choose_batch_size", lambda G: 3)
    assert metrics.evaluate("fd_pixels", G, data=data, num=7)["results"] == pytest.approx(expected, rel=1e-4)


def test_a_wide_conditional_run_resumes_exactly(train, tmp_path):
    data = write_images(tmp_path / "wide", size=(8, 16), classes="ab")
    train += [write_preset(tmp_path, base="stylegan2", kimg=0.04), f"--data={data}", "--cond"]
    run_command(*train, f"--outdir={tmp_path / 'uninterrupted'}")
    run_command(*train, "--kimg=0.02")
    run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.04")
    assert_same_run(get_only_run(tmp_path), get_only_run(tmp_path, "uninterrupted"))
    assert "Loss/pl_penalty" in read_json_lines(get_only_run(tmp_path) / "stats.jsonl")[0]
    assert load(get_only_run(tmp_path)).images(0, label="b")[0].size == (16, 8)


def test_fine_tuning_takes_the_architecture_and_the_recipe(tmp_path):
    data, source = write_images(tmp_path / "gray", size=(32, 32), mode="L"), DATA / "stylegan2-ada-32-cond.pkl"
    command = [
        "train",
        f"--data={data}",
        f"--resume={source}",
        "--batch=4",
        "--kimg=0.004",
        f"--outdir={tmp_path}/runs",
    ]
    assert "with model = stylegan2" in get_error_line(*command, "--cfg=stylegan3-t")
    run_command(*command, "--cfg=stylegan2", "--dry-run")
    run_command(*command)
    config = json.loads((get_only_run(tmp_path) / "training_options.json").read_text())
    assert [config[key] for key in ("cfg", "map_depth", "pl_weight", "discriminator")] == ["stylegan2", 2, 2, "orig"]
    tuned, original = load_snapshot(get_only_run(tmp_path)).G, load_snapshot(source).G
    assert compute_error(tuned.synthesis.b16.conv0.weight, original.synthesis.b16.conv0.weight) < 0.02


@pytest.mark.parametrize(
    "command",
    [
        ["gen-video", "--seeds=0", "--rotate=10"],
        ["gen-video", "--seeds=0", "--stabilize"],
        ["calc-metrics", "--metrics=eqt50k_int"],
    ],
)
def test_commands_that_need_an_input_transform_fail(command):
    assert "stylegan2" in get_error_line(*command, f"--network={NETWORK}")


def test_gen_images_ignores_a_transform_with_a_notice(tmp_path):
    result = run_command("gen-images", f"--network={NETWORK}", "--seeds=0", "--rotate=10", f"--outdir={tmp_path}")
    assert "--rotate is ignored" in result.stderr
