import copy
import itertools

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch.distributions import MultivariateNormal, kl_divergence

from aliasfree import load_generator
from aliasfree.checkpoints.naming import list_snapshots
from training.components.projected import gaussian
from training.components.projected.backbone import Backbone, get_input_size
from training.components.projected.head import Head
from training.components.projected.mixing import FeatureMixer
from training.components.updater import build_updater
from training.config.presets import load_options
from training.config.resolution import resolve_config
from training.recipes.objective import MicroBatch

from support import (
    compute_error,
    get_error_line,
    get_only_run,
    read_final_state,
    run_command,
    write_backbone,
    write_images,
    write_preset,
)

CPU = torch.device("cpu")


@pytest.fixture
def projected(train, tmp_path):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in write_backbone(tmp_path).items()]
    return [*train, *flags, "--metrics=none"]


@pytest.mark.parametrize(
    ("name", "strides"),
    [
        ("efficientnet_lite0", [4, 8, 16, 32]),
        ("tf_efficientnet_lite0", [4, 8, 16, 32]),
        ("resnet10t", [4, 8, 16, 32]),
        ("test_byobnet", [4, 8, 16, 32]),
        ("resnetv2_18", [4, 8, 16, 32]),
        ("test_convnext", [4, 8, 16, 32]),
        ("test_vit", [16] * 4),
    ],
)
def test_backbone_features_are_timms(name, strides, tmp_path):
    path = write_backbone(tmp_path, name)["backbone_weights"]
    backbone, images = Backbone(name, (256, 128)).load_weights(path), torch.rand(2, 3, 256, 128)
    model = timm.create_model(name, checkpoint_path=path).eval()
    if name == "test_vit":
        model.set_input_size(img_size=(256, 128))
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    maps = model.forward_intermediates((images - mean) / std, intermediates_only=True)
    expected, actual = (
        [maps[index] for index in (0, 2, 3, 5)] if name == "test_vit" else maps[-4:],
        backbone(images * 2 - 1),
    )
    assert [256 // x.shape[2] for x in actual] == strides
    assert max(map(compute_error, actual, expected)) < 1e-4
    assert Backbone(name, (256, 128)).estimate_activation_bytes() > sum(x[0].nbytes for x in actual)


@given(st.integers(4, 4096), st.integers(4, 4096))
def test_backbone_input_is_never_much_smaller_than_the_image(height, width):
    size = get_input_size((height, width))
    assert max(size) >= 128 and all(
        new % 32 == 0 and new >= old - 16 for new, old in zip(size, (height, width), strict=True)
    )


def test_gaussian_gradient_is_that_of_the_kl_divergence(monkeypatch):
    monkeypatch.setattr(gaussian, "RIDGE", 0)
    real, fake = ((torch.randn(500, 3) @ torch.randn(3, 3) + torch.randn(3)).requires_grad_() for _ in range(2))
    discriminator, maps = gaussian.GaussianDiscriminator(3), [x.view(5, 10, 10, 3).movedim(3, 1) for x in (real, fake)]
    assert discriminator(*maps) == 0
    discriminator.update_fits(0)
    fits = [MultivariateNormal(x.mean(0), x.T.cov(correction=0)) for x in (fake, real)]
    (expected,) = torch.autograd.grad(kl_divergence(*fits) * 2 / 3, fake)
    assert compute_error(torch.autograd.grad(discriminator(*maps), fake)[0], expected) < 1e-2


def test_gaussian_fits_survive_an_overflow():
    discriminator, features = gaussian.GaussianDiscriminator(3), torch.randn(4, 3, 8, 8)
    for iteration, fake in enumerate([features + 1, features * torch.inf]):
        discriminator(features, fake)
        discriminator.update_fits(iteration)
    assert discriminator(features, features + 1).item() == pytest.approx(3 / 1.1 / 3, rel=0.25)


def test_head_weights_have_a_spectral_norm_of_one_and_passes_leave_it_alone():
    head = Head((6, 32, 16), 16, c_dim=2)
    for parameter in head.parameters():
        parameter.data.normal_()
    for _ in range(100):
        head.update_spectral_norms()
    state, x = copy.deepcopy(head.state_dict()), torch.randn(1, 6, 32, 16).expand(2, -1, -1, -1)
    logits = head(x, torch.eye(2))
    assert not torch.allclose(*logits)
    torch.testing.assert_close(head.state_dict(), state, rtol=0, atol=0)
    layers = [layer for layer in head.modules() if isinstance(layer, torch.nn.Conv2d)]
    norms = [torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() for layer in layers]
    assert norms == pytest.approx([1] * 3, abs=0.02)


def test_each_mixed_map_depends_on_the_coarser_ones_only():
    features = [torch.randn(1, width, side, side).requires_grad_() for width, side in ((4, 8), (8, 4), (300, 2))]
    mixer = FeatureMixer([x.detach() for x in features])
    mixed = mixer.mix_scales(mixer.mix_channels(features))
    assert [x.shape[1:] for x in mixed] == [(4, 8, 8), (8, 4, 4), (256, 2, 2)]
    for output, source in itertools.product(range(3), repeat=2):
        (gradient,) = torch.autograd.grad(mixed[output].sum(), features[source], retain_graph=True, allow_unused=True)
        assert (gradient is not None) == (source >= output)


def test_one_pass_gives_each_network_the_gradient_of_its_own_loss(tmp_path):
    options = {"cfg": write_preset(tmp_path).removeprefix("--cfg="), "data": "", **write_backbone(tmp_path)}
    objective = build_updater(
        resolve_config(load_options(options | {"pixel_weight": 1}), (16, 16), 3, 0), None, CPU
    ).objective
    pixels = torch.randint(256, (4, 16, 16, 3)).byte()
    networks = {name: list(objective.networks[name].requires_grad_().parameters()) for name in ("G", "heads", "D")}
    loss = objective.compute_loss(
        objective.draw_inputs(MicroBatch(pixels, torch.zeros(4, 0), np.random.default_rng(0), 0))
    )
    for name, parameters in networks.items():
        own_loss = loss.stats["Loss/G/loss" if name == "G" else "Loss/D/loss"]
        actual, expected = (torch.autograd.grad(x, parameters, retain_graph=True) for x in (loss.value, own_loss))
        assert any(gradient.any() for gradient in expected)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("mode", "size", "base", "flags"),
    [
        ("L", (16, 32), "stylegan3-t", ["--cond", "--precision=fp16"]),
        ("RGBA", (16, 16), "stylegan3-r", ["--alpha=keep", "--batch=8", "--batch-gpu=4"]),
        ("RGB", (16, 16), "stylegan2", ["--cond", "--pixel-weight=0.5", "--aug=ada"]),
    ],
)
def test_resuming_is_bit_exact(mode, size, base, flags, projected, tmp_path):
    data = write_images(tmp_path / "other", size=size, mode=mode, classes=("a", "b"))
    command = [*projected, write_preset(tmp_path, base=base), f"--data={data}", "--p=0.5", *flags]
    run_command(*command, "--kimg=0.024", f"--outdir={tmp_path}/whole")
    run_command(*command, "--kimg=0.008")
    run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.024")
    whole, resumed = (read_final_state(get_only_run(tmp_path, name)) for name in ("whole", "runs"))
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0)
    assert whole["adam.heads.0.body.0.bias.square"].any() and whole["gaussians.0.fake.precision"].any()


