"""The tensor-core kernel under the warp emulator, against the definition in float64."""

import statistics
import sys
from types import SimpleNamespace

import pytest
import torch
from emulation import use_emulated_tensor_cores
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sanitizer import run_with_sanitizer

from aliasfree import Generator, GeneratorConfig
from aliasfree.networks.schedule import build_layer_table
from benchmarks import definition
from benchmarks.kernel_variants import TENSOR_CORE_VARIANTS
from torch_utils import devices
from torch_utils.ops.filtered_lrelu import filtered_lrelu, lane_cuda, reference, selection, tensor_core
from torch_utils.ops.filtered_lrelu.kernel import Operands
from torch_utils.ops.filtered_lrelu.tap_tables import factorize_filter
from torch_utils.ops.filtered_lrelu.variant import Spec, get_host_taps
from torch_utils.ops.filters import design_jinc_filter, design_sinc_filter
from torch_utils.ops.runtime import loading

from support import TINY, compute_error

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs ucontext.h")
CPU = torch.device("cpu")

SANITIZER_SCRIPT = """
import pytest, torch, emulation
from sanitizer import COMPILER_FLAGS
from benchmarks.kernel_variants import TENSOR_CORE_VARIANTS
from torch_utils.ops.filtered_lrelu import self_check, tensor_core

emulation.FLAGS += [*COMPILER_FLAGS, "--param=asan-stack=0"]
emulation.use_emulated_tensor_cores(pytest.MonkeyPatch())
variant, rank = TENSOR_CORE_VARIANTS["R up 4"]
kernel = tensor_core.TensorCoreKernel(variant, rank, torch.device("cpu"))
for shape in (2, 24, 9, 15), (1, 8, 3, 3):
    print(self_check.compute_errors(kernel, torch.device("cpu"), shape, rank)[0])
"""


@pytest.fixture(autouse=True)
def emulate_tensor_cores(monkeypatch):
    use_emulated_tensor_cores(monkeypatch)


def draw_filter(taps, rank=None):
    f = torch.randn(taps) if rank is None else torch.randn(taps, rank) @ torch.randn(rank, taps)
    return f / f.norm()


def draw_operands(shape, fu, fd):
    """The scales are column slices, as in a network."""
    scale, post = ((torch.rand(shape[0], 99) + 0.5) * torch.randn(shape[0], 99).sign() for _ in range(2))
    return torch.randn(shape).half(), Operands(
        fu, fd, scale[:, : shape[1]], torch.randn(shape[1]), post[:, -shape[1] :]
    )


def compute_definition(x, operands, spec):
    (fu, fd, scale, bias, post), options = operands, spec._asdict()
    del options["gain"]
    return definition.filtered_lrelu(
        x.double(), fu, fd, bias.double(), **options, scale=scale.double(), post=post.double()
    )


