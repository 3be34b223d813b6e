"""Builds our networks inside a script's own `pickle.load` of NVIDIA's files. The source code in them is ignored."""

from typing import Any, NoReturn

from torch import nn

from aliasfree.checkpoints.foreign import dispatch, nvidia
from aliasfree.checkpoints.unpickle import PickledModule, build_module
from dnnlib import EasyDict, UserError


class UnavailableNetwork(nn.Module):
    """Replaces a discriminator that cannot be built, so that the file's generators still load."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def forward(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UserError(f"This network cannot be used, because {self.reason}.")


def restore_object(meta: Any) -> Any:
    """Pickle calls this for each layer, which stays a record, and then for the network that contains it."""
    module = build_module((meta,))
    network: nn.Module | None = None
    if module.class_name == "AugmentPipe":
        return EasyDict(nvidia.read_augment_state(module, "augment_pipe"))
    try:
        if module.class_name.endswith("Generator"):
            network = dispatch.build_generator(module, "G")
        elif module.class_name.endswith("Discriminator"):
            network = dispatch.build_discriminator(module, "D")
    except UserError as error:
        if module.class_name.endswith("Discriminator"):
            return UnavailableNetwork(str(error))
        raise UserError(f"Cannot load the pickle: {str(error).rstrip('.')}.") from error
    return module if network is None else _restore_modes(network, module)


def _restore_modes(network: nn.Module, module: PickledModule) -> nn.Module:
    needs_gradients = any(tensor.requires_grad for tensor in module.get_tensors().values())
    return network.train(bool(module.state.get("training"))).requires_grad_(needs_gradients)
