"""Checkpoints for other programs: NVIDIA's `.pkl`, and ONNX."""

import logging
import pickle
import sys
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from aliasfree.checkpoints import layout
from aliasfree.checkpoints.foreign.nvidia import EXTENSION_KEY
from aliasfree.checkpoints.redaction import redact_provenance
from aliasfree.checkpoints.snapshot import Snapshot, require_gan
from aliasfree.networks import Generator
from aliasfree.networks.sizes import format_size, get_nominal_resolution
from dnnlib.errors import UserError, require_extra
from dnnlib.files import atomic_path
from torch_utils.persistence import _reconstruct_persistent_obj

PERSISTENCE_VERSION = 6  # The `version` of NVIDIA's persistence records.
ONNX_TOLERANCE = 1e-4  # Relative.
ONNXRUNTIME_MAX_PYTHON = (3, 14)  # Keep in sync with the marker of onnxruntime in pyproject.toml.


@dataclass
class _PersistentRecord:
    meta: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reconstruct_persistent_obj, (self.meta,)


def save_pickle(snapshot: Snapshot, path: Path) -> None:
    """Write NVIDIA's format. Each class's source code is one line that imports it from NVlabs/stylegan3."""
    G = require_gan(snapshot.G_ema)
    G.config.get_nvidia_record(G.synthesis)  # Raises `UserError` for a family that NVlabs/stylegan3 lacks.
    size = G.img_size
    if size != (get_nominal_resolution(size),) * 2:
        raise UserError(
            f"NVIDIA's code takes only squares whose side is a power of two, not {format_size(size)}. "
            "Export a .safetensors or an .onnx file."
        )
    G_ema = _build_record(G)
    provenance = redact_provenance(snapshot.provenance)
    dataset_kwargs = provenance.training_set_kwargs
    contents = {  # NVIDIA's loader requires all three modules.
        "G": G_ema if snapshot.G is None else _build_record(require_gan(snapshot.G)),
        "D": nn.Identity() if snapshot.D is None else _build_record(snapshot.D),
        "G_ema": G_ema,
        "augment_pipe": None,
        "training_set_kwargs": dataset_kwargs
        and {"class_name": "training.dataset.ImageFolderDataset", **dataset_kwargs},
        EXTENSION_KEY: {
            "provenance": provenance.model_dump(exclude={"training_set_kwargs"}),
            "augment_pipe": {name: _copy_tensor(tensor) for name, tensor in snapshot.augment_pipe.items()},
        },
    }
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        pickle.dump(contents, file, protocol=4)


def _build_record(network: layout.Network, path: str = "") -> _PersistentRecord:
    module, (class_name, attributes) = network.get_submodule(path), layout.get_record(network, path)
    children = {name: _build_record(network, f"{path}.{name}".lstrip(".")) for name, _ in module.named_children()}
    state = vars(nn.Module().eval()) | attributes
    state["_modules"] = children
    state["_parameters"] = {
        name: nn.Parameter(_copy_tensor(p), False) for name, p in module.named_parameters(recurse=False)
    }
    state["_buffers"] = {
        name: None if value is None else _copy_tensor(value) for name, value in module._buffers.items()
    }
    state |= {"_init_args": (), "_init_kwargs": {} if path else network.init_kwargs}
    family = network.config.model if isinstance(network, Generator) else "stylegan2"
    source = f"from training.networks_{family} import *"
    return _PersistentRecord(
        {
            "type": "class",
            "version": PERSISTENCE_VERSION,
            "module_src": source,
            "class_name": class_name,
            "state": state,
        }
    )


def _copy_tensor(tensor: Tensor) -> Tensor:
    """Pickling a view would write its whole storage."""
    return tensor.detach().to("cpu", copy=True)


class _OnnxModule(nn.Module):
    def __init__(self, G: Generator, from_ws: bool, truncation_psi: float) -> None:
        super().__init__()
        self.G, self.from_ws, self.truncation_psi = G, from_ws, truncation_psi

    def forward(self, latents: Tensor, c: Tensor | None = None) -> Tensor:
        if self.from_ws:
            return self.G.synthesis(self.G.mapping.truncate_latents(latents, self.truncation_psi), "const")
        return self.G(latents, c, self.truncation_psi, noise_mode="const")

    def create_inputs(self, batch_size: int) -> dict[str, Tensor]:
        z = torch.randn(batch_size, self.G.z_dim, generator=torch.Generator().manual_seed(batch_size))
        labels = {"c": torch.eye(batch_size, self.G.c_dim)} if self.G.c_dim else {}
        return {"ws": self.G.mapping(z, *labels.values())} if self.from_ws else {"z": z, **labels}


def require_onnx() -> None:
    """Raise `UserError` if ONNX export is unavailable."""
    if sys.version_info[:2] > ONNXRUNTIME_MAX_PYTHON and find_spec("onnxruntime") is None:
        current, supported = ("{}.{}".format(*version) for version in (sys.version_info, ONNXRUNTIME_MAX_PYTHON))
        raise UserError(
            f"ONNX export needs onnxruntime, which has no build for Python {current}. "
            f"Install aliasfree with its onnx extra on Python {supported}, and export there."
        )
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript")


def save_onnx(G: Generator, path: Path, *, from_ws: bool = False, truncation_psi: float = 1) -> float:
    """Write `G` with a dynamic batch size, if onnxruntime reproduces an image. Return that image's relative error."""
    require_onnx()
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from torch._dynamo.exc import TorchDynamoException

    graph = _OnnxModule(G, from_ws, truncation_psi).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = _export_program(graph)
    except (torch.onnx.OnnxExporterError, TorchDynamoException) as export_error:
        cause = str(export_error.__cause__ or export_error).strip().partition("\n")[0]
        raise UserError(
            f"PyTorch cannot export the {G.config.model} generator to ONNX with a dynamic batch size ({cause:.200}). "
            "Export a .safetensors file."
        ) from export_error
    test_inputs = graph.create_inputs(1)
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces contain absolute paths.
    with atomic_path(path) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])
        (actual,) = session.run(None, {name: tensor.numpy() for name, tensor in test_inputs.items()})
        expected = graph(*test_inputs.values())
        error = float((torch.from_numpy(actual) - expected).norm() / expected.norm().clamp(min=1e-30))
        if not error <= ONNX_TOLERANCE:
            raise UserError(
                f"onnxruntime's image has a relative error of {error:.1e}, over {ONNX_TOLERANCE:.0e}, so nothing was "
                "saved. Check that the generator is deterministic, or upgrade onnxruntime."
            )
    return error


def _export_program(graph: _OnnxModule) -> "torch.onnx.ONNXProgram":
    inputs = graph.create_inputs(2)
    arguments, shapes = tuple(inputs.values()), [{0: torch.export.Dim("batch")}] * len(inputs)

    def convert_module(module: nn.Module | torch.export.ExportedProgram) -> "torch.onnx.ONNXProgram":
        names: dict[str, Any] = {"input_names": list(inputs), "output_names": ["images"]}
        program = torch.onnx.export(module, arguments, dynamic_shapes=shapes, dynamo=True, verbose=False, **names)
        assert program is not None
        return program

    program = convert_module(graph)
    if (shape := program.model.graph.inputs[0].shape) is not None and shape.is_static(0):
        # A call of `len` on a tensor made the batch size constant. TorchDynamo keeps it symbolic.
        return convert_module(torch.export.export(graph, arguments, dynamic_shapes=shapes, strict=True))
    return program
