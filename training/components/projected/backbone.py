"""A frozen timm model that returns feature maps at several depths."""

import copy
import difflib
from itertools import pairwise
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from aliasfree.extractors import files
from aliasfree.extractors.networks import translate_state_dict_errors
from aliasfree.networks.sizes import Size, format_size
from dnnlib import hub
from dnnlib.errors import FormatError, UserError

LEVEL_COUNT = 4
STRIDE = 32  # Of a usual backbone's last feature map.
MIN_SIDE, MAX_UPSAMPLED_SIDE = 128, 256


def get_input_size(image_size: Size) -> Size:
    """Small images are upsampled, as the deep features would otherwise have too few positions."""
    side = max(image_size)
    factor = max(MIN_SIDE, min(2 * side, MAX_UPSAMPLED_SIDE), side) / side
    height, width = (max(round(length * factor / STRIDE), 1) * STRIDE for length in image_size)
    return height, width


class Backbone(nn.Module):
    """The model is on the meta device until `load_weights` is called."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, image_size: Size) -> None:
        super().__init__()
        self.name, self.input_size, self.sha256 = name, get_input_size(image_size), ""
        self.model = _create_model(name)
        self._indices = _select_levels(self.model)
        for key in ("mean", "std"):  # For images in -1..1.
            values = 2 * torch.tensor(self.model.pretrained_cfg[key]) - int(key == "mean")
            self.register_buffer(key, values.view(-1, 1, 1))

    def load_weights(self, source: str | None) -> "Backbone":
        """Read a path, a URL or a name on the Hub. Without a `source`, use the model's published weights."""
        path, self.sha256 = self._find_weights(source)
        try:
            tensors = files.read_tensors(path)
            with translate_state_dict_errors():
                self.model = timm.create_model(self.name)  # A model's unsaved buffers are computed here.
                self.model.load_state_dict(tensors)
        except FormatError as error:
            raise UserError(f"Cannot load {path} as {self.name}: {error}. Check `backbone`.") from error
        self._prepare_model()
        self._fold_batch_norms()
        return self.to(memory_format=torch.channels_last)

    def forward(self, rgb: Tensor) -> list[Tensor]:
        """`rgb` is in -1..1."""
        x = ((rgb - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        x = F.interpolate(x, self.input_size, mode="bilinear")
        return self.model.forward_intermediates(x, indices=self._indices, stop_early=True, intermediates_only=True)

    def estimate_activation_bytes(self) -> int:
        """For one image in float32. This needs no weights, and refuses a model that cannot take the images."""
        sizes: list[int] = []

        def record_size(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes * tensor.requires_grad)  # Weights are shared by all images.
            return tensor

        try:
            self._prepare_model()
            with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
                self.to("meta")(torch.empty(1, 3, *self.input_size, device="meta", requires_grad=True))
        except Exception as error:  # timm's models refuse a size with any type of exception.
            raise UserError(
                f"{self.name} gives no feature maps for {format_size(self.input_size)} images "
                f"({str(error).partition('\n')[0]}). Choose another `backbone`."
            ) from error
        return sum(sizes)

    def _fold_batch_norms(self) -> None:
        """Which convolution feeds a normalization is guessed from the modules' order, so the result is checked."""
        probe, original = torch.rand(1, 3, *self.input_size), copy.deepcopy(self.model)
        expected = self(probe)
        for parent in list(self.model.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                is_pair = type(conv) is nn.Conv2d and type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
                if is_pair and conv.out_channels == norm.num_features:
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
        if any(torch.dist(x, y) > 1e-2 * y.norm() for x, y in zip(self(probe), expected, strict=True)):
            self.model = original

    def _prepare_model(self) -> None:
        if hasattr(self.model, "set_input_size"):  # A transformer.
            self.model.set_input_size(img_size=self.input_size)
        self.model.prune_intermediate_layers(self._indices)
        self.eval().requires_grad_(False)

    def _find_weights(self, source: str | None) -> tuple[Path, str]:
        repository = self.model.pretrained_cfg.get("hf_hub_id")
        if not (source or repository):
            raise UserError(f"timm publishes no weights for {self.name}. Give `backbone_weights`, or another model.")
        try:
            return files.resolve_source(source or hub.SCHEME + repository, None)
        except UserError as error:
            origin = f"Download {files.HUB_FILE} from https://huggingface.co/{repository} elsewhere, and name"
            remedy = f"{origin if repository else 'Name'} the file with `backbone_weights=FILE`."
            raise UserError(f"Cannot get the weights of the backbone {self.name}. {error} {remedy}") from error


def _create_model(name: str) -> Any:
    known = [*timm.list_pretrained(), *timm.list_models()]
    if name not in known:  # timm would also accept a repository's or a directory's configuration.
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
        raise UserError(f"timm has no model '{name}'.{hint} For a file, give its model and `backbone_weights=FILE`.")
    with torch.device("meta"):
        model = timm.create_model(name)
    if not hasattr(model, "forward_intermediates") or len(getattr(model, "feature_info", ())) < LEVEL_COUNT:
        raise UserError(f"{name} does not expose {LEVEL_COUNT} feature maps. Choose another `backbone`.")
    return model


def _select_levels(model: Any) -> list[int]:
    """The last stages of a pyramid, or evenly spaced blocks of a model with one resolution."""
    count = len(model.feature_info)
    if len({entry["reduction"] for entry in model.feature_info}) > 1:
        return list(range(-LEVEL_COUNT, 0))
    return [count * level // LEVEL_COUNT - 1 for level in range(1, LEVEL_COUNT + 1)]
