import gzip
import io
import json
import pickle
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest

from aliasfree.data import conversion, open_dataset

from support import get_error_line, read_pixels, run_command, write_images


def run_dataset_tool(source, dest, *flags):
    return run_command("dataset-tool", f"--source={source}", f"--dest={dest}", *flags)


@pytest.fixture
def cluttered_directory(tmp_path):
    directory = write_images(tmp_path / "photos", 4, classes=["Katze", "犬"])
    for name in (
        ".DS_Store",
        "Katze/._000.png",
        "__MACOSX/Katze/._002.png",
        "Thumbs.db",
        "犬/@eaDir/001.png",
        "a.txt",
    ):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("junk")
    (directory / "Katze/loop").symlink_to(directory)
    (directory / "Katze/cut.png").write_bytes((directory / "Katze/000.png").read_bytes()[:300])
    return directory


@pytest.mark.parametrize("dest", ["set.zip", "set"])
@pytest.mark.parametrize("zipped", [False, True])
def test_conversion_writes_stylegan3_layout_and_skips_other_files(dest, zipped, cluttered_directory, tmp_path):
    source = shutil.make_archive(cluttered_directory, "zip", tmp_path, "photos") if zipped else cluttered_directory
    (warning,) = run_dataset_tool(source, tmp_path / dest).stderr.splitlines()
    assert "Skipping Katze/cut.png" in warning
    if dest.endswith(".zip"):
        shutil.unpack_archive(tmp_path / dest, tmp_path / "set")
    names = [f"00000/img0000000{index}.png" for index in range(4)]
    manifest = json.loads((tmp_path / "set/dataset.json").read_text())
    assert manifest == {
        "labels": list(map(list, zip(names, [0, 0, 1, 1], strict=True))),
        "class_names": ["Katze", "犬"],
    }
    assert np.array_equal(read_pixels(tmp_path / "set" / names[2]), read_pixels(cluttered_directory / "犬/001.png"))


def test_utf8_zip_names_are_decoded_without_the_flag(tmp_path):
    archive = shutil.make_archive(tmp_path / "a", "zip", write_images(tmp_path / "pics", 2, classes=["b", "xx"]))
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"xx/", "é/".encode()))
    assert open_dataset(archive, labeled=True).labels.class_names == ("b", "é")


def test_resolution_max_images_and_alpha_apply(tmp_path):
    source = write_images(tmp_path / "pics", 5, (30, 50), "RGBA")
    assert "stretched" in run_dataset_tool(source, tmp_path / "a.zip", "--resolution=16x16", "--max-images=3").stderr
    flattened = open_dataset(tmp_path / "a.zip")
    assert not run_dataset_tool(
        source, tmp_path / "a.zip", "--resolution=20x12", "--transform=center-crop", "--alpha=keep", "--overwrite"
    ).stderr
    kept = open_dataset(tmp_path / "a.zip")
    assert [(len(data), data.size, data.channels) for data in (flattened, kept)] == [(3, (16, 16), 3), (5, (12, 20), 4)]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_training_batches_are_converted(protocol, tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (2, 3, 3072), np.uint8)
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        for name, index in (("data_batch_2", 1), ("test_batch", 0), ("data_batch_1", 0)):
            batch = pickle.dumps({b"data": data[index], b"labels": [index, 9, 3]}, protocol)
            info = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            info.size = len(batch)
            archive.addfile(info, io.BytesIO(batch))
    run_dataset_tool(tmp_path / "cifar-10-python.tar.gz", tmp_path / "a.zip")
    actual = open_dataset(tmp_path / "a.zip", labeled=True)
    assert actual.labels.values.tolist() == [0, 3, 2, 1, 3, 2]
    assert actual.labels.class_names == ("airplane", "automobile", "cat", "truck")
    assert np.array_equal(actual.read(4)[1], data[1, 1].reshape(3, 32, 32).transpose(1, 2, 0))


