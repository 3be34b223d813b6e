"""Kernel lookup, self-checks and fallback."""

import logging
from collections import Counter
from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from torch_utils.ops.activation import activate
from torch_utils.ops.conv2d import conv2d
from torch_utils.ops.conv2d import op as conv2d_op
from torch_utils.ops.runtime import cxx, loading, streaming
from torch_utils.ops.runtime.loading import KernelFactory
from torch_utils.ops.runtime.self_check import CheckResult

from support import ROOT, compute_error

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def reset_reported_fallbacks(monkeypatch):
    monkeypatch.setattr(loading, "_reported_fallbacks", set())


def build_factory(error, **options):
    return KernelFactory("test", lambda *_: object(), lambda *_: [CheckResult("y", error, 1e-3)], **options)


def test_kernel_is_built_once_for_each_factory_and_variant():
    first, second = build_factory(0), build_factory(0)
    kernels = [loading.get_kernel(*key, CPU) for key in ((first, 1), (first, 1), (first, 2), (second, 1))]
    assert kernels[0] is kernels[1] and len(set(kernels) - {None}) == 3


@pytest.mark.parametrize("error", [1e-3, float("nan")])
def test_failed_self_check_warns_once(error, caplog):
    assert [loading.get_kernel(build_factory(error), variant, CPU) for variant in (1, 2)] == [None, None]
    (message,) = caplog.messages
    assert "portable path on cpu: the test kernel failed its self-check" in message


def test_kernel_that_is_not_preferred_falls_back_without_warning(caplog):
    assert loading.get_kernel(build_factory(0, is_preferred=lambda _: False), 1, CPU) is None and not caplog.text


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (b"{0, 1, 1, 4, 4, 0}", b"{0, 1, 1, 4, 3, 0}"),
        (b"multiply_matrices<true>", b"multiply_matrices<false>"),
        (b"(transform_gradient, FROM_OUTPUT)", b"(transform_gradient, FROM_INPUT)"),
    ],
    ids=["output transform", "narrow weight gradient", "chunked weight gradient"],
)
def test_incorrect_winograd_library_falls_back_with_a_warning(original, replacement, monkeypatch, caplog):
    monkeypatch.setattr(
        cxx, "read_source", lambda name, read=cxx.read_source: read(name).replace(original, replacement)
    )
    monkeypatch.setattr(conv2d_op, "get_kernel", cache(loading.load_kernel))
    x, weight = torch.randn(2, 16, 32, 32), torch.randn(16, 16, 3, 3)
    assert compute_error(conv2d(x, weight, padding=1), F.conv2d(x, weight, padding=1)) < 1e-6
    assert conv2d_op.choose_algorithm(x, weight, 1, 1) is conv2d_op.Algorithm.DIRECT
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "Winograd kernel failed its self-check" in record.getMessage()


def test_activate_looks_up_its_kernel_once():
    with mock.patch.object(streaming, "get_kernel", wraps=loading.get_kernel) as get_kernel:
        y = activate(torch.ones(1, 16, 2, 2, requires_grad=True), slope=0.2)
    assert get_kernel.call_count == 1 and "Activate" in y.grad_fn.name()


def test_source_file_names_are_unique():
    """`read_source` finds a file by its name alone."""
    paths = (ROOT / "torch_utils/ops").glob("*/*")
    assert set(Counter(path.name for path in paths if path.suffix in (".h", ".cpp", ".cu")).values()) == {1}
