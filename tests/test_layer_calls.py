"""Layers are called as `layer(x, w)`, and hooks observe and replace their features."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook

from aliasfree import Generator, GeneratorConfig, StyleGAN2Config, load_generator
from aliasfree.generation import draw_latents
from aliasfree.networks import layers, stylegan2, stylegan3
from dnnlib import UserError
from torch_utils import devices

from support import DATA, TINY, compute_error, load_reference

TINY_STYLEGAN2 = {"z_dim": 16, "w_dim": 16, "channel_base": 96, "channel_max": 12}
CONFIGS = {
    "stylegan3": GeneratorConfig(img_size=(16, 16), **TINY),
    "stylegan2": StyleGAN2Config(img_size=(8, 16), **TINY_STYLEGAN2),
    "config-c": StyleGAN2Config(img_size=(16, 16), use_fourier_input=True, use_noise_inputs=False, **TINY_STYLEGAN2),
}
HOOKED_MODULES = [
    *(("stylegan3", name) for name in ("input", "L1", "L4")),
    *(("stylegan2", name) for name in ("b8", "b8.conv0", "b4.conv1", "b16.torgb")),
    ("config-c", "input"),
]


def build_synthesis(family):
    """A network with nonzero biases and noise strengths, and ws that differ between layers."""
    synthesis = Generator(CONFIGS[family]).synthesis
    for parameter in synthesis.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return synthesis, torch.randn(2, synthesis.num_ws, synthesis.w_dim, requires_grad=True)


def get_module(synthesis, name):
    """StyleGAN3's layer names are matched by their index."""
    names = {layer.split("_")[0]: layer for layer in getattr(synthesis, "layer_names", ())}
    return synthesis.get_submodule(names.get(name, name))


def compute_gradients(images, synthesis, ws):
    gradients = torch.autograd.grad(images.square().sum(), [ws, *synthesis.parameters()])
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("name", ["stylegan3-t-64", "stylegan3-r-64"])
def test_hooks_receive_the_reference_features(name):
    G, expected, outputs = load_generator(DATA / f"{name}.pkl"), load_reference(name), []
    for layer in G.synthesis.layers[:-1]:
        layer.register_forward_hook(lambda layer, _, x: outputs.append((layer, x)))
    assert compute_error(G(draw_latents([0], G.z_dim)), expected["images"][:1]) < 1e-4
    assert len(outputs) == G.num_ws - 2
    for layer, x in outputs:
        top, crop = x.shape[2] // 2 - 4, expected[f"layer/{layer.spec.name}"]
        assert x.shape == (1, layer.out_channels, *layer.spec.output.size)
        assert compute_error(x[:, :2, top : top + 8, top : top + 8].reshape(crop.shape), crop) < 1e-4


def test_stylegan2_layers_match_the_definition():
    """Karras et al. 2020, Equations 1 and 3."""
    block, x, w = build_synthesis("stylegan2")[0].b8, torch.randn(1, 12, 4, 8), torch.randn(1, 16)
    layer, torgb = block.conv1, block.torgb
    weight = layer.weight * layer.affine(w)[..., None, None]
    y = F.conv2d(x, weight / weight.square().sum((1, 2, 3), keepdim=True).sqrt(), layer.bias, padding=1)
    expected = F.leaky_relu(y + layer.noise_strength * layer.noise_const, 0.2) * math.sqrt(2)
    assert compute_error(layer(x, w, noise_mode="const"), expected) < 1e-5
    expected = F.conv2d(x, torgb.weight * torgb.affine(w)[..., None, None] / math.sqrt(12), torgb.bias)
    assert compute_error(torgb(x, w), expected) < 1e-5


def test_layer_calls_reproduce_stylegan3(path):
    synthesis, ws = build_synthesis("stylegan3")
    fused, x = copy.deepcopy(synthesis), synthesis.input(ws[:, 0])
    for name, w in zip(synthesis.layer_names, ws[:, 1:].unbind(1), strict=True):
        x = getattr(synthesis, name)(x, w, update_emas=True)
    expected = fused(ws, update_emas=True)
    assert compute_error(x * synthesis.output_scale, expected) < 1e-5
    assert compute_error(compute_gradients(x / 4, synthesis, ws), compute_gradients(expected, fused, ws)) < 1e-3
    torch.testing.assert_close(synthesis.state_dict(), fused.state_dict(), rtol=1e-6, atol=1e-7)


def test_block_calls_reproduce_stylegan2(path):
    (synthesis, ws), x, img, start = build_synthesis("stylegan2"), None, None, 0
    for block in synthesis.children():
        x, img = block(x, img, ws[:, start : start + block.num_conv + block.num_torgb], noise_mode="const")
        start += block.num_conv
    expected = synthesis(ws, "const")
    assert compute_error(img, expected) < 1e-5
    assert compute_error(compute_gradients(img, synthesis, ws), compute_gradients(expected, synthesis, ws)) < 1e-3


