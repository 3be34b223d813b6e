"""The attributes and constructor arguments that scripts written for NVlabs/stylegan3 read from a network."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from dnnlib import EasyDict, UserError

if TYPE_CHECKING:
    from aliasfree.families import FamilyConfig
    from aliasfree.networks.config import ImageConfig

_SIZES = ("size", "in_size", "out_size")
_HINTS = ("use_fp16", "num_fp16_res", "channels_last", "fused_modconv_default")  # These change only the rounding.


class DescribedModule(nn.Module):
    """Has the attributes of NVIDIA's module. They describe it, so assigning another value is an error."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_described_names", ()) and not np.array_equal(value, getattr(self, name)):
            raise UserError(f"Assigning `{name}` would have no effect. Construct a network with that setting instead.")
        super().__setattr__(name, value)


def describe_modules(synthesis: nn.Module, config: "FamilyConfig") -> None:
    """Add the attributes that each module lacks, unless NVlabs/stylegan3 has no such generator."""
    for module in synthesis.modules():
        if isinstance(module, DescribedModule):
            try:
                record = config.get_nvidia_record(module)[1]
            except UserError:
                return
            added = {
                key: np.array(value) if key in _SIZES else value
                for key, value in record.items()
                if not hasattr(module, key)
            }
            vars(module).update(added, _described_names=tuple(key for key in added if key not in _HINTS))


class ConfiguredNetwork(nn.Module):
    """`training.networks_stylegan3.Generator(*G.init_args, **G.init_kwargs)` builds another like `G`."""

    config: "ImageConfig"

    @property
    def init_args(self) -> tuple[Any, ...]:
        return ()

    @property
    def init_kwargs(self) -> EasyDict:
        values = EasyDict(self.config.model_dump(exclude={"img_size", "model"}))
        height, width = self.config.img_size
        values["img_resolution"] = height if height == width else (height, width)
        names = {"map_depth": "num_layers", "lr_multiplier": "lr_multiplier", "w_avg_beta": "w_avg_beta"}
        values["mapping_kwargs"] = EasyDict({name: values.pop(key) for key, name in names.items() if key in values})
        if "mbstd_group_size" in values:
            values["epilogue_kwargs"] = EasyDict(mbstd_group_size=values.pop("mbstd_group_size"))
        return values
