"""The restricted readers, against the output of `torch.save` and `pickle`, and against invalid input."""

import hashlib
import io
import pickle
import pickletools
import struct
import tracemalloc
import warnings
import zipfile
from collections import OrderedDict
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aliasfree import load_snapshot
from aliasfree.checkpoints import torch_format
from aliasfree.checkpoints.foreign import dispatch
from aliasfree.checkpoints.pickle_interpreter import OpaqueObject
from aliasfree.checkpoints.torch_format import read_sequential_format, read_state_dict, read_zip_format
from aliasfree.checkpoints.unpickle import PickledModule, unpickle
from aliasfree.extractors import lpips
from dnnlib.errors import FormatError, UserError

from support import DATA

FORMATS = ["sequential", "zip", "pickle"]
READERS = {"sequential": read_sequential_format, "zip": read_zip_format, "pickle": unpickle}
DTYPES = [*dict.fromkeys(torch_format._STORAGE_DTYPES.values()), *torch_format._UNTYPED_DTYPES.values()]
CHECKPOINT = DATA / "stylegan2-ada-32-cond.pkl"


def serialize_value(value, format_name):
    if format_name == "pickle":
        return pickle.dumps(value, protocol=4)
    if format_name == "safetensors":
        return safetensors.torch.save(value)
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=format_name == "zip")
    return file.getvalue()


def parse_bytes(data, format_name):
    return READERS[format_name](io.BytesIO(data))


def create_state_dict():
    return OrderedDict(weight=torch.arange(6.0).view(2, 3), count=torch.tensor(3), bias=torch.ones(2).half())


def encode_view(count=4, offset=0, shape=(4,), strides=(1,), view=None, keys=("0",)):
    """A sequential file, as PyTorch 0.3 wrote it, of one tensor on a storage that holds 0, 1, 2 and 3."""
    storage = object()

    class View:
        def __reduce__(self):
            return torch._utils._rebuild_tensor, (storage, offset, shape, strides)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "cuda:1", count, view) if value is storage else None

    file = io.BytesIO()
    for value in (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}, View(), list(keys)):
        Pickler(file, protocol=2).dump(value)
    return file.getvalue() + struct.pack("<q4f", 4, 0, 1, 2, 3)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtype_round_trips(dtype, format_name):
    data = torch.randint(2 if dtype == torch.bool else 256, (3, 32), dtype=torch.uint8)
    actual = parse_bytes(serialize_value(data.view(dtype)[1:], format_name), format_name)
    assert actual.dtype == dtype and actual.view(torch.uint8).equal(data[1:])


@pytest.mark.parametrize("format_name", FORMATS)
def test_views_round_trip(format_name):
    base, complex_values = torch.randn(4, 5, 6), torch.randn(3, dtype=torch.complex64)
    expected = {
        "base": base,
        "slice": base[1:, ::2, 3],
        "permuted": base.permute(2, 0, 1),
        "expanded": torch.randn(3).expand(4, 3),
        "scalar": base[3, 4, 5],
        "empty": base[:, :0],
        "empty_storage": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "conjugate": complex_values.conj(),
        "negative": torch.randn(3, dtype=torch.complex64).conj().imag,
    }
    actual = parse_bytes(serialize_value(expected, format_name), format_name)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(actual[name].stride() == tensor.stride() for name, tensor in expected.items() if tensor.numel())
    if format_name != "pickle":  # `pickle` writes a storage once for each tensor.
        actual["base"].zero_()
        assert not actual["slice"].any()


def test_module_state_dict_round_trips(tmp_path):
    expected = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2)).state_dict()
    for format_name in ("sequential", "zip", "safetensors"):
        (tmp_path / format_name).write_bytes(serialize_value(expected, format_name))
        torch.testing.assert_close(read_state_dict(tmp_path / format_name), expected, rtol=0, atol=0)


def test_python_2_file_from_gpu_loads():
    """The digest is of the tensors that `torch.load` of PyTorch 2.11 returns."""
    weights = lpips.read_channel_weights(lpips.get_weights_path())
    digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights)).hexdigest()
    assert digest == "9153a2043dccf3b525d4f13db916e93ef040548ea923b6f2100de5ebac141a78"


def test_storage_view_applies_its_offset():
    assert parse_bytes(encode_view(offset=1, shape=(2,), view=("1", 1, 3)), "sequential").tolist() == [2, 3]


PLAIN_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(min_size=1),
    lambda values: (
        st.lists(values) | st.lists(values).map(tuple) | st.dictionaries(st.text(), values) | st.sets(st.integers())
    ),
    max_leaves=10,
)