@pytest.mark.parametrize(("family", "name"), HOOKED_MODULES)
def test_a_hook_replaces_the_output_and_receives_gradients(family, name):
    (synthesis, ws), gain = build_synthesis(family), torch.ones([], requires_grad=True)
    noise = torch.randn(2, synthesis.noise_count)
    expected = synthesis(ws, noise)

    def scale_output(module, inputs, output):
        return (output[0] * gain, output[1]) if isinstance(output, tuple) else output.mul_(gain)

    get_module(synthesis, name).register_forward_hook(scale_output)
    images = synthesis(ws, noise)
    assert compute_error(images, expected) < 1e-5
    (gradient,) = torch.autograd.grad(images.square().sum(), gain)
    with torch.no_grad():
        gain += 0.01
        upper = synthesis(ws, noise).square().sum()
        gain -= 0.02
        lower = synthesis(ws, noise).square().sum()
    assert gradient != 0 and gradient.item() == pytest.approx((upper - lower).item() / 0.02, rel=0.05)


@pytest.mark.parametrize(("family", "name", "index"), [("stylegan3", "L1", 2), ("stylegan2", "b8.conv1", 2)])
def test_a_pre_hook_replaces_w(family, name, index):
    (synthesis, ws), w = build_synthesis(family), torch.randn(2, 16)
    expected = synthesis(ws.select_scatter(w, 1, index), "const")
    get_module(synthesis, name).register_forward_pre_hook(lambda _, inputs: (inputs[0], w))
    assert compute_error(synthesis(ws, "const"), expected) < 1e-5


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_global_hook_observes_each_module_once(family, dtype, monkeypatch):
    monkeypatch.setattr(devices, "get_reduced_dtype", lambda device: dtype)
    (synthesis, ws), calls = build_synthesis(family), []
    expected = synthesis(ws, "const")
    with register_module_forward_hook(lambda module, *_: calls.append(module)):
        images = synthesis(ws, "const")
    assert images.dtype == torch.float32 and compute_error(images, expected) < 50 * torch.finfo(dtype).eps
    assert sorted(map(id, calls)) == sorted(map(id, synthesis.modules()))


@pytest.mark.parametrize(("family", "name"), [("stylegan3", "L1"), ("stylegan2", "b8.conv0")])
def test_a_backward_hook_is_called(family, name):
    (synthesis, ws), calls = build_synthesis(family), []
    get_module(synthesis, name).register_full_backward_hook(lambda *_: calls.append(1))
    synthesis(ws).sum().backward()
    assert calls == [1]


@torch.no_grad()
def test_a_hook_receives_full_features_and_later_layers_run_in_tiles(monkeypatch):
    (synthesis, ws), shapes, tile_calls = build_synthesis("stylegan3"), [], []
    layer, run_in_tiles = synthesis.layers[1], stylegan3._run_in_tiles
    layer.register_forward_hook(lambda _, inputs, x: shapes.append(x.shape) or x.flip(2))
    expected = synthesis(ws)
    monkeypatch.setitem(stylegan3.MAX_TILE_VALUES, "cpu", 2000)
    monkeypatch.setattr(stylegan3, "_run_in_tiles", lambda *args: tile_calls.append(1) or run_in_tiles(*args))
    assert compute_error(synthesis(ws), expected) < 1e-5
    assert shapes == [(2, layer.out_channels, *layer.spec.output.size)] * 2 and tile_calls == [1]


@pytest.mark.parametrize("family", CONFIGS)
def test_a_hook_on_the_network_keeps_the_fused_path(family, monkeypatch):
    synthesis, ws = build_synthesis(family)
    for module_class in (layers.ModulatedLayer, stylegan2.Block):
        monkeypatch.setattr(module_class, "forward", lambda *_, **__: pytest.fail("unfused call"))
    expected = synthesis(ws, "const")
    synthesis.register_forward_hook(lambda _, inputs, images: -images)
    assert synthesis(ws, "const").equal(-expected)


@pytest.mark.parametrize(
    ("family", "parameter", "call"),
    [
        ("stylegan3", "x", lambda network, ws: network.layers[1](torch.zeros(2, 5, 3, 3), ws[:, 0])),
        ("stylegan3", "w", lambda network, ws: network.layers[0](network.input(ws[:, 0]), ws[:1, 0])),
        ("stylegan3", "w", lambda network, ws: network.input(ws)),
        ("stylegan3", "transform", lambda network, ws: network(ws, transform=torch.eye(2))),
        ("stylegan2", "transform", lambda network, ws: network(ws, transform=torch.eye(3))),
        ("stylegan2", "noise_mode", lambda network, ws: network(ws, torch.zeros(2, 5))),
        ("stylegan2", "noise_mode", lambda network, ws: network.b4(None, None, ws[:, :2], noise_mode="fixed")),
        ("stylegan2", "ws", lambda network, ws: network.b4(None, None, ws)),
        ("stylegan2", "x", lambda network, ws: network.b8(None, None, ws[:, :3])),
        ("stylegan2", "img", lambda network, ws: network.b8(None, torch.zeros(2, 3, 8, 8), ws[:, :3])),
    ],
)
def test_invalid_argument_error_names_the_parameter(family, parameter, call):
    with pytest.raises(UserError, match=f"`{parameter}`"):
        call(*build_synthesis(family))
