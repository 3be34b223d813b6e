"""Arbitrary manifests and mutated archives either open or raise `UserError`, within limits on time and memory."""

import io
import json
import logging
import tarfile
import time
import tracemalloc
import zipfile
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from aliasfree.data.identity import compute_content_key
from aliasfree.data.labels import format_class_counts
from aliasfree.data.preparation import find_source, prepare_dataset
from dnnlib import UserError

from support import write_images

MAX_SECONDS, MAX_BYTES = 10, 300 << 20
NAMES = ["000.png", "001.png"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.integers(0, 3).map(str)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)
ENTRIES = st.tuples(*(st.tuples(st.just(name), VALUES | st.integers(0, 2)) for name in NAMES))
MANIFESTS = VALUES | st.fixed_dictionaries({"labels": ENTRIES | VALUES}, optional={"class_names": VALUES})
MUTATIONS = st.lists(st.tuples(st.integers(0, 1 << 16), st.binary(min_size=1, max_size=4)), max_size=4)


def read_within_limits(path, literal=False):
    start_time = time.process_time()
    tracemalloc.start()
    logging.disable(logging.ERROR)
    try:
        with suppress(UserError):
            options = {"size": None, "fallback_size": None, "keep_alpha": None, "dry": True}
            dataset = prepare_dataset(find_source(path), labeled=True, literal_labels=literal, **options)
            assert np.isfinite(dataset.labels.get_vectors(np.arange(len(dataset)))).all()
            format_class_counts(dataset.labels)
            compute_content_key(dataset)
            for index in range(len(dataset)):
                dataset.read(index)
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES and time.process_time() - start_time < MAX_SECONDS
    finally:
        logging.disable(logging.NOTSET)
        tracemalloc.stop()


def mutate_bytes(content, mutations):
    content = bytearray(content)
    for position, replacement in mutations:
        start = position % len(content)
        content[start : start + len(replacement)] = replacement
    return bytes(content)


@cache
def make_archive(kind):
    Image.new("L", (8, 8)).save(image := io.BytesIO(), "PNG")
    members = dict.fromkeys(NAMES, image.getvalue()) | {
        "dataset.json": json.dumps({"labels": {"000.png": 0, "001.png": 1}}).encode()
    }
    file = io.BytesIO()
    if isinstance(kind, int):
        with zipfile.ZipFile(file, "w", kind) as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, kind)
    else:
        with tarfile.open(fileobj=file, mode=f"w:{kind}") as archive:
            for name, content in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("fuzzing"), 2, (8, 8))


@given(MANIFESTS, st.just([]) | MUTATIONS, st.booleans())
def test_mutated_manifest_opens_or_raises_user_error(directory, manifest, mutations, literal):
    (directory / "dataset.json").write_bytes(mutate_bytes(json.dumps(manifest).encode(), mutations))
    read_within_limits(directory, literal)


def test_deeply_nested_manifest_stays_within_limits(directory):
    (directory / "dataset.json").write_text('{"labels": ' + "[" * 200_000 + "]" * 200_000 + "}")
    read_within_limits(directory)


@pytest.mark.parametrize(
    "kind", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, "", "gz", "xz"]
)
@given(mutations=MUTATIONS, length=st.none() | st.integers(0, 4000))
def test_mutated_archive_opens_or_raises_user_error(directory, kind, mutations, length):
    path = directory / ("a.zip" if isinstance(kind, int) else f"a.tar.{kind}".rstrip("."))
    path.write_bytes(mutate_bytes(make_archive(kind), mutations)[:length])
    read_within_limits(path)
