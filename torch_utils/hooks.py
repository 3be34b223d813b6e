"""Detects forward hooks, which a path that bypasses a module's call would skip."""

from torch import nn


def has_forward_hooks(network: nn.Module) -> bool:
    """Whether a call of `network` or of any of its submodules runs a forward hook or pre-hook."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    return any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
