import json

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks import definition
from torch_utils.ops.filtered_lrelu import filtered_lrelu
from torch_utils.ops.filters import design_jinc_filter, design_sinc_filter

from support import compute_error, load_reference

pytestmark = pytest.mark.usefixtures("two_threads")

CASES = load_reference("filtered-lrelu")
LAYOUTS = {
    "planar": torch.Tensor.contiguous,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.repeat_interleave(2, 3)[..., ::2],
}


def draw_filter(*shape):
    f = torch.randn(shape)
    return f / f.norm()


def build_down_filter(form):
    return {"separable": draw_filter(12), "radial": design_jinc_filter(12, 3, 2, 16), "full": draw_filter(12, 12)}[form]


def compute_errors(x, fu, fd, arguments, impl="cuda", order=1):
    """Errors of the output, and of the gradients by x, b, scale and post, against the definition in float64."""
    batch, channels = x.shape[:2]
    factors = [(torch.rand(batch, channels) + 0.5) * torch.randn(batch, channels).sign() for _ in range(2)]
    inputs = [x, torch.randn(channels), *factors]
    results, dy = [], None
    for op, convert, extra in (
        (filtered_lrelu, torch.detach, {"impl": impl}),
        (definition.filtered_lrelu, torch.Tensor.double, {}),
    ):
        leaves = [convert(tensor).requires_grad_() for tensor in inputs]
        y = op(leaves[0], fu, fd, leaves[1], **arguments, **extra, scale=leaves[2], post=leaves[3])
        dy = torch.randn_like(y) if dy is None else dy.double()
        gradients = torch.autograd.grad(y if order == 1 else y.square(), leaves, dy, create_graph=order == 2)
        if order == 2:
            gradients = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)
        results.append([y, *gradients])
    assert results[0][0].dtype == x.dtype
    errors = [compute_error(actual, expected) for actual, expected in zip(*results, strict=True)]
    return errors[0], max(errors[1:])


@pytest.mark.parametrize(("index", "arguments"), list(enumerate(json.loads(CASES["cases"]))))
def test_reference_cases(index, arguments, path):
    x, b = (CASES[f"{index}/{name}"].clone().requires_grad_() for name in "xb")
    y = filtered_lrelu(x, CASES.get(f"{index}/fu"), CASES.get(f"{index}/fd"), b, **arguments)
    dx, db = torch.autograd.grad(y, [x, b], CASES[f"{index}/dy"])
    for name, actual in (("y", y), ("dx", dx), ("db", db)):
        assert compute_error(actual, CASES[f"{index}/{name}"]) < 1e-5


# Each phase of the padding is a build of its own, so the phases are chosen and the rest is random.
@pytest.mark.parametrize(
    ("up", "down", "form", "left", "top"),
    [
        (2, 2, "separable", 9, 9),
        (2, 2, "radial", 9, 9),
        (4, 2, "separable", -6, -6),
        (4, 2, "radial", -6, -6),
        (2, 2, "full", 8, 9),
        (4, 2, "separable", -5, -7),
        (2, 4, "separable", 9, 10),
    ],
)
@pytest.mark.parametrize("impl", ["cuda", "ref"])
def test_random_shapes_paddings_and_layouts(up, down, form, left, top, impl):
    @given(
        shape=st.tuples(st.integers(1, 2), st.integers(1, 20), st.integers(1, 14), st.integers(1, 70)),
        steps=st.lists(st.integers(-2, 5), min_size=2, max_size=2),
        ends=st.lists(st.integers(-9, 25), min_size=2, max_size=2),
        layout=st.sampled_from(list(LAYOUTS)),
        clamp=st.sampled_from([None, 1.5, 256]),
        slope=st.sampled_from([0, 0.2, 1.5]),
        flip=st.booleans(),
    )
    def check_call(shape, steps, ends, layout, clamp, slope, flip):
        torch.manual_seed(0)
        fu, fd = draw_filter(6 * up), build_down_filter(form) if down == 2 else draw_filter(24)
        padding = [left + 4 * steps[0], ends[0], top + 4 * steps[1], ends[1]]
        fine = shape[2] * up + sum(padding[2:]), shape[3] * up + sum(padding[:2])
        assume(min(fine) >= len(fu) + len(fd) - 1)
        arguments = {"up": up, "down": down, "padding": padding, "clamp": clamp, "slope": slope, "flip_filter": flip}
        output_error, gradient_error = compute_errors(LAYOUTS[layout](torch.randn(shape)), fu, fd, arguments, impl)
        assert output_error < 1e-5 and gradient_error < 1e-3

    check_call()


