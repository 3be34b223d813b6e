"""Lets a custom autograd function skip the gradients that the running backward pass does not need."""

from collections.abc import Sequence
from typing import Any

import torch


def get_needed_gradients(ctx: Any, inputs: Sequence[object]) -> list[bool]:
    """One flag for each of the function's leading tensor `inputs`, of which only those that were None matter.

    `ctx.needs_input_grad` is also true for the weights while R1 differentiates by the images alone.
    """
    nodes = (node for node, _ in ctx.next_functions)
    return [value is not None and _will_receive_gradient(next(nodes)) for value in inputs]


def _will_receive_gradient(node: Any) -> bool:
    if node is None:
        return False
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # PyTorch raises for a leaf whose gradient `torch.autograd.grad` returns.
        return True