@settings(max_examples=100)
@given(PLAIN_VALUES, st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_plain_data_round_trips(value, protocol):
    assert parse_bytes(pickle.dumps([value, value], protocol), "pickle") == [value, value]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_numpy_values_round_trip(protocol):
    values = [np.arange(250, 256, dtype=np.uint8), np.float32(0.5), np.int64(-3), np.True_]
    array, *scalars = parse_bytes(pickle.dumps(values, protocol), "pickle")
    assert array.get_bytes() == values[0].tobytes() and scalars == [0.5, -3, True]


@pytest.mark.parametrize(
    "data",
    [
        encode_view(count=1 << 40),
        encode_view(count=-1),
        encode_view(count=3, shape=(3,)),
        encode_view(shape=(1 << 40,), strides=(0,)),
        encode_view(shape=(0, 1 << 40, 1 << 40), strides=(1, 1, 1)),
        encode_view(offset=1),
        encode_view(strides=(-1,)),
        encode_view(strides=()),
        encode_view(view=("1", 2, 4)),
        encode_view(keys=()),
        encode_view(keys=("0", "0")),
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 32),
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 32),
        b"\x80\x04\x95" + struct.pack("<Q", 1 << 32),
        b"\x80\x02Nr" + struct.pack("<I", 1 << 28),
    ],
    ids=lambda data: "",
)
def test_invalid_size_is_rejected_without_allocation(data, tmp_path):
    (tmp_path / "file").write_bytes(data)
    tracemalloc.start()
    try:
        spy = mock.patch("torch.empty", wraps=torch.empty)
        with spy as allocate, (tmp_path / "file").open("rb") as file, pytest.raises(FormatError):
            read_sequential_format(file)
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()
    assert all(np.prod(call.args[0]) <= 16 for call in allocate.call_args_list)


def test_highly_compressed_member_is_rejected():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 23))
    with pytest.raises(FormatError, match="times the file's size"):
        parse_bytes(file.getvalue(), "zip")


@pytest.mark.parametrize("format_name", ["sequential", "zip"])
def test_state_dict_never_runs_code(format_name, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    (tmp_path / "file").write_bytes(serialize_value({"weight": Payload()}, format_name))
    with pytest.raises(FormatError, match="dict of tensors"):
        read_state_dict(tmp_path / "file")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_truncation_raises_format_error(format_name):
    data = serialize_value(create_state_dict(), format_name)
    for length in range(len(data)):
        with pytest.raises(FormatError):
            parse_bytes(data[:length], format_name)


def corrupt_bytes(data, offsets, random):
    data = bytearray(data)
    for offset in random.choices(offsets, k=random.randint(1, 3)):
        data[offset] = random.choice([data[offset] ^ 1 << random.randrange(8), random.randrange(256)])
    return bytes(data)


@pytest.mark.parametrize("format_name", [*FORMATS, "safetensors"])
@settings(max_examples=400)
@given(random=st.randoms(use_true_random=True))
def test_corruption_loads_or_raises_format_error(format_name, tmp_path_factory, random):
    data = serialize_value(create_state_dict(), format_name)
    path = tmp_path_factory.getbasetemp() / f"corrupt-{format_name}"
    path.write_bytes(corrupt_bytes(data, range(len(data)), random))
    with suppress(FormatError), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        unpickle(file) if format_name == "pickle" else read_state_dict(path)


@pytest.fixture(scope="module")
def structure_offsets():
    """The offsets of the checkpoint's opcodes and of their first argument bytes, which excludes the tensors' data."""
    return [offset + step for _, _, offset in pickletools.genops(CHECKPOINT.read_bytes()) for step in (0, 1)][:-1]


@settings(max_examples=60)
@given(random=st.randoms(use_true_random=True))
def test_corrupt_checkpoint_loads_or_raises_user_error(structure_offsets, tmp_path_factory, random):
    path = tmp_path_factory.getbasetemp() / "corrupt.pkl"
    path.write_bytes(corrupt_bytes(CHECKPOINT.read_bytes(), structure_offsets, random))
    with suppress(UserError), warnings.catch_warnings(action="ignore"):
        load_snapshot(path)


@pytest.mark.parametrize("name", ["stylegan2-ada-32-cond", "stylegan3-t-32-gray-cond-freezed"])
def test_malformed_network_loads_or_raises_user_error(name):
    contents = parse_bytes((DATA / f"{name}.pkl").read_bytes(), "pickle")
    states = [part.state for key in ("G_ema", "D") for part in contents[key].get_modules().values()]
    nested = [value for state in states for value in state.values() if isinstance(value, dict)]
    entries = [(mapping, key) for mapping in (contents, *states, *nested) for key in mapping]
    replacements = [
        None,
        -1,
        0,
        2.5,
        "text",
        [],
        [[1]],
        {},
        {1: 2},
        torch.ones(2),
        OpaqueObject(),
        PickledModule("Generator", {}),
    ]

    @settings(max_examples=100)
    @given(st.randoms(use_true_random=True))
    def check_mutation(random):
        mapping, key = random.choice(entries)
        with mock.patch.dict(mapping, {key: random.choice(replacements)}), suppress(UserError):
            if random.random() < 0.2:
                del mapping[key]
            dispatch.build_snapshot(contents)

    check_mutation()


@pytest.mark.parametrize("error_type", [AttributeError, KeyError, RuntimeError, TypeError, ValueError])
@pytest.mark.parametrize(
    "target",
    [
        "torch.Tensor.as_strided",
        "aliasfree.checkpoints.foreign.nvidia.Generator",
        "aliasfree.checkpoints.foreign.nvidia.Discriminator",
    ],
)
def test_internal_error_is_not_reported_as_damaged_checkpoint(target, error_type):
    with mock.patch(target, side_effect=error_type("internal")), pytest.raises(error_type) as raised:
        load_snapshot(CHECKPOINT)
    assert type(raised.value) is error_type