@pytest.mark.parametrize(("up", "padding"), [(2, [9, 8, 9, 8]), (4, [-6, -9, -6, -9])])
def test_images_of_several_tiles_and_strips(up, padding):
    arguments = {"up": up, "down": 2, "padding": padding, "clamp": 2}
    output_error, gradient_error = compute_errors(
        torch.randn(1, 2, 125, 61), draw_filter(6 * up), draw_filter(12), arguments
    )
    assert output_error < 1e-5 and gradient_error < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 1e-2)])
def test_reduced_precision_matches_the_definition(dtype, tolerance):
    f, arguments = design_sinc_filter(12, 3, 2, 16), {"up": 2, "down": 2, "padding": [9, 8, 9, 8], "clamp": 256}
    assert max(compute_errors(torch.randn(2, 17, 20, 20).to(dtype), f, f, arguments)) < tolerance


def test_second_derivatives(path):
    arguments = {"up": 2, "down": 2, "padding": [9, 8, 9, 8], "clamp": 2}
    assert max(compute_errors(torch.randn(2, 3, 9, 11), draw_filter(12), draw_filter(12), arguments, order=2)) < 1e-4


def test_unsupported_factors_use_the_portable_path():
    arguments = {"up": 3, "down": 1, "padding": [2, 3, 4, 1]}
    assert max(compute_errors(torch.randn(2, 3, 7, 6), draw_filter(5, 3), None, arguments)) < 1e-5


def test_supported_call_uses_the_kernel():
    f = draw_filter(12)
    y = filtered_lrelu(torch.randn(1, 16, 8, 8, requires_grad=True), f, f, None, 2, 2, [9, 8, 9, 8])
    assert "FilteredLrelu" in y.grad_fn.name()


def test_results_do_not_depend_on_thread_count():
    f, x, b = draw_filter(12), torch.randn(2, 32, 120, 70), torch.randn(32, requires_grad=True)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        y = filtered_lrelu(x, f, f, b, 2, 2, [9, 8, 9, 8])
        results.append((y, *torch.autograd.grad(y, b, y)))
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_nan_propagates_to_the_output(path):
    f, x = design_sinc_filter(12, 3, 2, 16), torch.zeros(1, 16, 20, 20)
    x[0, 3, 10, 10] = torch.nan
    actual = filtered_lrelu(x, f, f, None, 2, 2, [9, 8, 9, 8], clamp=256).isnan()
    assert actual[0, 3, 9, 9] and actual.any(2).any(2).sum() == 1


def test_opcheck():
    f = draw_filter(12)
    x, scale, b, post = (torch.rand(shape).add(0.5).requires_grad_() for shape in [(2, 16, 8, 9), (2, 16), 16, (2, 16)])
    arguments = (x, True, False, f, f, scale, b, post, 2, 2, [9, 8, 9, 8], 1.4, 0.2, 256.0, False)
    report = torch.library.opcheck(torch.ops.aliasfree.filtered_lrelu.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:Dynamo detected")
def test_torch_compile_matches_eager():
    f, x = draw_filter(12), torch.randn(1, 16, 8, 8)

    def run_layer(x):
        return filtered_lrelu(x * 2, f, f, None, 2, 2, [9, 8, 9, 8]) + 1

    assert compute_error(torch.compile(run_layer, backend="aot_eager")(x), run_layer(x)) < 1e-6
