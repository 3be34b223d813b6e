import json
import shutil
import unicodedata

import pytest

from aliasfree.data import open_dataset
from aliasfree.data.labels import format_class_counts
from aliasfree.data.preparation import find_source, open_for_network, prepare_dataset
from dnnlib import UserError

from support import write_images


def read_labels(directory, manifest, encoding="utf-8"):
    write_images(directory, 2, classes=["café", "b"])
    text = manifest if isinstance(manifest, str) else json.dumps(manifest, ensure_ascii=False)
    (directory / "dataset.json").write_text(text, encoding)
    return open_dataset(directory, labeled=True).labels


def make_manifest(first, second):
    return {"labels": [["b/001.png", first], ["café/000.png", second]]}


@pytest.mark.parametrize(
    ("manifest", "vectors", "names"),
    [
        (make_manifest(1, 0), [[0, 1], [1, 0]], ()),
        (make_manifest(2, 0), [[0, 1], [1, 0]], ("0", "2")),
        (make_manifest(2020, 2019), [[0, 1], [1, 0]], ("2019", "2020")),
        (make_manifest(10**12, 9), [[0, 1], [1, 0]], ("9", "1000000000000")),
        (make_manifest("10", "9"), [[0, 1], [1, 0]], ("9", "10")),
        (make_manifest("2019", "cat"), [[1, 0], [0, 1]], ("2019", "cat")),
        (make_manifest(2, 0) | {"class_names": ["x", "y", "z"]}, [[0, 1], [1, 0]], ("x", "z")),
        (make_manifest("1", 0.0) | {"class_names": ["x", "y"]}, [[0, 1], [1, 0]], ("x", "y")),
        (make_manifest("dog", "cat"), [[0, 1], [1, 0]], ("cat", "dog")),
        (make_manifest([0.5, 1], [2, 3]), [[0.5, 1], [2, 3]], ()),
        ({"labels": {"./b/001.png": 1, unicodedata.normalize("NFD", "café\\000.png"): 0}}, [[0, 1], [1, 0]], ()),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_manifest_labels_are_parsed(manifest, vectors, names, encoding, tmp_path):
    actual = read_labels(tmp_path, manifest, encoding)
    assert (actual.get_vectors([0, 1]).tolist(), actual.class_names) == (vectors, names)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"labels": [["b/001.png", 1]]}, "no label for café/000.png"),
        (make_manifest(1, -1), "café/000.png is -1"),
        (make_manifest(1, 0.5), "café/000.png is 0.5"),
        (make_manifest(1, 10**20), "café/000.png is 100000000000000000000"),
        (make_manifest([1], [1, 2]), "café/000.png.*a list of 1 numbers"),
        (make_manifest(None, 1), "b/001.png is null"),
        ({"labels": [["b/001.png", 1], ["b/001.png", 2]]}, "b/001.png has two different labels"),
        ({"labels": [1, 2]}, "not a file name with a label"),
        ({"label": []}, 'no "labels"'),
        ('{"labels": [],}', "not valid JSON.*line 1"),
        ('{"labels": null, "labels": null}', "occurs twice"),
        (make_manifest(1, 0) | {"class_names": ["x"]}, "each of the 2 classes"),
    ],
)
def test_invalid_manifest_error_names_file_and_cause(manifest, message, tmp_path):
    with pytest.raises(UserError, match=f"dataset.json: .*{message}"):
        read_labels(tmp_path, manifest)


def test_labels_without_images_are_logged(tmp_path, caplog):
    read_labels(tmp_path, {"labels": [*make_manifest(1, 0)["labels"], ["gone.png", 0]]})
    assert "gone.png" in caplog.text


def test_null_labels_override_class_directories(tmp_path):
    with pytest.raises(UserError, match="has no labels"):
        read_labels(tmp_path, {"labels": None})


def test_image_outside_the_class_directories_is_named(tmp_path):
    write_images(write_images(tmp_path, classes="ab"), 1)
    with pytest.raises(UserError, match=r"000\.png is in no subdirectory"):
        open_dataset(tmp_path, labeled=True)


