import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aliasfree import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig, load_snapshot
from aliasfree.generation import build_inverse_transform, draw_latents
from aliasfree.networks import stylegan3
from aliasfree.networks.sizes import find_nearest_sizes, is_valid_size
from dnnlib import UserError
from torch_utils import devices

from support import CHECKPOINTS, DATA, STYLEGAN2, TINY, compute_error, load_reference, make_one_hot

ARCHITECTURES = json.loads((DATA / "architectures.json").read_text())
CONFIG_R = {"conv_kernel": 1, "use_radial_filters": True}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_generator_matches_the_reference(name, path):
    G, expected = load_snapshot(DATA / f"{name}.pkl").G_ema, load_reference(name)
    z, c = draw_latents([0, 1, 85], G.z_dim), make_one_hot([1, 1, 1], G.c_dim)
    ws = G.mapping(z, c)
    assert compute_error(ws, expected["ws"]) < 1e-5
    for layer, x in G.synthesis.features(ws[:1]):
        top = x.shape[2] // 2 - 4
        if f"layer/{layer}" in expected or layer != "input":
            expected_crop = expected[f"layer/{layer}"]
            assert (
                compute_error(x[:, :2, top : top + 8, top : top + 8].reshape(expected_crop.shape), expected_crop) < 1e-4
            ), layer
    assert compute_error(G(z, c), expected["images"]) < 1e-4
    assert compute_error(G(z, c, truncation_psi=0.7), expected["images_trunc"]) < 1e-4
    G.synthesis.input.transform.copy_(build_inverse_transform((0.1, -0.05), 30))
    assert compute_error(G(z, c), expected["images_moved"]) < 1e-4


@pytest.mark.parametrize("name", CHECKPOINTS + STYLEGAN2)
def test_discriminator_matches_the_reference(name, path):
    D, expected = load_snapshot(DATA / f"{name}.pkl").D, load_reference(name)
    real, c = expected["real"] / 127.5 - 1, make_one_hot([0, 1, 2, 1], D.c_dim)
    assert compute_error(D(real, c), expected["real_logits"]) < 1e-4
    if "real_logits_8" in expected:
        assert (
            compute_error(D(torch.cat([real, real.flip(3) * -0.5]), c.repeat(2, 1)), expected["real_logits_8"]) < 1e-4
        )


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_designed_filters_match_those_in_the_checkpoints(name):
    stored = load_snapshot(DATA / f"{name}.pkl").G_ema
    fresh = Generator(stored.config).state_dict()
    errors = [compute_error(fresh[key], value) for key, value in stored.state_dict().items() if key.endswith("_filter")]
    assert len(errors) >= 12 and max(errors) < 1e-6


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_published_architectures(name):
    expected, (_, variant, side) = ARCHITECTURES[name], name.split("-")
    size, width = (int(side), int(side)), 2 if variant == "r" else 1
    design = {"channel_base": expected["cbase"] * width, "channel_max": 512 * width, **(CONFIG_R if width == 2 else {})}
    with torch.device("meta"):
        G = Generator(GeneratorConfig(img_size=size, **design))
        D = Discriminator(DiscriminatorConfig(img_size=size, channel_base=expected["cbase"]))
    assert sum(p.numel() for p in G.parameters()) == expected["generator_parameters"]
    assert sum(p.numel() for p in D.parameters()) == expected["discriminator_parameters"]
    for layer, row in zip(G.synthesis.layers, expected["layers"], strict=True):
        spec = layer.spec
        exact = {key: getattr(spec, key) for key in ("name", "up", "down", "radial", "fp16")}
        close = {key: pytest.approx(getattr(spec.output, key), abs=1e-4) for key in ("cutoff", "half_width")}
        assert row == exact | close | {"padding": list(spec.padding)}


def test_initialization():
    G = Generator(GeneratorConfig(img_size=(32, 32), num_layers=3, c_dim=10))
    assert G.mapping.fc0.weight.std().item() == pytest.approx(100, rel=0.02)
    assert G.mapping.embed.weight.std().item() == pytest.approx(1, rel=0.05)
    assert G.synthesis.layers[0].weight.std().item() == pytest.approx(1, rel=0.02)
    assert G.synthesis.layers[0].affine.bias.eq(1).all()
    fourier = G.synthesis.input
    assert fourier.affine.bias.tolist() == [1, 0, 0, 0] and not fourier.affine.weight.any()
    radii = fourier.freqs.norm(dim=1)
    assert radii.max() <= 2 and radii.square().mean().item() == pytest.approx(2, rel=0.1)
    assert fourier.phases.abs().max() <= 0.5


@pytest.mark.parametrize(
    ("size", "channels", "design"),
    [((384, 640), 3, {}), ((40, 24), 4, CONFIG_R), ((28, 28), 1, {}), ((8, 8), 3, {}), ((16, 64), 1, CONFIG_R)],
)
def test_sizes_and_channels(size, channels, design):
    shared = {"img_size": size, "img_channels": channels, "c_dim": 2}
    G = Generator(GeneratorConfig(**shared, **TINY, **design))
    D = Discriminator(DiscriminatorConfig(**shared, channel_base=256, channel_max=8))
    c = make_one_hot([0, 1], 2)
    images = G(torch.randn(2, 16), c)
    assert images.shape == (2, channels, *size)
    D(images, c).sum().backward()
    assert all(p.grad.isfinite().all() for p in (*G.parameters(), *D.parameters()))