def test_mnist_is_padded_and_labeled(tmp_path):
    images, source = (
        np.random.default_rng(0).integers(0, 256, (2, 28, 28), np.uint8),
        tmp_path / "train-images-idx3-ubyte.gz",
    )
    source.write_bytes(gzip.compress(struct.pack(">4I", 2051, 2, 28, 28) + images.tobytes()))
    assert "train-labels-idx1-ubyte.gz" in get_error_line(
        "dataset-tool", f"--source={source}", f"--dest={tmp_path}/a.zip"
    )
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I2B", 2049, 2, 7, 1)))
    run_dataset_tool(source, tmp_path / "a.zip")
    actual = open_dataset(tmp_path / "a.zip", labeled=True)
    assert actual.labels.values.tolist() == [1, 0] and actual.labels.class_names == ("1", "7")
    assert np.array_equal(actual.read(1)[1][..., 0], np.pad(images[1], 2))


@pytest.mark.parametrize("dest", ["set.zip", "set"])
def test_interrupted_conversion_leaves_no_files(dest, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_build_manifest", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left")))
    get_error_line("dataset-tool", f"--source={write_images(tmp_path / 'pics')}", f"--dest={tmp_path / dest}")
    assert [path.name for path in tmp_path.iterdir()] == ["pics"]


def test_existing_files_are_not_overwritten(tmp_path):
    source = write_images(tmp_path / "pics")
    with zipfile.ZipFile(tmp_path / "mine.zip", "w") as archive:
        archive.writestr("holiday.jpg", "user data")
    for dest, message in (("pics", "is the source"), ("mine.zip", "--overwrite"), ("", "contains it")):
        assert message in get_error_line("dataset-tool", f"--source={source}", f"--dest={tmp_path / dest}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "more/000.png is 24x24"),
        (["--transform=center-crop"], "needs a size"),
        (["--resolution=16", "--alpha=keep"], "--alpha=keep does not apply"),
        (["--zip-encoding=cp932"], "applies only to a zip"),
        (["--resolution=100x100"], "nearest sizes are 96x96"),
        (["--resolution=64x32", "--transform=center-crop-wide"], "None of the images"),
    ],
)
def test_invalid_input_is_rejected(flags, message, tmp_path):
    write_images(write_images(tmp_path / "pics", 2) / "more", 1, (24, 24))
    assert message in get_error_line("dataset-tool", f"--source={tmp_path}/pics", f"--dest={tmp_path}/a.zip", *flags)
    assert not (tmp_path / "a.zip").exists()


@pytest.mark.parametrize("name", ["set.zip", "set"])
def test_another_data_set_is_replaced_only_with_overwrite(name, tmp_path):
    source, dest = write_images(tmp_path / "images"), tmp_path / name
    run_dataset_tool(source, dest)
    run_dataset_tool(source, dest)
    assert "--overwrite" in get_error_line("dataset-tool", f"--source={source}", f"--dest={dest}", "--max-images=2")
    assert len(open_dataset(dest)) == 12
    run_dataset_tool(source, dest, "--max-images=2", "--overwrite")
    assert len(open_dataset(dest)) == 2 and sorted(tmp_path.iterdir()) == [source, dest]


def test_overwrite_never_replaces_the_source_or_an_unrelated_directory(tmp_path):
    images = write_images(tmp_path / "images")
    run_dataset_tool(images, tmp_path / "set.zip")
    run_dataset_tool(images, tmp_path / "set")
    (tmp_path / "alias.zip").symlink_to(tmp_path / "set.zip")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a").symlink_to(tmp_path / "set/00000")
    for source, dest, expected in [
        ("set.zip", "set.zip", "is the source"),
        ("alias.zip", "set.zip", "is the source"),
        ("set/00000", "set", "contains it"),
        ("links", "set", "has links into"),
        ("set.zip", "images", "not a converted data set"),
        ("set.zip", "set.tar.gz", "name of a tar"),
    ]:
        flags = f"--source={tmp_path / source}", f"--dest={tmp_path / dest}", "--overwrite"
        assert expected in get_error_line("dataset-tool", *flags)


def test_max_images_is_a_proportional_and_repeatable_sample(tmp_path):
    source = write_images(tmp_path / "images", 40, classes="aaaaaabbbc")
    for name in ("first", "second"):
        assert "3 classes: a (6), b (3), c (1)" in run_dataset_tool(source, tmp_path / name, "--max-images=10").stdout
    first, second = (
        [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.png"))] for name in ("first", "second")
    )
    assert first == second
    assert "3 classes: a (1), b (1), c (1)" in run_dataset_tool(source, tmp_path / "a.zip", "--max-images=3").stdout
