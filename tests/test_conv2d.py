import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from torch_utils.ops.conv2d import conv2d, upsample_conv2d, winograd
from torch_utils.ops.conv2d.op import Algorithm, choose_algorithm

from support import compute_error

pytestmark = pytest.mark.usefixtures("two_threads")


@given(
    size=st.tuples(st.integers(19, 75), st.integers(19, 50)),
    channels=st.tuples(*[st.integers(16, 41)] * 2) | st.tuples(*[st.sampled_from([16, 48, 64])] * 2),
    form=st.sampled_from([(3, 0), (3, 1), (3, 2), (1, 0)]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_cpu_algorithms_match_float64_up_to_second_derivatives(size, channels, form, layout):
    kernel, padding = form
    x = torch.randn(3, channels[0], *size).contiguous(memory_format=layout)
    inputs, results = [x, torch.randn(channels[1], channels[0], kernel, kernel), torch.randn(channels[1])], []
    assert choose_algorithm(x, inputs[1].requires_grad_(), 1, padding) is not Algorithm.DIRECT
    for op, dtype in ((conv2d, torch.float32), (F.conv2d, torch.float64)):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        y = op(*leaves, padding=padding)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().mean() for gradient in first), leaves)
        results.append([y, *first, *second])
    assert max(compute_error(actual, expected) for actual, expected in zip(*results, strict=True)) < 1e-5


def test_winograd_with_many_chunks_matches_direct_convolution(monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_VALUES", 0)
    x, weight = torch.randn(2, 17, 90, 70), torch.randn(16, 17, 3, 3, requires_grad=True)
    actual, expected = conv2d(x, weight, padding=1), F.conv2d(x, weight, padding=1)
    assert compute_error(actual, expected) < 1e-5
    assert compute_error(*(torch.autograd.grad(y, weight, expected)[0] for y in (actual, expected))) < 1e-5


@given(st.integers(3, 9), st.integers(3, 9), st.sampled_from([1, 3]), st.integers(1, 2), st.integers(0, 2))
def test_direct_derivatives_match_finite_differences(height, width, kernel, stride, padding):
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((2, 3, height, width), (4, 3, kernel, kernel))]
    assert compute_error(conv2d(*inputs, None, stride, padding), F.conv2d(*inputs, None, stride, padding)) < 1e-12
    for function in (lambda x, weight: conv2d(x, weight, None, stride, padding), upsample_conv2d):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


class ConvolutionLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernel_sizes, self.weight_gradient_count = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution.default:
            self.kernel_sizes.append(args[1].shape[2])
        self.weight_gradient_count += op is torch.ops.aten.convolution_backward.default and args[-1][1]
        return op(*args, **kwargs or {})


def test_gradient_penalty_computes_one_weight_gradient_without_large_filters():
    x, weight = torch.randn(2, 3, 9, 9, requires_grad=True), torch.randn(4, 3, 3, 3, requires_grad=True)
    with ConvolutionLog() as log:
        (gradient,) = torch.autograd.grad(conv2d(x, weight * 2, stride=2).sum(), x, create_graph=True)
        assert log.weight_gradient_count == 0
        torch.autograd.grad(gradient.square().sum(), weight)
    assert log.weight_gradient_count == 1 and log.kernel_sizes == [3, 3]
