"""The streaming kernels. Those that only a GPU uses are built for the CPU here."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from aliasfree import Generator, StyleGAN2Config, generate_images
from benchmarks import definition
from torch_utils.frozen import FrozenWeights, get_cached_transform
from torch_utils.ops.activation import activate
from torch_utils.ops.activation.jobs import MeanSquare
from torch_utils.ops.affine_warp.job import Warp
from torch_utils.ops.affine_warp.op import _Warp
from torch_utils.ops.runtime import streaming
from torch_utils.ops.upfirdn2d import upfirdn2d
from torch_utils.ops.weights import WeightFormat, pack_weights
from torch_utils.ops.weights.op import _Pack

from support import compute_error

pytestmark = pytest.mark.usefixtures("two_threads")
shapes = st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 7, 16, 21, 64]), st.integers(4, 21), st.integers(4, 21))


@pytest.fixture(autouse=True)
def forbid_fallback(monkeypatch):
    def require_kernel(*key, get_kernel=streaming.get_kernel):
        kernel = get_kernel(*key)
        assert kernel is not None
        return kernel

    monkeypatch.setattr(streaming, "get_kernel", require_kernel)


def compute_derivatives(y, inputs):
    """The value, the gradients, and the gradients of a penalty on those, as R1 takes them."""
    dy = torch.cos(torch.arange(y.numel())).view(y.shape).to(y.dtype).requires_grad_()
    first = torch.autograd.grad(y, inputs, dy, create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in first)
    return y, *first, *torch.autograd.grad(penalty, [dy, *inputs], materialize_grads=True)


@settings(max_examples=40)
@given(shapes, st.sampled_from([((4, 4), 1, 1), ((4, 4), 1, 2), ((4, 4), 2, 1), ((12,), 2, 1)]), st.data())
def test_resampling_matches_the_definition(shape, form, data):
    (taps, up, down), flip = form, data.draw(st.booleans())
    low = data.draw(st.sampled_from([0, 2, 6])) + 6 * (len(taps) == 1)
    padding = [low, data.draw(st.integers(0, 5)), low, data.draw(st.integers(0, 5))]
    x, f = torch.randn(shape).requires_grad_(), torch.randn(taps)
    actual, expected = (
        compute_derivatives(op(x, f, up, down, padding, flip, 3), [x]) for op in (upfirdn2d, definition.upfirdn2d)
    )
    assert max(map(compute_error, actual, expected)) < 1e-5


@settings(max_examples=60)
@given(
    shapes, st.sets(st.sampled_from(["scale", "bias", "noise", "post"])), st.booleans(), st.sampled_from([None, 0.7])
)
def test_activation_matches_the_definition(shape, present, shared_noise, clamp):
    torch.manual_seed(0)
    x, noise = torch.randn(shape).requires_grad_(), torch.randn(1 if shared_noise else shape[0], 1, *shape[2:])
    sizes = {"scale": shape[:2], "bias": shape[1:2], "noise": (), "post": shape[:2]}
    leaves = {
        name: ((torch.rand(sizes[name]) + 0.5) * torch.randn(sizes[name]).sign()).requires_grad_()
        for name in sorted(present)
    }
    scale, post = (leaves.get(name, torch.ones(1, 1))[..., None, None] for name in ("scale", "post"))
    activated = x * scale + leaves.get("bias", torch.zeros(1))[:, None, None] + leaves.get("noise", 0) * noise
    activated = F.leaky_relu(1.3 * activated, 0.2)
    expected = compute_derivatives(
        post * (activated if clamp is None else activated.clamp(-clamp, clamp)), [x, *leaves.values()]
    )
    operands = leaves | ({"noise": noise, "strength": leaves["noise"]} if "noise" in leaves else {})
    actual = compute_derivatives(activate(x, **operands, gain=1.3, slope=0.2, clamp=clamp), [x, *leaves.values()])
    for result, reference in zip(actual, expected, strict=True):
        assert (result - reference).norm() < 1e-3 * reference.norm() + 1e-2


def test_noise_receives_a_gradient():
    noise = torch.zeros(1, 1, 2, 2, requires_grad=True)
    y = activate(torch.ones(3, 16, 2, 2), noise=noise, strength=torch.tensor(0.5))
    assert torch.autograd.grad(y.sum(), noise)[0].eq(3 * 16 * 0.5).all()


@given(shapes)
def test_mean_square_matches_the_definition(shape):
    features, post = torch.randn(shape), torch.rand(shape[0], shape[1] + 3) + 0.5
    job = MeanSquare(F.pad(features, (0, 0, 0, 0, 0, 3)) * post[..., None, None], post, shape[1])
    assert streaming.run_job(job, features.device)[0].item() == pytest.approx(features.square().mean().item(), rel=1e-5)


@given(st.integers(0, 1000), st.sampled_from([1, 3]), st.sampled_from([(8, 8), (12, 20), (28, 8)]), st.floats(0.2, 3))
def test_the_warp_kernel_matches_the_portable_path(seed, planes, size, zoom):
    torch.manual_seed(seed)
    x = torch.randn(3, planes, *size).requires_grad_()
    matrices = torch.randn(3, 2, 3) * torch.tensor([zoom, zoom, 5])
    job = Warp(x, matrices, size, transposed=False)
    actual, expected = compute_derivatives(_Warp.apply(*job), [x]), compute_derivatives(job.compute_portable()[0], [x])
    assert max(map(compute_error, actual, expected)) < 1e-4


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]), st.booleans()), min_size=1))
def test_the_weights_kernel_matches_the_portable_path(layers):
    torch.manual_seed(0)
    tensors = [torch.randn(outputs, inputs, k, k).requires_grad_() for outputs, inputs, k, _ in layers]
    formats = [WeightFormat(torch.float32, o + k - 1, i + 2, None if unit else 0.3) for o, i, k, unit in layers]
    actual, expected = _Pack.apply(formats, *tensors), pack_weights(tensors, formats)
    torch.testing.assert_close(actual, expected)
    probes = [torch.randn_like(tensor) for tensor in expected]
    for create_graph in (False, True):
        options = {"retain_graph": True, "create_graph": create_graph}
        gradients = (torch.autograd.grad(results, tensors, probes, **options) for results in (actual, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_unrepresentable_clamp_zeroes_the_gradient(dtype):
    x = torch.tensor([-2000, -1, 1, 200, torch.nan], dtype=dtype).expand(1, 16, 1, 5).clone().requires_grad_()
    y = activate(x, slope=0.25, clamp=256 * 0.5**0.5)
    assert torch.autograd.grad(y.sum(), x)[0][0, 9, 0, :4].tolist() == [0, 0.25, 1, 0] and y[..., 4].isnan().all()


def test_weight_transforms_are_cached_only_while_enabled():
    weight, calls = torch.nn.Parameter(torch.ones(2)), []

    def double_tensor(tensor):
        calls.append(tensor)
        return 2 * tensor

    with torch.no_grad(), FrozenWeights().enable_cache():
        assert (
            get_cached_transform(double_tensor, get_cached_transform(double_tensor, weight))
            is get_cached_transform(double_tensor, get_cached_transform(double_tensor, weight))
            and len(calls) == 2
        )
        assert get_cached_transform(double_tensor, fresh := weight + 1) is not get_cached_transform(
            double_tensor, fresh
        )
    G = Generator(StyleGAN2Config(img_size=(32, 32), channel_max=16))
    (before,) = generate_images(G, [0])
    G.synthesis.b32.conv1.weight.data.neg_()
    assert (before != next(generate_images(G, [0]))).any()
