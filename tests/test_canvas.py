"""Canvases and panoramas, against the ordinary image and against the network's own translation."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aliasfree import Generator, GeneratorConfig, generate_images, load
from aliasfree.networks import layers, tiling
from dnnlib import UserError

from support import DATA, TINY, get_error_line, read_pixels, run_command

T, R = (load(DATA / f"stylegan3-{config}-64.pkl", "cpu") for config in "tr")
DESIGNS = [{}, {"conv_kernel": 1, "use_radial_filters": True}, {"filter_size": 4}, {"lrelu_upsampling": 1}]


def render(network, seeds, **options):
    return np.stack(list(generate_images(network, seeds, **options))).astype(int)


def assert_close(actual, expected, tolerance=1):
    assert actual.shape == expected.shape and abs(actual - expected).max() <= tolerance


@pytest.mark.parametrize("model", [T, R])
def test_ordinary_image_is_the_middle(model):
    image = render(model, [3, 4], rotate=20)
    assert image.std() > 10
    assert_close(render(model, [3, 4], rotate=20, canvas=(64, 64)), image)
    assert_close(render(model, [3, 4], rotate=20, canvas=(21, 30)), image[:, 17:47, 21:42])
    assert_close(render(model, [3, 4], rotate=20, canvas=(150, 70))[:, 3:67, 43:107], image, 2)


def test_canvas_shows_what_a_translation_brings_into_view(path):
    canvas = render(T, 5, canvas=(192, 128))
    assert_close(canvas[:, :64, 128:], render(T, 5, translate=(-1, 0.5)), 2)


@settings(max_examples=15)
@given(st.sampled_from(DESIGNS), st.integers(1, 90), st.integers(16, 70), st.booleans(), st.integers(4000, 30000))
def test_tiles_have_no_seams(design, height, width, panorama, max_values):
    G = Generator(GeneratorConfig(img_size=(32, 24), **TINY | design))
    options = {"canvas": (width, height), "panorama": panorama, "translate": (0.1, 0.2)}
    expected = render(G, [1, 2], **options)
    with mock.patch.dict(tiling.MAX_TILE_VALUES, cpu=max_values):
        assert_close(render(G, [1, 2], **options), expected)
    assert expected.shape == (1 if panorama else 2, height, width, 3)


@pytest.mark.parametrize("panorama", [False, True])
def test_feature_maps_are_bounded(panorama, monkeypatch):
    sizes, convolve = [], layers.conv2d
    monkeypatch.setattr(
        layers, "conv2d", lambda x, *rest, **options: sizes.append(x[0, 0].numel()) or convolve(x, *rest, **options)
    )
    monkeypatch.setitem(tiling.MAX_TILE_VALUES, "cpu", 200_000)
    render(T, 0, canvas=(500, 300), panorama=panorama)
    assert max(sizes) < 500 * 300 / 4


@pytest.mark.parametrize("axis", [0, 1])
def test_panorama_shows_each_latent_in_its_cell_and_repeats(axis):
    canvas = (64, 3 * 512) if axis == 0 else (3 * 512, 64)
    strip = render(T, [3, 4, 5], panorama=True, canvas=canvas)[0].swapaxes(0, axis)
    for index, image in enumerate(render(T, [3, 4, 5])):
        assert_close(strip[512 * index + 224 :][:64], image.swapaxes(0, axis), 4)
    pair, swapped = (render(T, seeds, panorama=True)[0] for seeds in ([3, 4], [4, 3]))
    assert_close(np.roll(pair, 64, axis=1), swapped, 4)
    steps = abs(np.diff(pair, axis=1)).mean((0, 2))
    assert steps[63] < 1.5 * max(steps[58], steps[68])


def test_commands_write_a_canvas_and_a_panorama(tmp_path):
    command = ["gen-images", f"--network={DATA}/stylegan3-t-64.pkl", "--seeds=1,2", f"--outdir={tmp_path}"]
    for flags in (["--canvas=100x40"], ["--canvas=10x40", "--grid=2x1"], ["--panorama"]):
        run_command(*command, *flags)
    assert_close(read_pixels(tmp_path / "seed0002.png"), render(T, 2, canvas=(100, 40))[0])
    assert_close(read_pixels(tmp_path / "panorama.png"), render(T, [1, 2], panorama=True)[0])
    assert read_pixels(tmp_path / "grid.png").shape == (40, 20, 3)


@pytest.mark.parametrize(
    ("network", "flags", "message"),
    [
        ("stylegan2-64", ["--canvas=99x99"], "--canvas and --panorama need StyleGAN3"),
        ("stylegan2-64", ["--panorama"], "need StyleGAN3"),
        ("stylegan3-t-64", ["--canvas=1920"], "WIDTHxHEIGHT"),
        ("stylegan3-t-64", ["--canvas=99999x99999"], "smaller --canvas"),
        ("stylegan3-t-64", ["--panorama", "--grid"], "Omit --grid"),
        ("stylegan3-t-64", ["--panorama", "--canvas=9x9"], "larger --canvas"),
    ],
)
def test_invalid_canvas_error_names_the_cause(network, flags, message, tmp_path):
    command = ["gen-images", f"--network={DATA}/{network}.pkl", "--seeds=0,1", f"--outdir={tmp_path}/out"]
    assert message in get_error_line(*command, *flags) and not list(tmp_path.iterdir())


def test_hook_and_nan_are_not_ignored():
    G = Generator(GeneratorConfig(img_size=(16, 16), **TINY))
    with G.synthesis.layers[0].register_forward_hook(lambda *_: None), pytest.raises(UserError, match="hook"):
        render(G, 0, canvas=(20, 20))
    G.synthesis.layers[-1].bias.data.fill_(torch.nan)
    with pytest.raises(UserError, match="NaN"):
        render(G, 0, canvas=(20, 20))
