"""How NVIDIA's pickles record a network: each module as a class name and its attributes.

Export writes these records. Import compares a file's records with them, to verify that the networks are equivalent.
"""

import math

from torch import nn

from aliasfree.families.base import NvidiaRecord
from aliasfree.families.gan import get_attributes
from aliasfree.networks import Discriminator, Generator, discriminator
from aliasfree.networks.mapping import LRELU_GAIN, Dense, Mapping

Network = Generator | Discriminator


def get_record(network: Network, path: str) -> NvidiaRecord:
    """Return the class name and attributes of the submodule at `path`."""
    module, name = network.get_submodule(path), path.rpartition(".")[2]
    if isinstance(module, Dense):
        sizes = get_attributes(module, "in_features", "out_features", "weight_gain", "bias_gain")
        return "FullyConnectedLayer", sizes | {"activation": "lrelu" if name.startswith("fc") else "linear"}
    if isinstance(module, Mapping):
        ema_attributes = {key: getattr(module, key, None) for key in ("num_ws", "w_avg_beta")}
        embedding = {} if module.c_dim else {"embed": None}
        return "MappingNetwork", get_attributes(
            module, "z_dim", "c_dim", "w_dim", "num_layers"
        ) | ema_attributes | embedding
    if isinstance(module, Generator):
        return "Generator", get_attributes(
            module, "z_dim", "c_dim", "w_dim", "img_resolution", "img_channels", "num_ws"
        )
    if isinstance(network, Discriminator):
        return _get_discriminator_record(network, module, name)
    return network.config.get_nvidia_record(module)


def _get_discriminator_record(D: Discriminator, module: nn.Module, name: str) -> NvidiaRecord:
    if module is D:
        attributes = get_attributes(D, "c_dim", "img_resolution", "img_channels", "block_resolutions")
        return "Discriminator", attributes | {"img_resolution_log2": D.img_resolution.bit_length() - 1}
    if isinstance(module, discriminator.MinibatchStd):
        return "MinibatchStdLayer", {"group_size": module.group_size, "num_channels": 1}
    if isinstance(module, discriminator.Conv):
        output_count, input_count, kernel_size, _ = module.weight.shape
        lrelu_attributes = {"activation": "lrelu", "act_gain": LRELU_GAIN}
        return "Conv2dLayer", (
            {"activation": "linear", "act_gain": 1, "bias": None} if module.bias is None else lrelu_attributes
        ) | {
            "in_channels": input_count,
            "out_channels": output_count,
            "up": 1,
            "down": 1 + module.downsample,
            "conv_clamp": module.clamp,
            "padding": kernel_size // 2,
            "weight_gain": 1 / math.sqrt(input_count * kernel_size**2),
        }
    resolution = int(name.removeprefix("b"))
    common = {"resolution": resolution, **get_attributes(D.config, "img_channels", "architecture")}
    channels = D.config.get_channel_count(resolution)
    if isinstance(module, discriminator.Epilogue):
        return "DiscriminatorEpilogue", common | {"in_channels": channels, "cmap_dim": channels if D.c_dim else 0}
    assert isinstance(module, discriminator.Block)
    layers = list(module.children())
    return "DiscriminatorBlock", common | {
        "in_channels": channels if module.fromrgb is None else 0,
        "first_layer_idx": D.list_freezable_layers().index(layers[0]),
        "num_layers": len(layers),
        "use_fp16": module.fp16,
        "channels_last": False,
    }