# Each phase of the top padding is a build of its own, so it is chosen and the rest is random.
@pytest.mark.parametrize(("up", "rank", "top"), [(2, None, 9), (4, None, -6), (2, 3, 10), (4, 2, -3)])
def test_random_shapes_and_paddings(up, rank, top):
    @settings(max_examples=12)
    @given(
        shape=st.tuples(st.integers(1, 2), st.sampled_from([8, 16, 24]), st.integers(1, 22), st.integers(1, 120 // up)),
        padding=st.tuples(st.integers(-21, 25), st.integers(-9, 25), st.integers(-2, 4), st.integers(-9, 25)),
        clamp=st.sampled_from([None, 1.5, 256]),
        slope=st.sampled_from([0, 0.2, 1]),
        flip=st.booleans(),
    )
    def check_call(shape, padding, clamp, slope, flip):
        torch.manual_seed(0)
        padding = (*padding[:2], top + up * padding[2], padding[3])
        assume(min(shape[2] * up + sum(padding[2:]), shape[3] * up + sum(padding[:2])) >= 6 * up + 11)
        spec = Spec(up, 2, padding, 2**0.5, slope, clamp, flip)
        x, operands = draw_operands(shape, draw_filter(6 * up), draw_filter(12, rank))
        kernel = selection.select_kernel(x, *operands[:2], spec)
        assert isinstance(kernel, tensor_core.TensorCoreKernel)
        y, signs = kernel.forward(x, operands, spec, record=True)
        inferred, expected = kernel.forward(x, operands, spec, record=False)[0], compute_definition(x, operands, spec)
        assert compute_error(y, expected) < 2e-3 and compute_error(inferred, expected) < 2e-3

        # With the same signs, no value rounds across zero, so the comparison can be tight.
        dy = torch.randn_like(y)
        dx, sums = kernel.backward(dy, y, signs, operands, shape[2:], spec)
        expected_dx, expected_sums = reference.compute_backward(dy.float(), y, signs, operands, shape[2:], spec)
        assert compute_error(dx, expected_dx) < 2e-3 and compute_error(sums, expected_sums) < 5e-3

    check_call()


@pytest.mark.parametrize(
    ("up", "radial", "padding", "order"),
    [
        (2, False, (9, 8, 9, 8), 1),
        (4, True, (-2, -5, -2, -5), 1),
        (2, False, (-611, 8, 9, 8), 1),
        (2, False, (9, 8, 9, 8), 2),
    ],
)
def test_gradients_match_the_definition(up, radial, padding, order):
    """The third case crops 300 columns, whose gradients lie far outside the recorded signs."""
    fu, fd = (
        design_sinc_filter(6 * up, 10, 8, 32 * up),
        (design_jinc_filter if radial else design_sinc_filter)(12, 12, 6, 64),
    )
    x, operands = draw_operands((1, 16, 64 // up, 80 // up + max(-padding[0], 0) // up), fu, fd)
    spec, results = Spec(up, 2, padding, 2**0.5, 0.2, 3, False), []
    leaves = [tensor.requires_grad_() for tensor in (x, *operands[2:])]
    actual = filtered_lrelu(x, fu, fd, operands.bias, *spec, scale=operands.scale, post=operands.post)
    dy = torch.randn(actual.shape) / 8
    for y in (actual, compute_definition(x, operands, spec)):
        gradients = torch.autograd.grad((y * dy).sum(), leaves, create_graph=order == 2)
        if order == 2:
            gradients = torch.autograd.grad(gradients[0].float().square().sum(), [operands.scale, operands.post])
        results.append(gradients)
    assert max(map(compute_error, *results)) < 5e-2


@pytest.mark.parametrize("name", TENSOR_CORE_VARIANTS)
def test_network_variants_pass_their_self_check(name, monkeypatch):
    monkeypatch.setattr(selection, "are_tensor_cores_faster", lambda device: True)
    assert isinstance(
        loading.load_kernel(selection.TENSOR_CORE_KERNELS, TENSOR_CORE_VARIANTS[name], CPU),
        tensor_core.TensorCoreKernel,
    )


@pytest.mark.parametrize(("speedup", "selected"), [(0.9, False), (3, True)])
def test_the_faster_kernel_is_selected(speedup, selected, monkeypatch):
    monkeypatch.setattr(selection, "are_tensor_cores_faster", selection.are_tensor_cores_faster.__wrapped__)
    monkeypatch.setattr(selection, "measure_speedup", lambda *_: speedup)
    assert (
        loading.load_kernel(selection.TENSOR_CORE_KERNELS, TENSOR_CORE_VARIANTS["T up 2"], CPU) is not None
    ) == selected


def test_the_speedup_is_the_ratio_of_the_best_times(monkeypatch):
    clock = []

    def load_functions(duration):
        return lambda *_: [SimpleNamespace(launch=lambda *_: clock.append(duration), resident_blocks=500)] * 3

    def create_event(enable_timing):
        now = sum(clock)
        return SimpleNamespace(time=now, synchronize=lambda: None, elapsed_time=lambda end: end.time - now)

    monkeypatch.setattr(lane_cuda, "load_functions", load_functions(6))
    monkeypatch.setattr(tensor_core, "load_functions", load_functions(2))
    monkeypatch.setattr(torch.cuda, "Event", create_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=lambda event: event))
    assert selection.measure_speedup(selection.SEPARABLE_2X, 1, CPU) == 3


def test_a_failed_self_check_selects_the_lane_kernel_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(selection, "get_kernel", loading.load_kernel)
    monkeypatch.setattr(loading, "_reported_fallbacks", set())
    monkeypatch.setattr(tensor_core, "FLOAT16_MAX", 1)  # Clamps too early.
    f, spec = design_sinc_filter(12, 3, 2, 16), Spec(2, 2, (9, 8, 9, 8), 1.4, 0.2, 256, False)
    kernel = selection.select_kernel(torch.ones(1, 16, 8, 8).half(), f, f, spec)
    assert isinstance(kernel, selection.CpuKernel) and "kernel without tensor cores" in caplog.text


@pytest.mark.parametrize(
    ("channels", "dtype", "taps", "rank", "slope"),
    [
        (12, "half", 12, None, 0.2),
        (16, "bfloat16", 12, None, 0.2),
        (16, "half", 8, None, 0.2),
        (16, "half", 12, 5, 0.2),
        (16, "half", 12, None, 2),
    ],
)
def test_unsupported_calls_have_no_rank(channels, dtype, taps, rank, slope):
    x, spec = torch.ones(1, channels, 8, 8, dtype=getattr(torch, dtype)), Spec(2, 2, (9,) * 4, 1, slope, None, False)
    assert tensor_core.get_rank(x, draw_filter(taps), draw_filter(taps, rank), spec) is None


@pytest.mark.parametrize("side", [32, 64, 128, 256, 512, 1024])
def test_config_r_factorizes_into_a_supported_rank(side):
    for layer in build_layer_table(GeneratorConfig(img_size=(side, side), use_radial_filters=True))[:-3]:
        vertical, horizontal = factorize_filter(get_host_taps(f := layer.design_down_filter()))
        assert (
            len(vertical) <= tensor_core.MAX_RANK and compute_error(torch.from_numpy(vertical.T @ horizontal), f) < 4e-4
        )


def test_opcheck():
    x, operands = draw_operands((1, 16, 8, 9), draw_filter(12), draw_filter(12))
    arguments = (x.requires_grad_(), True, True, *operands, 2, 2, [9, 8, 9, 8], 1.4, 0.2, 256.0, False)
    assert set(torch.library.opcheck(torch.ops.aliasfree.filtered_lrelu.default, arguments).values()) == {"SUCCESS"}


def test_address_sanitizer_reports_no_errors():
    errors = run_with_sanitizer(SANITIZER_SCRIPT)
    assert len(errors) == 2 and max(errors) < 2e-3


@pytest.mark.parametrize("design", [{}, {"conv_kernel": 1, "use_radial_filters": True}])
def test_float16_generator_matches_float32(design, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    G = Generator(GeneratorConfig(img_size=(32, 32), **TINY | design | {"channel_max": 20}))
    z, probe, results = torch.randn(2, G.z_dim), torch.randn(2, 3, 32, 32), []
    for precision in ("fp16", "fp32"):
        with devices.precision(precision):
            images = G(z)
        results.append((images, *torch.autograd.grad(images, list(G.parameters()), probe)))
    image_error, *gradient_errors = map(compute_error, *results)
    assert image_error < 3e-3 and max(gradient_errors) < 0.1 and statistics.median(gradient_errors) < 0.03
