"""Spectra, texture sticking, and the variants of config R."""

import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import aliasfree
from metrics import spectra, spectrum_plots, sticking
from torch_utils.ops.filtered_lrelu import filtered_lrelu
from training.config.presets import load_options
from training.config.resolution import resolve_config

from support import DATA, compute_error, get_error_line, read_pixels, run_command, write_images

NETWORK = DATA / "stylegan3-t-64.pkl"


@given(st.integers(2, 20), st.integers(2, 20), st.integers(1, 5), st.floats(0, 10))
def test_the_spectrum_is_the_mean_periodogram(height, width, interp, beta):
    images = torch.rand(3, 2, height, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 255
    window = np.outer(*(scipy.signal.windows.kaiser(side, beta) for side in (height, width)))
    transform = np.fft.fft2((images.numpy() - 100) / 60 * window, (height * interp, width * interp))
    actual = spectra.compute_average_spectrum(images, (height, width), 100, 60, beta, interp)
    np.testing.assert_allclose(actual, np.mean(abs(transform) ** 2, (0, 1)) / np.sum(window**2), rtol=1e-6, atol=1e-9)


def test_a_diagonal_wave_peaks_at_its_frequency():
    x, y = torch.arange(48), torch.arange(32)[:, None]
    spectrum = spectra.compute_average_spectrum(
        [torch.cos(0.4 * torch.pi * (x + y))[None].double()], (32, 48), 0, 1, 8, 4
    )
    levels = spectrum_plots.to_decibels(spectrum.numpy(), 0)
    (frequencies, diagonal), (_, horizontal) = (
        spectrum_plots.compute_profile(levels, is_diagonal) for is_diagonal in (True, False)
    )
    assert (
        frequencies[diagonal.argmax()] == pytest.approx(0.2 * 2**0.5, abs=0.005)
        and horizontal.max() < diagonal.max() - 40
    )


def test_avg_spectra_commands_write_spectra_and_plots(tmp_path):
    data = write_images(tmp_path / "noise", 60, (16, 24))
    values = np.stack([read_pixels(path) for path in data.iterdir()])
    flags = run_command("avg-spectra", "stats", f"--source={data}").stdout.split()
    assert [float(flag.partition("=")[2]) for flag in flags] == pytest.approx([values.mean(), values.std()], rel=1e-5)
    run_command("avg-spectra", "calc", f"--source={data}", f"--dest={tmp_path}/$a$.npz", *flags)
    spectrum, size = spectra.load_spectrum(tmp_path / "$a$.npz")
    assert size == (16, 24) and spectrum.shape == (64, 96) and abs(10 * np.log10(spectrum)).max() < 1.5
    assert (
        "Using --mean"
        in run_command("avg-spectra", "calc", f"--source={NETWORK}", "--num=2", f"--dest={tmp_path}/b.npz").stdout
    )
    run_command("avg-spectra", "heatmap", tmp_path / "$a$.npz", f"--save={tmp_path}/heat.png", "--dpi=50")
    run_command("avg-spectra", "slices", tmp_path / "$a$.npz", tmp_path / "b.npz", f"--save={tmp_path}/slices.pdf")
    assert (
        read_pixels(tmp_path / "heat.png").shape[:2] == (250, 300)
        and (tmp_path / "slices.pdf").read_bytes()[:4] == b"%PDF"
    )
    assert "Cannot read a spectrum" in get_error_line("avg-spectra", "heatmap", tmp_path / "heat.png")


def test_sticking_panels_match_generated_images(tmp_path):
    model = aliasfree.load(NETWORK, "cpu")
    _, average, over_time = (
        np.asarray(panel)[::4, ::4].astype(int) for panel in sticking.draw_panels(model.G, 3, None, 1, 4, 0.25)
    )
    ws = model.latents(range(3, 8))
    assert abs(average - np.mean(model.images(ws[:1].lerp(ws[1:], 0.2)), axis=0)).max() <= 1
    for time, image in zip((0, -1), model.images([3, 4]), strict=True):
        assert abs(over_time[:, time] - np.asarray(image)[:, 16]).max() <= 1
    networks = [f"--network={path}" for path in (NETWORK, DATA / "stylegan2-ada-32-cond.pkl")]
    run_command("sticking", *networks, "--class=0", "--num=2", f"--output={tmp_path}/both.png")
    assert Image.open(tmp_path / "both.png").size == (530, 846)


@pytest.mark.parametrize(
    ("preset", "up_and_down", "taps", "stopband"),
    [
        ("n4", {(2, 2), (4, 2)}, 8, 2**2.1),
        ("m1", {(1, 1), (2, 1)}, 1, 2**2.1),
        ("m4", {(4, 4), (8, 4)}, 24, 2**2.1),
        ("stopband", {(2, 2), (4, 2)}, 12, 2**1.5),
    ],
)
def test_r_variant_presets_set_factors_taps_and_stopband(preset, up_and_down, taps, stopband):
    options = load_options({"cfg": f"stylegan3-r-{preset}", "data": "", "cbase": 128, "cmax": 8, "device": "cpu"})
    config = resolve_config(options, (32, 32), 3, 0).G
    layers = aliasfree.Generator(config).synthesis.layers[:-1]
    assert (config.conv_kernel, config.first_stopband) == (1, pytest.approx(stopband))
    assert {(layer.spec.up, layer.spec.down) for layer in layers} == up_and_down
    assert layers[0].spec.down_taps == taps


@pytest.mark.parametrize("up", [4, 8])
def test_cpu_kernel_supports_4x_lrelu_upsampling(up):
    fd = torch.randn(24, 24)
    fu, fd, x = torch.randn(6 * up), (fd + fd.flip(0)) + (fd + fd.flip(0)).flip(1), torch.randn(1, 16, 19, 70)
    results = []
    for impl in ("cuda", "ref"):
        y = filtered_lrelu(x.requires_grad_(), fu, fd, None, up, 4, [21, 18, 21, 18], impl=impl)
        assert ("FilteredLrelu" in y.grad_fn.name()) == (impl == "cuda")
        results.append([y, *torch.autograd.grad(y.square().sum(), x)])
    assert max(map(compute_error, *results)) < 2e-3
