import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks import definition
from torch_utils.ops.filters import design_jinc_filter, design_sinc_filter
from torch_utils.ops.upfirdn2d import upfirdn2d

from support import compute_error


@settings(max_examples=150)
@given(
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    taps=st.lists(st.integers(1, 7), min_size=1, max_size=2),
    up=st.integers(1, 4),
    down=st.integers(1, 3),
    padding=st.lists(st.integers(-4, 8), min_size=4, max_size=4),
    flip=st.booleans(),
)
def test_values_and_gradients_match_the_definition(size, taps, up, down, padding, flip):
    assume(size[0] * up + padding[2] + padding[3] >= taps[0] and size[1] * up + padding[0] + padding[1] >= taps[-1])
    x, f = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True), torch.randn(taps, dtype=torch.float64)
    actual, expected = (op(x, f, up, down, padding, flip, 1.7) for op in (upfirdn2d, definition.upfirdn2d))
    dy = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, x, dy), torch.autograd.grad(expected, x, dy))


def test_second_derivative():
    x, f = torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True), torch.randn(4)
    assert torch.autograd.gradgradcheck(lambda x: upfirdn2d(x, f, 2, 3, [3, 1, -1, 4]).square(), x)


@given(st.sampled_from([12, 24]), st.floats(1, 12), st.floats(0.5, 14))
def test_sinc_filter_matches_scipy(taps, cutoff, half_width):
    expected = scipy.signal.firwin(taps, cutoff, width=2 * half_width, fs=32)
    assert compute_error(design_sinc_filter(taps, cutoff, half_width, 32), torch.from_numpy(expected)) < 1e-6


def test_jinc_filter_response_is_isotropic():
    response = np.abs(np.fft.fft2(design_jinc_filter(24, cutoff=5, half_width=4, rate=32), (160, 160)))
    assert response[0, 0] == pytest.approx(1)
    assert response[0, 25] == pytest.approx(response[15, 20], abs=0.01)  # Both on the cutoff.
    assert response[0, 50] < 1e-3 and response[30, 40] < 1e-3
