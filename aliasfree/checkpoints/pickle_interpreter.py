"""A pickle interpreter that builds plain data and never imports or calls a name from the file.

`pickle.Unpickler` allocates whatever a length or a memo index states, and calls methods of the objects it has built.
It also raises the same exception types for invalid input as for a bug. Here invalid input raises `FormatError` only.
"""

import io
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from dnnlib.errors import FormatError

# The tensors and strings built from a file take at most MAX_EXPANSION times its size, plus EXTRA_BYTES.
MAX_EXPANSION, EXTRA_BYTES = 16, 1 << 20
MAX_INTEGER_BITS = 512
MAX_OPCODES = 1 << 21  # A one-byte opcode can allocate over 200 bytes.

Arguments = tuple[Any, ...]

_LITERAL_TYPES = {"int", "int_or_bool", "float", "str", "bytes", "bytes_or_str", "bytearray"}
_LITERAL_OPCODES = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and opcode.stack_after and opcode.stack_after[0].name in _LITERAL_TYPES
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY_CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}


@dataclass(frozen=True)
class Global:
    """A reference to a class, function or constant, as `module.name`."""

    path: str


@dataclass(eq=False)
class UnknownObject:
    """The result of calling an unknown global. Its arguments and items are discarded."""

    path: str
    global_paths: set[str]  # Every global that the pickle references.
    state: Any = field(default=None, repr=False)


class OpaqueObject:
    """An object that is kept as its constructor's arguments and its state, such as a NumPy array or dtype."""

    def __init__(self, arguments: Arguments = ()) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __repr__(self) -> str:
        return "<object>"

    def get_bytes(self) -> bytes:
        """Return the buffer of a NumPy array."""
        match self.state, self.arguments:
            case ((_, _, _, _, data), _) | (None, (data, *_)):
                return decode_bytes(data)
        raise FormatError("a NumPy array has no data")


