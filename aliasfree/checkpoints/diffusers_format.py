"""Diffusion models in diffusers' format, from a directory or from the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from aliasfree.checkpoints.integrity import check_integrity
from aliasfree.checkpoints.snapshot import Snapshot, assemble_network
from aliasfree.checkpoints.torch_format import read_state_dict
from aliasfree.families import DiffusionConfig
from aliasfree.networks.denoiser import Denoiser, import_unet_class
from dnnlib import hub
from dnnlib.errors import FormatError, UserError

INDEX = "model_index.json"
# Newer models keep each component in a subdirectory. A `.bin` file is read as tensors only.
_UNET_CONFIG_NAMES, _SCHEDULER_CONFIG_NAMES = (
    ("unet/config.json", "config.json"),
    ("scheduler/scheduler_config.json", "scheduler_config.json"),
)
_WEIGHTS_NAMES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
_REQUIRED_SCHEDULER_VALUES = {
    "prediction_type": "epsilon",
    "predict_epsilon": True,
    "thresholding": False,
    "trained_betas": None,
}
_REQUIRED_SCHEDULER_VALUES |= {"rescale_betas_zero_snr": False}


def download_pipeline(repository: hub.Repository) -> Path | None:
    """Return the directory of one commit in the Hub's cache, or None if it has no complete pipeline."""
    if index := hub.load_file(repository, INDEX, _check_file):
        _check_components(index)
        commit = repository._replace(revision=index.parent.name)
        unet = _load_first_file(commit, _SCHEDULER_CONFIG_NAMES) and _load_first_file(commit, _UNET_CONFIG_NAMES)
        if unet and _load_first_file(commit, tuple(unet.replace("config.json", name) for name in _WEIGHTS_NAMES)):
            return index.parent
    return None


def _load_first_file(repository: hub.Repository, filenames: tuple[str, ...]) -> str | None:
    """Return the first of `filenames` that exists. A cached one is preferred, as it needs no request."""
    cached = [name for name in filenames if hub.find_cached_file(repository, name)]
    return next((name for name in cached or filenames if hub.load_file(repository, name, _check_file)), None)


def _check_file(path: Path) -> Path:
    if path.suffix == ".json":
        _read_json(path)
    else:
        check_integrity(path)
    return path


def read_directory(directory: Path) -> Snapshot:
    _check_components(directory / INDEX)
    scheduler = _read_json(_find_first_file(directory, _SCHEDULER_CONFIG_NAMES))
    for key, value in _REQUIRED_SCHEDULER_VALUES.items():
        if scheduler.get(key, value) != value:
            raise UserError(f"its scheduler has {key} = {scheduler[key]!r:.40}, and only {value!r} is supported")
    unet_directory, unet_class = _find_first_file(directory, _UNET_CONFIG_NAMES).parent, import_unet_class()
    try:
        unet, loading_info = unet_class.from_pretrained(
            unet_directory, output_loading_info=True, low_cpu_mem_usage=False
        )
    except (OSError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError) as error:
        _check_weights(unet_directory)
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(
            f"diffusers cannot load its U-Net ({reason:.160}). Check config.json, and the versions of diffusers and "
            "PyTorch"
        ) from error
    unet_config = {key: value for key, value in unet.config.items() if not key.startswith("_")}
    if (
        any(loading_info.values())
        or unet_config["in_channels"] != unet_config["out_channels"]
        or unet_config["class_embed_type"]
    ):
        raise UserError(
            "its U-Net has missing or unexpected tensors, out_channels other than in_channels, or a class_embed_type"
        )
    size = unet_config["sample_size"]
    values = {key: scheduler[key] for key in ("beta_start", "beta_end", "beta_schedule") if key in scheduler} | {
        "img_size": (size, size) if isinstance(size, int) else size,
        "img_channels": unet_config["in_channels"],
        "c_dim": unet_config["num_class_embeds"] or 0,
        "unet": unet_config,
        "timesteps": scheduler.get("num_train_timesteps", 1000),
        "clip": scheduler.get("clip_sample_range", 1.0) if scheduler.get("clip_sample", True) else None,
        "variance": "large" if "large" in str(scheduler.get("variance_type")) else "small",
    }
    tensors = {f"unet.{name}": tensor for name, tensor in unet.state_dict().items()}
    return Snapshot(assemble_network(Denoiser, DiffusionConfig.parse(values, "it is not supported"), tensors, "G_ema"))


def _check_weights(directory: Path) -> None:
    """diffusers raises the same errors for a damaged weights file as for other failures, so read it to tell which."""
    path = _find_first_file(directory, _WEIGHTS_NAMES)
    try:
        read_state_dict(path)
    except FormatError as error:
        raise UserError(f"its {path.name} is truncated or damaged ({error}). Copy or download it again") from error


def _check_components(index: Path) -> None:
    components = {
        key: value[-1] for key, value in _read_json(index).items() if isinstance(value, list) and value and value[-1]
    }
    if components not in ({"unet": "UNet2DModel", "scheduler": f"{name}Scheduler"} for name in ("DDPM", "DDIM")):
        class_names = ", ".join(map(str, components.values()))
        raise UserError(
            f"its components are {class_names!r:.200}, "
            "and only a UNet2DModel with a DDPM or DDIM scheduler is supported"
        )


def _find_first_file(directory: Path, names: tuple[str, ...]) -> Path:
    for name in names:
        if (directory / name).is_file():
            return directory / name
    raise UserError(f"it lacks {names[0]}. Copy or download it again")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"its {path.name} is not a JSON object ({error})") from error
