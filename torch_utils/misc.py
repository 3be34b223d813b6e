"""The helpers of NVlabs/stylegan3's `torch_utils.misc` that other people's scripts use."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dnnlib import UserError
from dnnlib.console import format_table


def named_params_and_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def params_and_buffers(module: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in named_params_and_buffers(module)]


@torch.no_grad()
def copy_params_and_buffers(src_module: nn.Module, dst_module: nn.Module, require_all: bool = False) -> None:
    sources, targets = (dict(named_params_and_buffers(module)) for module in (src_module, dst_module))
    if require_all and (missing := [name for name in targets if name not in sources]):
        raise UserError(f"`src_module` has no tensor {missing[0]}. Give `require_all=False` to copy the others.")
    for name in targets.keys() & sources.keys():
        targets[name].copy_(sources[name])


def assert_shape(tensor: Tensor, ref_shape: Sequence[Any]) -> None:
    """None in `ref_shape` matches any size."""
    sizes = zip(tensor.shape, ref_shape, strict=False)
    if tensor.ndim != len(ref_shape) or any(expected is not None and size != expected for size, expected in sizes):
        raise AssertionError(f"The shape is {list(tensor.shape)}, and should be {list(ref_shape)}.")


def profiled_function[Function: Callable[..., Any]](function: Function) -> Function:
    return torch.profiler.record_function(function.__name__)(function)


def suppress_tracer_warnings() -> AbstractContextManager[Any]:
    return warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)


def print_module_summary(
    module: nn.Module, inputs: Sequence[Any], max_nesting: int = 3, skip_redundant: bool = True
) -> Any:
    """Call `module`, print a row for each submodule that it calls, and return its result."""
    outputs: dict[str, Any] = {}

    def record_output(name: str, _: nn.Module, __: Any, output: Any) -> None:
        outputs[name] = output[0] if isinstance(output, list | tuple) else output

    with ExitStack() as stack:
        for name, part in module.named_modules():
            if name.count(".") + bool(name) <= max_nesting and not name.endswith("affine"):
                stack.enter_context(part.register_forward_hook(partial(record_output, name)))
        result = module(*inputs)
    rows, counted = [[type(module).__name__, "Parameters", "Buffers", "Output shape", "Datatype"]], set[Tensor]()
    for name, output in outputs.items():  # Submodules return first, so a parent counts only its remaining tensors.
        groups = [
            set(tensors) - counted
            for tensors in (module.get_submodule(name).parameters(), module.get_submodule(name).buffers())
        ]
        counted.update(*groups)
        if any(groups) or not skip_redundant:
            description = (
                [str(list(output.shape)), str(output.dtype).removeprefix("torch.")]
                if isinstance(output, Tensor)
                else ["-", "-"]
            )
            rows.append(
                [name or "<top-level>", *(str(sum(map(Tensor.numel, group)) or "-") for group in groups), *description]
            )
    totals = (str(sum(map(Tensor.numel, tensors))) for tensors in (module.parameters(), module.buffers()))
    print(format_table([*rows, ["Total", *totals, "-", "-"]]))
    return result