class BoundedReader:
    """Reads a seekable file. No read allocates more than the file's remaining bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, start = file, file.tell()
        self.end = file.seek(0, io.SEEK_END)
        file.seek(start)

    def count_remaining(self) -> int:
        return self.end - self.file.tell()

    def read(self, size: int) -> bytes:
        return self.file.read(size if size <= io.DEFAULT_BUFFER_SIZE else min(size, self.count_remaining()))

    def readline(self) -> bytes:
        return self.file.readline()


class Interpreter:
    """Runs the pickles in one file. Subclasses extend `constructors`, `resolve_global` and `load_persistent`."""

    def __init__(self, file_size: int) -> None:
        self.constructors: dict[str, Callable[[Arguments], Any]] = {
            "_codecs.encode": _build_bytes,
            "__builtin__.set": _build_set,
            "builtins.set": _build_set,
            "collections.OrderedDict": build_dict,
        }
        self._available_bytes = MAX_EXPANSION * file_size + EXTRA_BYTES
        self._global_paths: set[str] = set()
        self._frames: list[list[Any]] = [[]]  # The stack, split at each MARK.
        self._memo: dict[int, Any] = {}

    def resolve_global(self, module: str, name: str) -> Global:
        return Global(f"{module}.{name}")

    def load_persistent(self, identifier: Any) -> Any:
        raise FormatError("unexpected persistent ID")

    def reserve_bytes(self, byte_count: int) -> None:
        self._available_bytes -= byte_count
        if self._available_bytes < 0:
            raise FormatError(f"the contents are over {MAX_EXPANSION} times the file's size")

    def load_pickle(self, reader: BoundedReader) -> Any:
        """Return the next pickle's value, and leave `reader` after its STOP opcode."""
        self._frames, self._memo = [[]], {}
        for index, (name, argument) in enumerate(read_opcodes(reader)):
            if index == MAX_OPCODES:
                raise FormatError(f"the pickle has over {MAX_OPCODES} opcodes")
            self._execute_opcode(name, argument)
        return self._pop_values(1)[0]

    def _execute_opcode(self, name: str, argument: Any) -> None:
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._frames.append([])
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._peek_value()
            case "POP" if self._frames[-1]:
                self._pop_values(1)
            case "POP" | "POP_MARK":
                self._pop_frame()
            case "APPEND" | "APPENDS":
                self._add_items(list, self._pop_values(1) if name == "APPEND" else self._pop_frame())
            case "SETITEM" | "SETITEMS":
                self._add_items(dict, self._pop_values(2) if name == "SETITEM" else self._pop_frame())
            case "ADDITEMS":
                self._add_items(set, self._pop_frame())
            case "BUILD":
                (state,) = self._pop_values(1)
                if isinstance(target := self._peek_value(), OpaqueObject | UnknownObject):
                    target.state = state
                elif not isinstance(target, dict):
                    raise FormatError(f"state for a {type(target).__name__}")
            case _:
                value = self._build_value(name, argument)
                self._frames[-1].append(value)

    def _build_value(self, name: str, argument: Any) -> Any:
        if name in _LITERAL_OPCODES:
            if isinstance(argument, int) and argument.bit_length() > MAX_INTEGER_BITS:
                raise FormatError(f"an integer has over {MAX_INTEGER_BITS} bits")
            return argument
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _EMPTY_CONTAINERS:
            return _EMPTY_CONTAINERS[name]()
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                if argument not in self._memo:
                    raise FormatError("undefined memo index")
                return self._memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop_values(int(name[-1])))
            case "TUPLE":
                return tuple(self._pop_frame())
            case "LIST":
                return self._pop_frame()
            case "DICT":
                return _pair_items(self._pop_frame())
            case "FROZENSET":
                return frozenset(map(_check_key, self._pop_frame()))
            case "GLOBAL":
                return self._load_global(*argument.partition(" ")[::2])
            case "STACK_GLOBAL":
                return self._load_global(*self._pop_values(2))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return self._call_constructor(*self._pop_values(3 if name == "NEWOBJ_EX" else 2)[:2])
            case "BINPERSID":
                return self.load_persistent(*self._pop_values(1))
        raise FormatError(f"unsupported opcode {name}")

    def _load_global(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise FormatError("a global's name is not a string")
        self.reserve_bytes(len(module) + len(name))
        reference = self.resolve_global(module, name)
        self._global_paths.add(reference.path)
        return reference

    def _call_constructor(self, function: Any, arguments: Any) -> Any:
        if not (isinstance(function, Global | UnknownObject) and isinstance(arguments, tuple)):
            raise FormatError(f"a call of a {type(function).__name__} with a {type(arguments).__name__}")
        if function.path not in self.constructors:
            return UnknownObject(function.path, self._global_paths)
        # A constructor may copy its first argument, and the memo can pass the same one any number of times.
        if arguments and isinstance(arguments[0], str | bytes | list):
            self.reserve_bytes(len(arguments[0]) * (8 if isinstance(arguments[0], list) else 1))
        return self.constructors[function.path](arguments)

    def _add_items(self, container_type: type, items: list[Any]) -> None:
        target = self._peek_value()
        if isinstance(target, UnknownObject):
            return
        if not isinstance(target, list | dict | set) or not isinstance(target, container_type):
            raise FormatError(f"{container_type.__name__} items for a {type(target).__name__}")
        if isinstance(target, list):
            target.extend(items)
        else:
            target.update(_pair_items(items) if isinstance(target, dict) else map(_check_key, items))

    def _peek_value(self) -> Any:
        if not self._frames[-1]:
            raise FormatError("stack underflow")
        return self._frames[-1][-1]

    def _pop_values(self, count: int) -> list[Any]:
        frame = self._frames[-1]
        if len(frame) < count:
            raise FormatError("stack underflow")
        values, frame[-count:] = frame[-count:], []
        return values

    def _pop_frame(self) -> list[Any]:
        if len(self._frames) == 1:
            raise FormatError("missing MARK opcode")
        return self._frames.pop()


def decode_bytes(data: Any) -> bytes:
    """Python 2's byte strings, and `bytes` in protocols before 3, are read as Latin-1 text."""
    if isinstance(data, bytes | bytearray):
        return bytes(data)
    if not isinstance(data, str):
        raise FormatError(f"expected bytes, got a {type(data).__name__}")
    try:
        return data.encode("latin1")
    except UnicodeEncodeError as error:
        raise FormatError("a byte string is not Latin-1") from error


def build_dict(arguments: Arguments) -> dict[Any, Any]:
    """Python 2 passes an `OrderedDict` its items; Python 3 sets them afterwards."""
    match arguments:
        case ():
            return {}
        case (list(pairs),) if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            return {_check_key(key): value for key, value in pairs}
    raise FormatError("invalid arguments for a dict")


def _build_set(arguments: Arguments) -> set[Any]:
    match arguments:
        case (list(items),):
            return set(map(_check_key, items))
    raise FormatError("invalid arguments for a set")


def _build_bytes(arguments: Arguments) -> bytes:
    match arguments:
        case (str(text), "latin1"):
            return decode_bytes(text)
    raise FormatError("invalid arguments for bytes")


def _pair_items(items: list[Any]) -> dict[Any, Any]:
    if len(items) % 2:
        raise FormatError("a dict key has no value")
    return dict(zip(map(_check_key, items[::2]), items[1::2], strict=True))


def _check_key(key: Any) -> Any:
    """Nested keys are rejected, because hashing one can take exponential time or overflow the C stack."""
    for part in key if isinstance(key, tuple | frozenset) else (key,):
        if not isinstance(part, str | bytes | int | float | Global | UnknownObject | OpaqueObject | None):
            raise FormatError(f"a key is or contains a {type(part).__name__}")
    return key


def read_opcodes(reader: BoundedReader) -> Iterator[tuple[str, Any]]:
    try:
        for opcode, argument, _ in pickletools.genops(reader):  # type: ignore[arg-type]
            yield opcode.name, argument
    except ValueError as error:
        raise FormatError("invalid pickle opcode" if reader.count_remaining() else "unexpected end of file") from error
