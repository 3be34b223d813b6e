"""Read pickles and the files of `torch.save` as plain data.

No name in a file is ever imported. The few that a checkpoint needs map to constructors here, and any other gives an
inert `UnknownObject`. Networks become `PickledModule` records; the source code that comes with them is never read.
"""

import io
import math
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from aliasfree.checkpoints.pickle_interpreter import (
    Arguments,
    BoundedReader,
    Global,
    OpaqueObject,
    UnknownObject,
    build_dict,
    decode_bytes,
)
from aliasfree.checkpoints.torch_format import (
    FileInterpreter,
    Storage,
    TensorInterpreter,
    is_sequential_format,
    read_sequential_format,
    read_zip_format,
)
from dnnlib.errors import FormatError, UserError

MAX_PATH_LENGTH = 1000  # Of a module's dotted name, which also bounds the depth of a network.


@dataclass(frozen=True, eq=False)
class PickledModule:
    """A pickled network or layer. `state` is unvalidated: each accessor raises `UserError` if it is malformed."""

    class_name: str
    state: dict[str, Any]
    adopts_children: bool = False  # Whether a child of any class is read as a module.

    def get_attribute(self, name: str, expected_type: Any = object) -> Any:
        if name not in self.state or not isinstance(self.state[name], expected_type):
            raise UserError(f"its {self.class_name!r:.80} has no valid '{name}', so it is damaged or not StyleGAN's")
        return self.state[name]

    def get_children(self) -> dict[str, Any]:
        items = self.get_attribute("_modules", dict).items()
        children = {name: adopt_module(child, self.adopts_children) for name, child in items if child is not None}
        if not all(
            isinstance(name, str) and isinstance(child, PickledModule | UnknownObject)
            for name, child in children.items()
        ):
            raise UserError(f"its {self.class_name!r:.80} has a child that is not a named module")
        return children

    def get_child(self, name: str) -> "PickledModule":
        if not isinstance(self.get_children().get(name), PickledModule):
            raise UserError(f"its {self.class_name!r:.80} has no '{name}', so it is not one of StyleGAN's")
        return self.get_children()[name]

    def get_modules(self) -> dict[str, Any]:
        """Every module in the tree, under the name that `named_modules` would give it."""
        modules: dict[str, Any] = {}
        pending, visited_ids = [("", self)], set()
        while pending:
            path, module = pending.pop()
            if id(module.state) in visited_ids or path in modules:
                raise UserError(f"its module {path} occurs twice in one network")
            if len(path) > MAX_PATH_LENGTH:
                raise UserError(f"the name of its module {path:.40}... has over {MAX_PATH_LENGTH} characters")
            modules[path] = module
            if isinstance(module, PickledModule):
                visited_ids.add(id(module.state))
                pending += [(f"{path}.{name}".lstrip("."), child) for name, child in module.get_children().items()]
        return modules

    def get_tensors(self, *, state_dict_only: bool = False) -> dict[str, Tensor]:
        """Every tensor in the tree, under the name that `state_dict` would give it. Frozen weights are buffers."""
        tensors = {}
        for path, module in self.get_modules().items():
            if not isinstance(module, PickledModule):
                raise UserError(f"its module {path} is a {module.path!r:.80}, which cannot be reproduced")
            values = module.get_attribute("_parameters", dict) | module.get_attribute("_buffers", dict)
            omitted = module.get_attribute("_non_persistent_buffers_set", set) if state_dict_only else ()
            for name, value in (values if state_dict_only else module.state | values).items():
                if isinstance(value, Tensor) and name not in omitted:
                    tensors[f"{path}.{name}".lstrip(".")] = value
        return tensors


def adopt_module(value: Any, is_any_class: bool = False) -> Any:
    """Return a `PickledModule` for a module of a known class or of `persistent_class`, and otherwise `value`.

    In a script's own `pickle.load`, PyTorch's modules are real objects.
    """
    if isinstance(value, nn.Module):
        value = UnknownObject(f"{type(value).__module__}.{type(value).__name__}", set(), vars(value))
    if not (isinstance(value, UnknownObject) and isinstance(value.state, dict)):
        return value
    if is_any_class or "_init_kwargs" in value.state or value.path == "torch.nn.modules.sparse.Embedding":
        return PickledModule(value.path.rpartition(".")[2], value.state, is_any_class)
    return value