def write_numbered(directory, numbers):
    write_images(directory, len(numbers))
    entries = [[f"{index:03d}.png", number] for index, number in enumerate(numbers)]
    (directory / "dataset.json").write_text(json.dumps({"labels": entries}))
    return directory


def prepare_labels(path, size=None, **options):
    options = {"fallback_size": None, "labeled": True, "keep_alpha": None, "dry": False} | options
    return prepare_dataset(find_source(path), size=size, **options).labels


SPLITS = ["train/cat", "train/dog", "test/cat", "test/dog"]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (SPLITS, "2 classes: cat (2), dog (2)"),
        (["x/seg_train/images/cat", "x/Val2017/images/dog"], "2 classes: cat (2), dog (2)"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "2 classes: cat (2), dog (2)"),
        (["car/red", "train/red"], "2 classes: car (2), train (2)"),
        (["steam_train", "toy_train"], "2 classes: steam_train (2), toy_train (2)"),
        (["10", "9"], "2 classes: 9 (2), 10 (2)"),
    ],
)
def test_directories_define_classes(directories, expected, tmp_path):
    assert format_class_counts(prepare_labels(write_images(tmp_path, 4, classes=directories))) == expected


def test_splits_alone_are_not_classes(tmp_path):
    with pytest.raises(UserError, match="splits"):
        prepare_labels(write_images(tmp_path, 4, classes=["train", "test"]))


@pytest.mark.parametrize("archive_format", [None, "zip", "gztar"])
def test_nested_manifest_is_found(archive_format, tmp_path):
    write_numbered(tmp_path / "data/outer/inner", [0, 1, 2, 0])
    path = shutil.make_archive(tmp_path / "a", archive_format, tmp_path / "data") if archive_format else tmp_path
    assert prepare_labels(path).values.tolist() == [0, 1, 2, 0]


def test_manifests_of_splits_are_merged(tmp_path):
    write_numbered(tmp_path / "test", [2, 1])
    write_numbered(tmp_path / "train", [0, 1])
    assert prepare_labels(tmp_path).values.tolist() == [2, 1, 0, 1]


@pytest.mark.parametrize("size", [None, (8, 8)])
@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_class_without_readable_images_is_dropped(kept_bytes, size, tmp_path):
    damaged = write_images(tmp_path, 3, classes="abc") / "b/001.png"
    damaged.write_bytes(damaged.read_bytes()[:kept_bytes])
    labels = prepare_labels(tmp_path, size)
    assert (labels.values.tolist(), labels.width, labels.class_names) == ([0, 1], 2, ("a", "c"))


@pytest.mark.parametrize("size", [None, (8, 8)])
def test_literal_labels_are_those_of_released_versions(size, tmp_path):
    years = prepare_labels(write_numbered(tmp_path / "years", ["2019", 2020]), size, literal_labels=True)
    assert (years.values.tolist(), years.width, years.class_names) == ([2019, 2020], 2021, ())
    splits = prepare_labels(write_images(tmp_path / "splits", 4, classes=SPLITS), size, literal_labels=True)
    assert (splits.values.tolist(), splits.class_names) == ([0, 0, 1, 1], ("test", "train"))


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [(("dog", "cat"), [1, 0, 1, 0]), (("bird", "cat", "dog"), [1, 2, 1, 2]), (("test", "train"), [0, 0, 1, 1])],
)
def test_labels_are_aligned_with_a_network_by_name(class_names, expected, tmp_path):
    dataset = open_for_network(
        write_images(tmp_path, 4, classes=SPLITS), c_dim=len(class_names), class_names=class_names
    )
    assert (dataset.labels.values.tolist(), dataset.c_dim) == (expected, len(class_names))


def test_numbers_are_indices_for_a_network_without_names(tmp_path):
    assert open_for_network(write_numbered(tmp_path, [4, 1]), c_dim=5).labels.values.tolist() == [4, 1]
    with pytest.raises(UserError, match="has 2 classes and the network 3"):
        open_for_network(tmp_path, c_dim=3)


def test_other_class_names_than_the_networks_are_an_error(tmp_path):
    with pytest.raises(UserError, match="cat, dog against cat, fox"):
        open_for_network(write_images(tmp_path, 4, classes=SPLITS), c_dim=2, class_names=("cat", "fox"))
