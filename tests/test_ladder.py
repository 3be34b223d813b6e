"""Configs B to H of Karras et al. 2021, Section 3 and Figure 3."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import metrics
import training
from aliasfree import GeneratorConfig, load_snapshot
from aliasfree.checkpoints.exporting import save_pickle
from aliasfree.checkpoints.snapshot import Snapshot
from aliasfree.generation import build_inverse_transform
from aliasfree.networks.schedule import build_layer_table
from benchmarks import variants
from dnnlib import UserError
from torch_utils.ops.filters import design_sinc_filter
from training.config.presets import load_options
from training.config.resolution import resolve_config

from support import DATA, assert_same_run, compute_error, write_images

PRESETS = [f"config-{letter}" for letter in "bcdefgh"]
SMALL = {"cbase": 256, "cmax": 8, "generator": {"z_dim": 8, "w_dim": 8}}
EXTENSIONS = {
    "use_fourier_input",
    "use_noise_inputs",
    "normalize_jointly",
    "layer_schedule",
    "upsampling_filter",
    "use_input_affine",
}


def resolve_preset(preset, size=(256, 256), **options):
    return resolve_config(load_options({"cfg": preset, "data": "", "device": "cpu", **options}), size, 3, 0)


def build_generator(preset, size=(32, 32)):
    return resolve_preset(preset, size, **SMALL).G.build().requires_grad_(False)


def list_specs(preset):
    return build_layer_table(resolve_preset(preset).G)[:-1]


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_has_the_recipe_of_the_paper(preset):
    config = resolve_preset(preset)
    actual = config.G.map_depth, config.D.mbstd_group_size, config.recipe.mixing, config.recipe.pl_weight
    assert actual == ((8, 8, 0.9, 2) if preset < "config-d" else (2, 4, 0, 0))
    assert config.G.preset == preset and config.G.has_input_transform
    assert config.G.has_noise_inputs == (preset == "config-b")


def test_b_replaces_the_constant_with_fourier_features():
    synthesis = resolve_preset("config-b", (8, 8)).G.build_synthesis()
    radii, w = synthesis.input.freqs.norm(dim=1), torch.randn(1, 512)
    assert "b4.const" not in synthesis.state_dict()
    assert radii.max() <= 2 and radii.square().mean().item() == pytest.approx(2, rel=0.1)
    y, x = torch.meshgrid(*[(torch.arange(4) - 1.5) / 4] * 2, indexing="ij")
    waves = torch.sin(2 * math.pi * (torch.stack([x, y], -1) @ synthesis.input.freqs.T + synthesis.input.phases))
    expected = (waves @ synthesis.input.weight.T / math.sqrt(512)).permute(2, 0, 1)[None]
    assert compute_error(synthesis.input(w), expected) < 1e-5
    translated = synthesis.input(w, build_inverse_transform((1 / 4, 0)))
    assert compute_error(translated[..., 1:], expected[..., :-1]) < 1e-5


def test_c_has_no_noise_inputs():
    with_noise, without = ({*build_generator(preset).state_dict()} for preset in ("config-b", "config-c"))
    assert without == {name for name in with_noise if "noise" not in name} != with_noise


def test_d_upsamples_bilinearly_without_a_margin():
    specs = list_specs("config-d")
    assert [spec.output.size[0] for spec in specs] == [size for size in (4, 8, 16, 32, 64, 128, 256) for _ in range(2)]
    assert [spec.output.channels for spec in specs] == [min(32768 // spec.output.rate, 512) for spec in specs]
    layer, x, w = build_generator("config-d").synthesis.layers[2], torch.randn(1, 8, 4, 4), torch.randn(1, 8)
    layer.magnitude_ema.fill_(4)
    weight = layer.weight * layer.affine(w)[..., None, None]
    y = F.conv2d(x / 2, weight / weight.square().sum((1, 2, 3), keepdim=True).sqrt(), padding=2)
    y = F.interpolate(y, scale_factor=2, mode="bilinear")[..., 2:-2, 2:-2]
    assert compute_error(layer(x, w), F.leaky_relu(y, 0.2) * math.sqrt(2)) < 1e-5


def test_e_has_a_margin_and_critically_sampled_sinc_filters():
    specs = list_specs("config-e")
    assert [spec.output.size[0] - spec.output.rate for spec in specs] == [20] * 13 + [0]
    assert [(spec.up, spec.down) for spec in specs] == [(1, 1), (1, 1), *[(2, 1), (1, 1)] * 6]
    for spec in specs[2::2]:
        rate = spec.input.rate
        assert spec.design_up_filter().allclose(
            design_sinc_filter(12, rate / 2, (math.sqrt(2) - 1) * rate / 2, 2 * rate)
        )


def test_f_applies_the_leaky_relu_at_twice_the_rate():
    assert [(spec.up, spec.down) for spec in list_specs("config-f")] == [(2, 2), (2, 2), *[(4, 2), (2, 2)] * 6]


def test_g_lowers_the_cutoff_except_at_the_highest_resolution():
    signals = [spec.output for spec in list_specs("config-g")]
    assert [signal.cutoff for signal in signals[-2:]] == [128, 128]
    for signal in signals[:-2]:
        assert signal.cutoff == pytest.approx((2 - math.sqrt(2)) * signal.rate / 2)
        assert signal.cutoff + signal.half_width == pytest.approx(signal.rate / 2)
        assert signal.channels == round(min(16384 / signal.cutoff, 512))


@pytest.mark.parametrize(("preset", "depends_on_w"), [("config-g", False), ("config-h", True)])
def test_h_transforms_the_input_by_w(preset, depends_on_w):
    fourier = build_generator(preset).synthesis.input
    for parameter in fourier.parameters():
        parameter.normal_()
    first, second = fourier(torch.randn(2, 8))
    assert (compute_error(first, second) > 0.1) == depends_on_w


def test_eq_t_rises_from_b_to_g():
    scores = []
    for preset in ("config-b", "config-d", "config-f", "config-g"):
        G = variants.build_generator(SMALL | {"cfg": preset, "resolution": 32, "seed": 0, "device": "cpu"}, None, "")
        scores.append(metrics.evaluate("eqt50k_int", G, num=8)["results"]["eqt50k_int"])
    assert all(lower + 2 < higher for lower, higher in pairwise(scores)), scores


@pytest.mark.parametrize("preset", PRESETS)
def test_non_square_generator_has_gradients_and_cannot_be_pickled(preset, tmp_path):
    G = build_generator(preset, (12, 20)).requires_grad_()
    images = G(torch.randn(2, 8))
    images.square().sum().backward()
    assert images.shape == (2, 3, 12, 20) and all(parameter.grad.isfinite().all() for parameter in G.parameters())
    with pytest.raises(UserError, match=r"A \.pkl cannot store"):
        save_pickle(Snapshot(build_generator(preset, (8, 8))), tmp_path / "network.pkl")


@pytest.mark.parametrize("preset", ["stylegan2", "stylegan3-t", "stylegan3-r"])
def test_released_presets_store_no_extension_field(preset):
    config = resolve_preset(preset)
    assert not EXTENSIONS & {*config.G.model_dump(), *config.model.generator}


def test_a_flexible_schedule_setting_is_an_error_with_another_schedule():
    with pytest.raises(UserError, match="`num_layers` has no effect"):
        GeneratorConfig.parse({"img_size": (8, 8), "layer_schedule": "critical", "num_layers": 6}, "test")


@pytest.mark.parametrize(("preset", "other"), [("config-c", "stylegan2"), ("config-d", "config-e")])
def test_run_resumes_exactly_and_fine_tunes(preset, other, tmp_path):
    options = {"data": write_images(tmp_path / "images", size=(8, 8)), "outdir": tmp_path / "runs", "device": "cpu"}
    options |= {"batch": 8, "tick": 0.008, "metrics": "none", "aug": "noaug", "gpus": 1, "verbose": False}
    uninterrupted, resumed = (training.train(cfg=preset, kimg=kimg, **options, **SMALL) for kimg in (0.016, 0.008))
    training.train(resume=resumed, kimg=0.016, verbose=False)
    assert_same_run(resumed.directory, uninterrupted.directory)
    tuned = training.train(resume=resumed.snapshots[-1], kimg=0.008, **options)
    G = load_snapshot(tuned.directory).G_ema
    assert tuned.config.run.cfg == preset and G.config == resumed.config.G
    with pytest.raises(UserError, match=f"is a {preset} model"):
        training.train(resume=resumed.snapshots[-1], cfg=other, **options)


@pytest.mark.parametrize(("source", "preset"), [("stylegan2-64", "config-b"), ("stylegan3-t-64", "config-h")])
def test_fine_tuning_a_released_model_with_a_ladder_preset_is_an_error(source, preset, tmp_path):
    with pytest.raises(UserError, match="but the options ask for"):
        training.describe_training(write_images(tmp_path, 4, (64, 64)), resume=DATA / f"{source}.pkl", cfg=preset)