def test_translation_is_in_units_of_image_width():
    G = Generator(GeneratorConfig(img_size=(24, 40), **TINY | {"num_layers": 8, "margin_size": 10}))
    ws = G.mapping(torch.randn(1, 16))
    original, translated = G.synthesis(ws), G.synthesis(ws, transform=build_inverse_transform((4 / 40, 2 / 40)))
    assert compute_error(translated[..., 2:, 4:], original[..., :-2, :-4]) < 0.01


def test_invalid_size_error_names_the_nearest_sizes():
    with pytest.raises(UserError, match=r"cannot make 640x360 images.*640x384"):
        GeneratorConfig.parse({"img_size": (360, 640)}, "test")


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_nearest_sizes_are_valid(height, width):
    nearest = find_nearest_sizes((height, width))
    assert len(nearest) == 3 and all(map(is_valid_size, nearest))
    assert find_nearest_sizes(nearest[0])[0] == nearest[0]


def test_an_image_does_not_depend_on_its_batch():
    G = load_snapshot(DATA / "stylegan3-t-64.pkl").G_ema
    ws = G.mapping(torch.randn(3, G.z_dim))
    ws[1:] *= 1e4
    assert compute_error(G.synthesis(ws)[:1], G.synthesis(ws[:1])) < 1e-5


def test_truncation_cutoff_does_not_affect_later_layers():
    G, z = load_snapshot(DATA / "stylegan3-t-64.pkl").G_ema, torch.randn(2, 1)
    z = z.expand(2, G.z_dim)
    ws = G.mapping(z, None, truncation_psi=0, truncation_cutoff=3)
    assert ws[:, :3].eq(G.mapping.w_avg).all() and ws[:, 3:].equal(G.mapping(z, None)[:, 3:])


def test_fused_gradient_of_a_zero_style_matches_portable(monkeypatch):
    G, z = Generator(GeneratorConfig(img_size=(16, 16), **TINY)), torch.randn(2, 16)
    affine = G.synthesis.layers[2].affine
    with torch.no_grad():
        affine.weight[0], affine.bias[0] = 0, 0
    (fused,) = torch.autograd.grad(G(z).square().sum(), affine.bias)
    monkeypatch.setenv("ALIASFREE_PORTABLE", "1")
    (portable,) = torch.autograd.grad(G(z).square().sum(), affine.bias)
    assert fused[0].item() == pytest.approx(portable[0].item(), rel=1e-3)


@pytest.mark.parametrize("name", ["stylegan3-t-32-gray-cond-freezed", "stylegan3-r-64"])
def test_float16_agrees_with_float32(name, path, monkeypatch):
    snapshot = load_snapshot(DATA / f"{name}.pkl")
    G, D = snapshot.G.requires_grad_(), snapshot.D
    z, c = draw_latents([0, 1], G.z_dim), make_one_hot([0, 1], G.c_dim)
    probe = torch.randn(2, G.img_channels, *G.img_size)

    def compute_outputs():
        images = G(z, c)
        gradients = torch.autograd.grad(images, list(G.parameters()), probe)
        return images, D(images, c), torch.cat([gradient.flatten() for gradient in gradients])

    exact = compute_outputs()
    monkeypatch.setattr(devices, "get_reduced_dtype", lambda device: torch.float16)
    images, logits, gradients = compute_outputs()
    assert images.dtype == logits.dtype == torch.float32
    assert 1e-5 < compute_error(images, exact[0]) < 1e-2
    assert compute_error(logits, exact[1]) < 2e-2 and compute_error(gradients, exact[2]) < 5e-2
    assert G(z, c, force_fp32=True).allclose(exact[0], atol=1e-4)


@given(
    st.sampled_from([{}, CONFIG_R, {"filter_size": 4}, {"lrelu_upsampling": 1}, {"upsampling_filter": "bilinear"}]),
    st.integers(3000, 30000),
)
def test_tiled_generation_matches_untiled(design, max_values):
    G = Generator(GeneratorConfig(img_size=(64, 48), **TINY | design)).requires_grad_(False)
    z = torch.randn(2, G.z_dim)
    expected = G(z)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stylegan3.MAX_TILE_VALUES, "cpu", max_values)
        assert compute_error(G(z), expected) < 1e-5


def test_concatenated_batches_share_no_minibatch_statistics(path):
    D, images = load_snapshot(DATA / "stylegan3-t-64.pkl").D, torch.randn(16, 3, 64, 64) * torch.rand(16, 1, 1, 1)
    assert compute_error(D(images, batch_count=2), torch.cat([D(half) for half in images.chunk(2)])) < 1e-5


@pytest.mark.parametrize("name", ["stylegan3-t-64", "stylegan2-64"])
def test_a_forward_hook_can_edit_a_style(name):
    G = load_snapshot(DATA / f"{name}.pkl").G_ema
    z, affine = draw_latents([0, 1], G.z_dim), [m for n, m in G.named_modules() if n.endswith("affine")][3]
    with affine.register_forward_hook(lambda module, inputs, style: style + 1):
        hooked = G(z, noise_mode="const")
    assert compute_error(hooked, G(z, noise_mode="const")) > 1e-2
    affine.bias.data += 1
    assert compute_error(hooked, G(z, noise_mode="const")) < 1e-5
