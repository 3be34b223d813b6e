"""`load_network_pkl`, for scripts that were written against NVlabs/stylegan3."""

import copy
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, BinaryIO

from aliasfree.checkpoints import Snapshot, open_snapshot
from aliasfree.checkpoints.snapshot import assemble_network
from aliasfree.networks import BaseGenerator, Discriminator
from aliasfree.networks.config import NetworkConfig
from dnnlib import EasyDict, UserError
from dnnlib.urls import PathSource
from dnnlib.util import DownloadedFile


def load_network_pkl(
    f: BinaryIO | PathSource,
    force_fp16: bool = False,
    *,
    custom: bool = False,
    size: Any = None,
    scale_type: Any = None,
) -> EasyDict:
    """Load an open file, a path or a URL, in NVIDIA's format or ours, without running any code from it.

    Returns `G`, `D`, `G_ema`, `training_set_kwargs` and `augment_pipe`. The last holds ADA's tensors, such as `p`.
    `force_fp16` gives the networks NVIDIA's default mixed precision and clamp. Scripts of
    dvschultz/stylegan2-ada-pytorch pass the other parameters, which have an effect only with `custom`.
    """
    if custom:
        raise UserError(
            "`custom` sizes are not supported. Use `canvas` of `aliasfree.generate_images`, with StyleGAN3."
        )
    source = f.url if isinstance(f, DownloadedFile) else f
    snapshot = _load_path(source) if isinstance(source, str | os.PathLike) else _load_stream(source)
    for name, reason in snapshot.omitted.items():
        warnings.warn(f"{name} is omitted because {reason}", stacklevel=2)
    data = snapshot.provenance.training_set_kwargs
    networks = {
        name: _enable_fp16(network) if force_fp16 else network for name, network in snapshot.get_networks().items()
    }
    return EasyDict(
        {"G": None, "D": None} | networks,
        augment_pipe=EasyDict(snapshot.augment_pipe) or None,
        training_set_kwargs=None if data is None else EasyDict(data),
    )


def _enable_fp16(network: BaseGenerator | Discriminator) -> Any:
    if not isinstance(network.config, NetworkConfig):
        raise UserError("This network has no reduced precision. Omit `force_fp16`.")
    config = network.config.model_copy(update={"num_fp16_res": 4, "conv_clamp": 256})
    return assemble_network(type(network), config, network.state_dict(), "network")


def _load_path(source: PathSource, label: str | None = None) -> Snapshot:
    return copy.deepcopy(open_snapshot(source, label, check_all=True))


def _load_stream(stream: BinaryIO) -> Snapshot:
    try:
        is_binary = isinstance(stream.read(0), bytes)
    except (AttributeError, TypeError, ValueError):  # It is not a file, or is closed or not readable.
        is_binary = False
    if not is_binary:
        raise UserError(f"`f` is {stream!r:.80}, and should be a path, a URL or a file that is open in mode 'rb'.")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "checkpoint")
        with path.open("wb") as file:
            shutil.copyfileobj(stream, file)
        return _load_path(path, label=str(getattr(stream, "name", "the stream")))
