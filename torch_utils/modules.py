"""Helpers for arbitrary modules: our convolutions in other libraries' networks, and their buffers."""

import torch
from torch import Tensor, nn

from torch_utils.ops.conv2d import conv2d


class _Conv(nn.Module):
    def __init__(self, original: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.stride, self.padding = original.stride[0], int(original.padding[0])

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight, self.bias, self.stride, self.padding)


def replace_convolutions(network: nn.Module) -> None:
    """Keep the activations channels-last, and let 3x3 kernels take Winograd's path on a CPU. Names stay as they are."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if not isinstance(child, nn.Conv2d):
                continue
            if child.groups == 1 and child.dilation == (1, 1) and len({*child.stride}) == len({*child.padding}) == 1:
                setattr(parent, name, _Conv(child))
            else:
                child.to(memory_format=torch.channels_last)


def list_mutable_buffers(network: nn.Module) -> list[Tensor]:
    """All buffers except those that their module names in `constant_buffers`.

    Writing to a constant filter, even with its own values, would make the kernels read its taps again.
    """
    return [
        buffer
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in getattr(module, "constant_buffers", ())
    ]
