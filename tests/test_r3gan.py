import numpy as np
import pytest
import torch
import torch.nn.functional as F

from aliasfree.images import from_pixels
from training.components.loader import Batch
from training.components.updater import build_updater
from training.config.presets import load_options
from training.config.resolution import resolve_config
from training.recipes.objective import MicroBatch

from support import assert_same_run, get_error_line, get_only_run, run_command, write_images, write_preset


def build_r3gan_updater(tmp_path, **options):
    options |= {"cfg": write_preset(tmp_path).removeprefix("--cfg="), "data": "", "recipe": "r3gan"}
    return build_updater(resolve_config(load_options(options), (16, 16), 3, 0), None, torch.device("cpu"))


def draw_batch(image_count=0):
    pixels = torch.randint(256, (4, 16, 16, 3)).byte()
    return MicroBatch(pixels, torch.zeros(4, 0), np.random.default_rng(0), image_count)


def test_losses_of_a_linear_discriminator(tmp_path):
    """Its gradient is its weight, so both penalties are the weight's squared norm."""
    objective, weight = build_r3gan_updater(tmp_path, gamma=3, magnitude_kimg=1e9).objective, torch.randn(768, 1) / 30
    objective.D = lambda images, c, batch_count: images.flatten(1) @ weight
    inputs = objective.draw_discriminator_inputs(draw_batch())
    margin = (objective.generate_images(inputs)[0] - from_pixels(inputs["pixels"])).flatten(1) @ weight
    torch.testing.assert_close(objective.compute_generator_loss(inputs).value, -F.logsigmoid(margin).mean())
    expected = -F.logsigmoid(-margin).mean() + 3 * weight.square().sum()
    torch.testing.assert_close(objective.compute_discriminator_loss(inputs).value, expected)


@pytest.mark.parametrize(
    ("image_count", "lr", "beta2", "gamma", "p"),
    [(0, 0.008, 0.9, 10, 0), (500, 0.005, 0.945, 5.5, 0.15), (1000, 0.002, 0.99, 1, 0.3), (9000, 0.002, 0.99, 1, 0.3)],
)
def test_schedules(image_count, lr, beta2, gamma, p, tmp_path):
    updater, batch = (
        build_r3gan_updater(tmp_path, glr=0.008, dlr=0.008, gamma=10, burn_in_kimg=1),
        draw_batch(image_count),
    )
    updater.iteration = image_count // 4
    updater.step(Batch(batch.pixels, batch.labels))
    for optimizer in updater.optimizers.values():
        assert (optimizer.settings.lr, *optimizer.settings.betas) == pytest.approx((lr, 0, beta2))
    assert updater.objective.draw_discriminator_inputs(batch)["gamma"].item() == pytest.approx(gamma)
    assert updater.objective.get_progress()["Progress/augment"] == pytest.approx(p, abs=0.003)


def test_resuming_is_bit_exact(train, tmp_path):
    data = write_images(tmp_path / "gray", size=(32, 16), mode="L", classes=("a", "b"))
    command = [
        *train,
        f"--data={data}",
        "--cond",
        "--recipe=r3gan",
        "--burn-in-kimg=0.02",
        "--precision=fp16",
        "--metrics=none",
    ]
    run_command(*command, "--kimg=0.028", f"--outdir={tmp_path}/whole")
    run_command(*command, "--kimg=0.012")
    run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.028")
    assert_same_run(get_only_run(tmp_path), get_only_run(tmp_path, "whole"))


def test_ada_is_refused(train):
    assert "--aug=fixed" in get_error_line(*train, "--recipe=r3gan", "--aug=ada")
