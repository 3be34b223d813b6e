"""Locates the extractors' weights, and reads them as tensors only."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from aliasfree.checkpoints.integrity import check_integrity
from aliasfree.checkpoints.snapshot import is_finite
from aliasfree.checkpoints.torch_format import read_state_dict
from dnnlib import hub
from dnnlib.downloads import load_url
from dnnlib.errors import FormatError, UserError
from dnnlib.files import check_sha256, compute_sha256
from dnnlib.urls import is_http_url, parse_local_path, redact_url

HUB_FILE = "model.safetensors"


class PublishedWeights(NamedTuple):
    """The weights of a metric's standard protocol."""

    name: str
    source: str  # A URL, or a model on the Hugging Face Hub.
    sha256: str
    equivalent_sha256: str | None = None  # Of another publisher's file of the same weights.


PUBLISHED = {
    "inception": PublishedWeights(
        "inception-2015-12-05",
        "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth",
        "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
        "f58cb9b6ec323ed63459aa4fb441fe750cfe39fafad6da5cb504a16f19e958f4",  # NVIDIA's inception-2015-12-05.pt.
    ),
    "vgg16": PublishedWeights(
        "vgg16.tv_in1k", "timm/vgg16.tv_in1k", "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"
    ),
    "dinov2": PublishedWeights(
        "vit_large_patch14_dinov2.lvd142m",
        "timm/vit_large_patch14_dinov2.lvd142m",
        "0424a5d1b515278cba3c6640ccbeaacc41de59d3a93df0dd5e494285eea2b355",
    ),
}
_SHORT_NAMES = {("dinov2", size): f"timm/vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base", "large")}
_NONSTANDARD_SHA256 = {
    _SHORT_NAMES["dinov2", "small"]: "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    _SHORT_NAMES["dinov2", "base"]: "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
}


class WeightsFile(NamedTuple):
    path: Path
    name: str  # Depends on the contents, and not on the path.
    standard: bool


def find_weights(kind: str, source: str | None) -> WeightsFile:
    """Resolve a path, a directory, a URL or a name on the Hub. Without a `source`, use the published weights."""
    published = PUBLISHED[kind]
    source = _SHORT_NAMES.get((kind, source or ""), source or published.source)
    expected_sha256 = published.sha256 if source == published.source else _NONSTANDARD_SHA256.get(source)
    try:
        path, digest = resolve_source(source, expected_sha256)
    except UserError as error:
        url = published.source if is_http_url(published.source) else f"https://huggingface.co/{published.source}"
        raise UserError(
            f"Cannot get the weights of {kind}. {error} They are at {url}; name a copy with `{kind}=FILE`."
        ) from error
    if digest in (published.sha256, published.equivalent_sha256):
        return WeightsFile(path, published.name, standard=True)
    return WeightsFile(path, f"{kind}-{digest[:16]}", standard=False)


def resolve_source(source: str, expected_sha256: str | None) -> tuple[Path, str]:
    """Return the file and its SHA-256. A source with a known digest is always remote."""
    check_download = partial(_check_download, expected_sha256=expected_sha256)
    if is_http_url(source):
        return load_url(source, check_download)
    path = parse_local_path(source)
    if path.is_dir():
        path /= HUB_FILE
    if path.is_file() and expected_sha256 is None:
        return path, compute_sha256(path)
    if repository := hub.parse_repository(source):
        if result := hub.load_file(repository, HUB_FILE, check_download):
            return result
        if not repository.cached_only:
            raise UserError(f"The Hugging Face Hub has no model {repository.name} with a {HUB_FILE}.")
    raise UserError(
        f"{redact_url(source) if '://' in source else path} does not exist.{hub.format_scheme_hint(source)}"
    )


def _check_download(path: Path, expected_sha256: str | None) -> tuple[Path, str]:
    if expected_sha256 is not None:
        return path, check_sha256(path, expected_sha256)
    check_integrity(path)
    return path, compute_sha256(path)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a state dict, with floating-point tensors as float32. An invalid file raises `FormatError`."""
    tensors = read_state_dict(path)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = tensor.float()
            if not is_finite(tensors[name]):
                raise FormatError(f"the tensor {name!r:.80} has an infinite or NaN value")
    return tensors