def convert_array(value: Any) -> Tensor:
    """A NumPy array or scalar of numbers, as float32."""
    match value:
        case int() | float():
            return torch.tensor(value, dtype=torch.float32)
        case OpaqueObject(state=(_, tuple(shape), dtype, is_fortran, _)):
            order = "F" if is_fortran is True else "C"
        case OpaqueObject(state=None, arguments=(_, dtype, tuple(shape), "C" | "F" as order)):
            pass
        case _:
            raise UserError("an array in it is damaged")
    match dtype:
        case OpaqueObject(arguments=("f2" | "f4" | "f8" | "i4" | "i8" as code, *_), state=(_, "<", *_)):
            data, is_valid = (
                value.get_bytes(),
                len(shape) <= 8 and all(type(size) is int and size > 0 for size in shape),
            )
            if is_valid and math.prod(shape) * int(code[1]) == len(data):
                array = np.frombuffer(data, f"<{code}").reshape(shape[::-1] if order == "F" else shape)
                return torch.tensor(array.T if order == "F" else array, dtype=torch.float32)
    raise UserError("an array in it is damaged, or has an unsupported type")


def build_module(arguments: Arguments) -> PickledModule:
    match arguments:
        case ({"class_name": str(class_name), "state": dict(state)},):
            return PickledModule(class_name, state)
    raise FormatError("a network has no class name or no state")


def _build_scalar(arguments: Arguments) -> Any:
    match arguments:
        case (OpaqueObject(arguments=(str(code), *_)), data) if re.fullmatch(r"b1|[iu][1248]|f[248]", code):
            if len(data := decode_bytes(data)) != int(code[1]):
                raise FormatError(f"a NumPy scalar of dtype {code} has {len(data)} bytes")
            return np.frombuffer(data, code).item()
    return OpaqueObject()


def _build_storage(arguments: Arguments) -> Storage:
    match arguments:
        case (bytes(data),) if isinstance(storage := read_sequential_format(io.BytesIO(data)), Storage):
            return storage
    raise FormatError("invalid pickled storage")


# No valid checkpoint references these globals, so they are reported. Safety does not depend on this list.
_UNSAFE_GLOBALS = re.compile(
    r"(os|posix|nt|subprocess|sys|shutil|socket|runpy|importlib)\..*|.*\.(eval|exec|open|__import__)"
)


class _CheckpointInterpreter(TensorInterpreter):
    def __init__(self, file_size: int) -> None:
        super().__init__(file_size)
        self.constructors |= {
            "dnnlib.util.EasyDict": build_dict,
            "numpy.dtype": OpaqueObject,
            "numpy.ndarray": OpaqueObject,
            "numpy.core.multiarray._reconstruct": OpaqueObject,
            "numpy.core.multiarray.scalar": _build_scalar,
            "numpy.core.numeric._frombuffer": OpaqueObject,
            "torch.storage._load_from_bytes": _build_storage,
            "torch_utils.persistence._reconstruct_persistent_obj": build_module,
        }

    def resolve_global(self, module: str, name: str) -> Global:
        path = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if _UNSAFE_GLOBALS.fullmatch(path):
            raise UserError(
                f"it asks to run {path!r:.80}, and code from a file is never run. Use an unmodified StyleGAN file"
            )
        return Global(path)


class _CheckpointFileInterpreter(_CheckpointInterpreter, FileInterpreter):
    """Reads the files of `torch.save`."""


def read_contents(file: BinaryIO) -> Any:
    """Read a pickle or a file of `torch.save`. A truncated or malformed one raises `FormatError`."""
    header = file.read(32)
    file.seek(0)
    if header.startswith(b"PK"):
        return read_zip_format(file, _CheckpointFileInterpreter)
    return read_sequential_format(file, _CheckpointFileInterpreter) if is_sequential_format(header) else unpickle(file)


def unpickle(file: BinaryIO) -> Any:
    """Read one pickle from a seekable file. A truncated or malformed one raises `FormatError`."""
    reader = BoundedReader(file)
    return _CheckpointInterpreter(reader.count_remaining()).load_pickle(reader)