def test_snapshot_needs_no_backbone_and_resuming_needs_the_same_one(projected, tmp_path):
    run_command(*projected)
    run, weights = get_only_run(tmp_path), tmp_path / "test_efficientnet.safetensors"
    weights.rename(tmp_path / "moved.safetensors")
    assert load_generator(run)(torch.randn(1, 8)).isfinite().all()
    with safe_open(list_snapshots(run)[-1], "pt") as file:
        assert {name.partition(".")[0] for name in file.keys()} == {"G", "G_ema", "augment_pipe"}  # noqa: SIM118
    resume = ["train", f"--resume={run}", "--kimg=0.02"]
    assert "--backbone-weights=FILE" in get_error_line(*resume)
    write_backbone(tmp_path)
    assert "trained with other weights" in get_error_line(*resume)
    run_command(*resume, f"--backbone-weights={tmp_path}/moved.safetensors")


def test_fine_tuning_keeps_the_latent_size_and_the_pixel_discriminator(train, projected, tmp_path):
    run_command(*train, "--metrics=none", f"--outdir={tmp_path}/parent")
    parent = get_only_run(tmp_path, "parent")
    flags = [
        f"--resume={list_snapshots(parent)[-1]}",
        "--pixel-weight=1",
        "--dlr=0",
        "--kimg=0.004",
        "--batch=4",
        "--device=cpu",
    ]
    run_command("train", *projected[2:], *flags)
    old, new = read_final_state(parent), read_final_state(get_only_run(tmp_path))
    assert torch.equal(old["D.b4.fc.weight"], new["D.b4.fc.weight"]) and new["G.mapping.fc0.weight"].shape == (8, 8)


def test_defaults_yield_to_presets_and_arguments(tmp_path):
    def resolve(**options):
        values = resolve_config(
            load_options({"recipe": "projected", "data": "", "device": "cpu", **options}), (64, 64), 3, 0
        )
        return values.G.z_dim, values.optimizer.batch, values.optimizer.glr, values.D is None

    assert resolve() == (64, 8, 0.0025, True) and resolve(cmax=32) == (64, 8, 0.01, True)
    assert resolve(cfg="stylegan2", batch=4, generator={"z_dim": 5}, pixel_weight=1) == (5, 4, 0.002, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backbone=efficientnet_lite"], "Did you mean efficientnet_lite"),
        (["--backbone=local-dir:."], "timm has no model"),
        (["--backbone=test_resnet"], "as test_resnet"),
        (["--backbone-weights=absent.pth"], "absent.pth does not exist"),
        (["--gamma=2"], "--gamma has no effect without --pixel-weight"),
        (["--recipe=stylegan"], "is a setting of the projected recipe"),
        (["--backbone=mixer_s32_224"], "gives no feature maps for 128x128 images"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(flags, message, projected, tmp_path):
    assert message in get_error_line(*projected, *flags) and not (tmp_path / "runs").exists()


def test_backbone_that_cannot_be_downloaded_gets_the_offline_remedy(train, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    run_command(*train, "--recipe=projected", "--dry-run")
    line = get_error_line(*train, "--recipe=projected")
    assert "huggingface.co/timm/efficientnet_lite0.ra_in1k" in line and "--backbone-weights=FILE" in line
    assert not (tmp_path / "runs").exists()
