"""The short names of NVIDIA's published models, whose license is non-commercial."""

import os

BASE_URL = "https://api.ngc.nvidia.com/v2/models/nvidia/research/{}/versions/1/files"
_COMMON_DATASETS = "afhqv2-512x512 ffhq-1024x1024 ffhqu-1024x1024 ffhqu-256x256 metfaces-1024x1024 metfacesu-1024x1024"
_STYLEGAN2_DATASETS = (
    "afhqcat-512x512 afhqdog-512x512 afhqwild-512x512 brecahad-512x512 celebahq-256x256 cifar10-32x32 ffhq-256x256 "
    "ffhq-512x512 lsundog-256x256"
)
NAMES = (
    *(
        f"{config}-{dataset}"
        for config in ("stylegan3-t", "stylegan3-r", "stylegan2")
        for dataset in _COMMON_DATASETS.split()
    ),
    *(f"stylegan2-{dataset}" for dataset in _STYLEGAN2_DATASETS.split()),
)


def get_published_url(name: str) -> str | None:
    """Return None if `name` is not in `NAMES`. ALIASFREE_MODEL_URL overrides the base URL."""
    name = name.removesuffix(".pkl")
    base_url = os.environ.get("ALIASFREE_MODEL_URL", BASE_URL.format(name.partition("-")[0]))
    return f"{base_url.rstrip('/')}/{name}.pkl" if name in NAMES else None
