"""Checkpoint export from Python. `aliasfree export` is a thin layer over it."""

import logging
from pathlib import Path

from aliasfree.checkpoints import exporting
from aliasfree.checkpoints.loading import load_snapshot, locate_checkpoint, open_snapshot
from aliasfree.checkpoints.native import save_snapshot
from aliasfree.checkpoints.snapshot import Snapshot
from aliasfree.defaults import DEFAULT_ONNX_INPUT, DEFAULT_ONNX_TRUNCATION, EXPORT_SUFFIXES, OnnxInput
from dnnlib.errors import UserError
from dnnlib.files import check_replaceable, staged_path
from dnnlib.urls import PathSource, parse_local_path
from dnnlib.validation import validate_arguments

log = logging.getLogger(__name__)


@validate_arguments
def export_checkpoint(
    network: PathSource,
    output: PathSource,
    *,
    generator_only: bool = False,
    input: OnnxInput = DEFAULT_ONNX_INPUT,
    trunc: float = DEFAULT_ONNX_TRUNCATION,
    overwrite: bool = False,
) -> Path:
    """Write a checkpoint in the format that the suffix of `output` selects, and return the path.

    Args:
        network: A snapshot or `.pkl` file, a run or its directory, a URL, or a published model's name.
        output: A `.safetensors` snapshot, a `.pkl` for NVlabs/stylegan3, or an `.onnx` graph. It is written atomically.
        generator_only: Keep only `G_ema`, and drop the data set's name. ONNX implies this.
        input: The latents that an ONNX graph takes.
        trunc: The truncation psi of an ONNX graph.
        overwrite: Replace an existing `output`. The checkpoint that is read is never replaced.
    """
    path = parse_local_path(output)
    suffix = path.suffix.lower()
    if suffix not in EXPORT_SUFFIXES or path.is_dir():
        raise UserError(f"`output` is {path}, and should be a file name that ends in {' or '.join(EXPORT_SUFFIXES)}.")
    if suffix == ".onnx":
        exporting.require_onnx()
    elif (input, trunc) != (DEFAULT_ONNX_INPUT, DEFAULT_ONNX_TRUNCATION):
        raise UserError("`input` and `trunc` are only for an .onnx file. Omit them.")
    checkpoint = locate_checkpoint(network)
    if path.exists() and any(map(path.samefile, checkpoint.rglob("*.*") if checkpoint.is_dir() else [checkpoint])):
        raise UserError(f"{path} is the checkpoint that is read. Choose another `output`.")
    check_replaceable(path, overwrite)
    snapshot = _open_generator_only(checkpoint) if generator_only or suffix == ".onnx" else load_snapshot(checkpoint)
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged_path(path) as temporary:
        if suffix == ".onnx":
            G = snapshot.copy_generator()
            error = exporting.save_onnx(G, temporary, from_ws=input == "ws", truncation_psi=trunc)
            log.info("onnxruntime reproduces an image with a relative error of %.1e", error)
        elif suffix == ".pkl":
            exporting.save_pickle(snapshot, temporary)
        else:
            save_snapshot(snapshot, temporary)
        check_replaceable(path, overwrite)  # Another process may have created it.
    return path


def _open_generator_only(checkpoint: Path) -> Snapshot:
    snapshot = open_snapshot(checkpoint)
    return Snapshot(snapshot.G_ema, provenance=snapshot.provenance.model_copy(update={"training_set_kwargs": None}))
