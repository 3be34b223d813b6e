"""The feature extractors, each with the preprocessing of its published protocol."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from aliasfree.extractors.inception import build_inception
from aliasfree.extractors.resizing import resize_bicubic_pillow, resize_bilinear_tf1
from dnnlib.errors import FormatError
from torch_utils.modules import replace_convolutions

PREPROCESSING_VERSION = 2  # Increment when the same files or samples give other features.
INCEPTION_SIDE = 299
INPUT_SIDE = 224  # Of VGG and DINOv2.
THUMBNAIL_SIDE = 16
DINOV2_SIZES = {384: "small", 768: "base", 1024: "large"}  # By embedding width.


class FeatureExtractor(nn.Module, ABC):
    def forward(self, *batches: Tensor) -> Tensor:
        """Return `[images, features]` for float RGB `[batch, 3, height, width]` in 0..255. Batches may differ in size.

        Values are first rounded to the 8 bits that an image file holds.
        """
        return self.encode(torch.cat([self.resize(rgb.round()) for rgb in batches]))

    @abstractmethod
    def resize(self, rgb: Tensor) -> Tensor:
        """Resize whole images to the network's input, without cropping."""

    @abstractmethod
    def encode(self, rgb: Tensor) -> Tensor:
        """Return the features of resized images."""


class Inception(FeatureExtractor):
    """TensorFlow's Inception of 2015 with TensorFlow's resize, as torch-fidelity has them: the 2048 pooled features."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        with translate_state_dict_errors():
            network = build_inception(tensors)
        for block in [module for module in network.modules() if hasattr(module, "bn")]:
            block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
        replace_convolutions(network)
        *layers, self.classifier = network.children()  # Its own `forward` resizes, so it takes one size at a time.
        self.layers = nn.Sequential(*layers)

    def resize(self, rgb: Tensor) -> Tensor:
        return resize_bilinear_tf1(rgb, INCEPTION_SIDE)

    def encode(self, rgb: Tensor) -> Tensor:
        return self.layers(rgb / 128 - 1).flatten(1)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Without the bias, as in the original Inception score."""
        return features @ self.classifier.weight.T


class Vgg16(FeatureExtractor):
    """The 4096 activations of the second fully connected layer (Kynkäänniemi et al. 2019)."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.network = _build_timm_model("vgg16", tensors)
        replace_convolutions(self.network.features)

    def resize(self, rgb: Tensor) -> Tensor:
        return resize_bilinear_tf1(rgb, INPUT_SIDE)

    def encode(self, rgb: Tensor) -> Tensor:
        x, head = self.network.features(normalize_imagenet(rgb)), self.network.pre_logits
        for layer in (head.fc1, head.fc2):  # As convolutions, their 500 MB would be reordered at every call.
            x = F.linear(x.flatten(1), layer.weight.flatten(1), layer.bias).relu_()
        return x


class Dinov2(FeatureExtractor):
    """The class token of images that are resized to 224x224 (Stein et al. 2023)."""

    def __init__(self, tensors: Mapping[str, Tensor], side: int = INPUT_SIDE) -> None:
        super().__init__()
        self.side = side
        size = _get_dinov2_size(tensors)
        tensors = {**tensors, "pos_embed": _resize_position_embedding(tensors["pos_embed"], side // 14)}
        tensors.pop("mask_token", None)  # In Meta's files, and only for training.
        self.network = _build_timm_model(f"vit_{size}_patch14_dinov2", tensors, img_size=side)

    def resize(self, rgb: Tensor) -> Tensor:
        return resize_bicubic_pillow(rgb, self.side)

    def encode(self, rgb: Tensor) -> Tensor:
        return self.network(normalize_imagenet(rgb))


class Thumbnail(FeatureExtractor):
    """16x16 pixels from 0 to 1, scaled so that a gray image is as far from another as in one channel."""

    def resize(self, rgb: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(rgb, THUMBNAIL_SIDE)

    def encode(self, rgb: Tensor) -> Tensor:
        return rgb.flatten(1) / (255 * math.sqrt(3))


def normalize_imagenet(rgb: Tensor) -> Tensor:
    """Normalize 0..255 values by ImageNet's mean and standard deviation."""
    mean, std = rgb.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None] * 255
    return (rgb - mean) / std


def _get_dinov2_size(tensors: Mapping[str, Tensor]) -> str:
    """`pos_embed` has one row for the class token and one for each patch of a square grid."""
    embedding = tensors.get("pos_embed", torch.empty(0))
    match tuple(embedding.shape):
        case (1, row_count, width) if width in DINOV2_SIZES and row_count > 1 and embedding.is_floating_point():
            if math.isqrt(row_count - 1) ** 2 == row_count - 1:
                return DINOV2_SIZES[width]
    raise FormatError("no pos_embed of a small, base or large DINOv2")


@contextmanager
def translate_state_dict_errors() -> Iterator[None]:
    """`load_state_dict` has no exception type for mismatched tensors, so its message identifies that error."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        raise FormatError("unexpected tensor names or shapes") from error


def _resize_position_embedding(embedding: Tensor, side: int) -> Tensor:
    """Interpolate as Meta's code does, which published results use. timm would apply antialiasing."""
    token, patches = embedding[:, :1], embedding[:, 1:]
    stored_side = math.isqrt(patches.shape[1])
    if stored_side == side:
        return embedding
    grid = F.interpolate(
        patches.mT.unflatten(2, (stored_side, stored_side)), scale_factor=(side + 0.1) / stored_side, mode="bicubic"
    )
    return torch.cat([token, grid.flatten(2).mT], dim=1)


def _build_timm_model(name: str, tensors: Mapping[str, Tensor], **options: Any) -> Any:
    import timm

    with torch.device("meta"):
        model = timm.create_model(name, **options)
    with translate_state_dict_errors():
        model.load_state_dict(tensors, assign=True)
    return model
