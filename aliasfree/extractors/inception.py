"""Builds torch-fidelity's Inception from its own tensors, or from those of NVIDIA's TorchScript file."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dnnlib.errors import FormatError

_NVIDIA_SUFFIXES = {"conv.weight": "weight", "bn.bias": "beta", "bn.running_mean": "mean", "bn.running_var": "var"}


def build_inception(tensors: Mapping[str, Tensor]) -> Any:
    from torch_fidelity import FeatureExtractorInceptionV3

    class Network(FeatureExtractorInceptionV3):
        def load_state_dict(self, *_: Any, **__: Any) -> Any:
            """The constructor calls this with the contents of its weights file."""
            is_nvidia = "layers.conv.beta" in tensors
            return super().load_state_dict(_rename_nvidia_tensors(tensors, self.state_dict()) if is_nvidia else tensors)

    empty_file = io.BytesIO()  # torch-fidelity unpickles its file, so it never gets the user's.
    torch.save({}, empty_file)
    empty_file.seek(0)
    return Network("inception", ["2048"], feature_extractor_weights_path=empty_file)


def _rename_nvidia_tensors(tensors: Mapping[str, Tensor], initial: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Both networks list their 94 convolutions in one order. NVIDIA's has no normalization scales, so those stay 1."""
    blocks = [name.removesuffix(".conv.weight") for name in initial if name.endswith(".conv.weight")]
    layers = [name.removesuffix(".beta") for name in tensors if name.endswith(".beta")]
    names = {"fc.weight": "output.weight", "fc.bias": "output.bias"} | {
        f"{block}.{suffix}": f"{layer}.{nvidia_suffix}"
        for block, layer in zip(blocks, layers, strict=False)
        for suffix, nvidia_suffix in _NVIDIA_SUFFIXES.items()
    }
    if len(layers) != len(blocks) or set(names.values()) != tensors.keys():
        raise FormatError("unexpected tensor names")
    return {**initial, **{name: tensors[nvidia_name] for name, nvidia_name in names.items()}}
