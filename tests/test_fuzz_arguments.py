"""Seeded fuzzing of the argument parsers and the latent file reader, under caps on time and memory.

FUZZ_EXAMPLES sets the number of examples for a longer run.
"""

import io
import os
import time
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import click
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aliasfree.conditioning import resolve_label
from aliasfree.latents import read_latents
from aliasfree_cli import options
from dnnlib import UserError

fuzz_settings = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))
GENERATOR = SimpleNamespace(num_ws=3, w_dim=4)
MAX_SECONDS = 5

tokens = st.sampled_from(
    [*"0179-,x. e_+[]~/\0\n\u0663\u00b2", "9" * 5000, "4294967295", "nan", "inf", ".npz", "\ud800"]
)
arguments = st.lists(tokens, max_size=8).map("".join)
shapes = st.lists(st.sampled_from([-1, 0, 1, 3, 4, 10**6, 2**31, 2**63, 10**30]), max_size=4).map(tuple)
dtypes = st.sampled_from(["<f4", ">f8", "<f2", "<f16", "|i1", "|O", "<U9", "|V0", "<c8", "(9,)f4", [("a", "<f4")], 7])
mutations = st.lists(st.tuples(st.integers(0, 500), st.integers(0, 2), st.binary(max_size=4)), max_size=3)


@contextmanager
def limit_resources(max_bytes):
    start = time.process_time()
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_bytes and time.process_time() - start < MAX_SECONDS
    finally:
        tracemalloc.stop()


def apply_mutations(content, edits):
    for position, removed_count, inserted in edits:
        position %= len(content) + 1
        content = content[:position] + inserted + content[position + removed_count :]
    return content


@fuzz_settings
@given(arguments)
def test_argument_parsers_raise_only_usage_errors(text):
    with pytest.MonkeyPatch.context() as patch, limit_resources(20e6):
        patch.setattr(options, "MAX_IMAGES", 10_000)
        for parse in (
            options.parse_seeds,
            options.parse_sources,
            options.parse_grid,
            options.parse_translation,
            options.parse_truncation,
        ):
            with suppress(click.BadParameter):
                click.types.convert_type(parse)(text)
        for c_dim, class_names, vector_labels in ((1, (), False), (2, ("1", "a"), False), (2, (), True)):
            with suppress(UserError):
                resolve_label(text, c_dim, class_names, vector_labels)


@fuzz_settings
@given(
    st.just((2, 3, 4)) | shapes,
    st.just("<f4") | dtypes,
    st.sampled_from([None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2]),
    mutations,
    mutations,
)
def test_latent_reader_raises_only_user_errors(tmp_path_factory, shape, dtype, compression, array_edits, zip_edits):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    content = apply_mutations(file.getvalue() + np.ones(24, "<f4").tobytes(), array_edits)
    if compression is not None:
        with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
            archive.writestr("w.npy", content)
        content = apply_mutations(file.getvalue(), zip_edits)
    (path := tmp_path_factory.getbasetemp() / "fuzzed-latents.npz").write_bytes(content)
    with limit_resources(20e6), suppress(UserError):
        ws = read_latents(path, GENERATOR)
        assert ws.shape[1:] == (3, 4) and ws.isfinite().all()
