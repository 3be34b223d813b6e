"""Archives, what counts as data, data that changes, and data set keys."""

import errno
import os
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aliasfree.data import DataUnavailableError, archive, base, conversion, convert_dataset, open_dataset, scan_cache
from aliasfree.data.directory import DirectorySource
from aliasfree.data.errors import UnreadableImage
from aliasfree.data.identity import compute_content_key, compute_v2_key
from aliasfree.data.preparation import open_for_network
from aliasfree.images import save_contact_sheet
from dnnlib import UserError

from support import read_pixels, write_images


@pytest.fixture(autouse=True)
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(base, "RETRY_DELAYS", (0, 0))


def make_archive(directory, archive_format):
    return Path(shutil.make_archive(directory, archive_format, directory)) if archive_format else directory


def write_bitmaps(directory, levels, side=16):
    """Files of equal size, each of one gray level, in two classes."""
    for index, level in enumerate(levels):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (side, side), level).save(directory / "ab"[index % 2] / f"{index}.bmp")
    return directory


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "bztar", "xztar"])
def test_tar_links_are_resolved(archive_format, tmp_path):
    directory = write_images(tmp_path / "images", 2, classes="ab")
    (directory / "b/hard.png").hardlink_to(directory / "a/000.png")
    (directory / "b/soft.png").symlink_to("../a/000.png")
    dataset = open_dataset(make_archive(directory, archive_format), labeled=True)
    assert dataset.labels.values.tolist() == [0, 1, 1, 1]
    assert all(
        np.array_equal(dataset.read(row)[1], read_pixels(directory / name)) for row, name in enumerate(dataset.names)
    )


@pytest.mark.parametrize("extra_bytes", [0, 100, 600])
def test_truncated_tar_is_refused(extra_bytes, tmp_path):
    path = make_archive(write_images(tmp_path / "images"), "tar")
    with tarfile.open(path) as file:
        length = file.getmembers()[5].offset + extra_bytes
    os.truncate(path, length)
    with pytest.raises(UserError, match="complete archive"):
        open_dataset(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, 9])
def test_zip_compression_method_is_supported(method, tmp_path):
    image, path = write_images(tmp_path / "images", 1, (64, 64)) / "000.png", tmp_path / "a.zip"
    content = image.read_bytes()
    with zipfile.ZipFile(path, "w") as file:
        if method == 9:  # Deflate64: store the compressed bytes, and correct the central directory.
            deflater = pytest.importorskip("inflate64").Deflater()
            file.writestr("a.png", deflater.deflate(content) + deflater.flush())
            (info,) = file.infolist()
            info.compress_type, info.file_size, info.CRC = method, len(content), zlib.crc32(content)
        else:
            file.writestr("a.png", content, method)
    assert np.array_equal(open_dataset(path).read(0)[1], read_pixels(image))


def test_legacy_code_page_requires_zip_encoding(tmp_path):
    path = make_archive(write_images(tmp_path / "images", 3, classes=["AAAAAA", "BBBBBBBB", "CCCC"]), "zip")
    content = path.read_bytes()
    for placeholder, name in ((b"AAAAAA/", "ソファ/"), (b"BBBBBBBB/", "ソックス/"), (b"CCCC/", "机上/")):
        content = content.replace(placeholder, name.encode("cp932"))
    path.write_bytes(content)
    assert len(open_dataset(path)) == 3
    with pytest.raises(UserError, match=r"not UTF-8.*`zip_encoding`"):
        open_dataset(path, labeled=True)
    convert_dataset(path, tmp_path / "a.zip", zip_encoding="cp932")
    assert open_dataset(tmp_path / "a.zip", labeled=True).labels.class_names == ("ソックス", "ソファ", "机上")


@pytest.mark.parametrize("archive_format", ["zip", "bztar"])
def test_archive_bomb_is_refused(archive_format, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "UNLIMITED_RATIO_BYTES", 1 << 20)
    (write_images(tmp_path / "images", 1) / "zeros.png").write_bytes(bytes(4 << 20))
    with pytest.raises(UserError, match="500 times its size"):
        open_dataset(make_archive(tmp_path / "images", archive_format))


def test_huge_tar_header_record_is_refused(tmp_path):
    info = tarfile.TarInfo("a")
    info.type, info.size = tarfile.GNUTYPE_LONGNAME, 1 << 32
    (tmp_path / "a.tar").write_bytes(info.tobuf())
    with pytest.raises(UserError, match="4,294,967,296 bytes"):
        open_dataset(tmp_path / "a.tar")


@pytest.mark.parametrize("archive_format", [None, "zip", "tar"])
def test_run_directories_and_contact_sheets_are_not_data(archive_format, tmp_path, caplog):
    caplog.set_level("INFO")
    directory = write_images(tmp_path / "images", 4, classes="ab")
    (write_images(directory / "runs/00000", 2) / "training_options.json").write_text("{}")
    save_contact_sheet(np.zeros((16, 16, 3), np.uint8), directory / "renamed.png")
    for name, side in (("grid.png", 32), ("a/fakes000004.png", 64), ("b/mix.png", 16)):
        Image.new("RGB", (side, side)).save(directory / name)
    (directory / "a/scan.dcm").touch()
    dataset = open_dataset(make_archive(directory, archive_format), labeled=True)
    assert dataset.names == ["a/000.png", "a/002.png", "b/001.png", "b/003.png", "b/mix.png"]
    assert "contact sheets: a/fakes000004.png, grid.png, renamed.png" in caplog.text and "a/scan.dcm" in caplog.text


@pytest.mark.parametrize(
    ("archive_format", "change"),
    [
        (None, "delete"),
        (None, "rewrite"),
        *((kind, change) for kind in ("zip", "tar") for change in ("delete", "truncate", "rewrite")),
    ],
)
def test_changed_data_is_unavailable(archive_format, change, tmp_path):
    path = make_archive(write_bitmaps(tmp_path / "images", [1, 2, 3, 4]), archive_format)
    changed = path if archive_format else path / "b/3.bmp"
    os.utime(changed, (0, 0))
    dataset = open_dataset(path)
    if change == "rewrite":
        make_archive(write_bitmaps(tmp_path / "images", [5, 6, 7, 8]), archive_format)
    else:
        os.truncate(changed, 100) if change == "truncate" else changed.unlink()
    for read in (dataset.read, dataset.try_read):
        with pytest.raises(DataUnavailableError, match=r"b/3\.bmp"):
            read(3)


@pytest.mark.parametrize("archive_format", [None, "zip"])
def test_new_timestamp_alone_is_no_change(archive_format, tmp_path):
    path = make_archive(write_bitmaps(tmp_path / "images", [1, 2]), archive_format)
    compute_content_key(dataset := open_dataset(path))
    os.utime(path if archive_format else path / "a/0.bmp", (0, 0))
    assert dataset.read(0)[1].max() == 1


def test_io_errors_are_retried_and_then_raised(tmp_path, monkeypatch):
    dataset = open_dataset(write_bitmaps(tmp_path, [1, 2]))
    open_file, failures = dataset.source.open_file, [OSError(errno.EIO, "Input/output error")] * 5

    def open_unreliably(filename):
        if failures:
            raise failures.pop()
        return open_file(filename)

    monkeypatch.setattr(dataset.source, "open_file", open_unreliably)
    with pytest.raises(DataUnavailableError, match="Input/output error"):
        dataset.read(0)
    assert dataset.read(0)[0] == 0


def test_substitutes_for_damaged_images_are_spread_and_repeatable(tmp_path):
    for path in sorted(write_images(tmp_path, 60).iterdir())[:30]:
        os.truncate(path, 200)
    (tmp_path / "dangling.png").symlink_to("absent")
    first, second = open_dataset(tmp_path), open_dataset(tmp_path)
    substitutes = [first.read(index)[0] for index in range(30)]
    assert substitutes == [second.read(index)[0] for index in reversed(range(30))][::-1]
    assert min(substitutes) >= 30 and max(Counter(substitutes).values()) <= 5


def test_repaired_image_invalidates_the_converted_copy(tmp_path):
    path = write_images(tmp_path, 3) / "001.png"
    content, status = path.read_bytes(), path.stat()
    path.write_bytes(content[:100].ljust(len(content), b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_for_network(tmp_path, (8, 8)).list_original_names() == ["000.png", "002.png"]
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(open_for_network(tmp_path, (8, 8))) == 3


def test_newly_decodable_image_invalidates_the_converted_copy(tmp_path, monkeypatch):
    read_image = conversion.decoding.read_image

    def fail_to_encode(source, name, process, **options):
        if name == "001.png" and not options:
            raise UnreadableImage(name)
        return read_image(source, name, process, **options)

    with monkeypatch.context() as patch:
        patch.setattr(conversion.decoding, "read_image", fail_to_encode)
        assert len(open_for_network(write_images(tmp_path, 3), (8, 8))) == 2
    assert len(open_for_network(tmp_path, (8, 8))) == 3


def test_converted_copy_survives_pruning_and_is_rebuilt_if_truncated(tmp_path):
    os.truncate(open_for_network(write_bitmaps(tmp_path, [7, 9]), (8, 8)).source.path, 50)
    dataset = open_for_network(tmp_path, (8, 8))
    dataset.source.path.unlink()
    assert dataset.read(1)[1].max() == 9


@pytest.mark.parametrize("size", [None, (8, 8)])
def test_content_key_depends_on_contents_only(size, tmp_path):
    def compute_key(path, c_dim=2, dry=False):
        return compute_content_key(open_for_network(path, size, c_dim=c_dim, dry=dry))

    directory = write_bitmaps(tmp_path / "images", [1, 2, 3, 4])
    os.truncate(directory / "b/3.bmp", 1100)  # Its header is intact, so only a conversion skips it.
    expected = compute_key(directory)
    copy = shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copy)
    assert {compute_key(path) for path in (copy, make_archive(copy, "zip"), make_archive(copy, "gztar"))} == {expected}
    assert compute_key(directory, dry=True) == expected != compute_key(directory, c_dim=0)
    assert compute_key(write_bitmaps(copy, [5])) != expected


def test_cached_checksums_are_reused_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(scan_cache, "MIN_AGE_NS", 0)
    expected = compute_content_key(open_dataset(write_bitmaps(tmp_path, [1, 2])))
    with monkeypatch.context() as patch:
        patch.setattr(DirectorySource, "compute_file_checksum", None)
        assert compute_content_key(open_dataset(tmp_path)) == expected
    status = (path := tmp_path / "a/0.bmp").stat()
    write_bitmaps(tmp_path, [3])
    while path.stat().st_ctime_ns == status.st_ctime_ns or path.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_content_key(open_dataset(tmp_path)) != expected


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_cached_member_index_is_reused_until_the_archive_changes(archive_format, tmp_path, monkeypatch):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_FILES", 0)
    monkeypatch.setattr(scan_cache, "MIN_AGE_NS", 0)
    path = make_archive(write_bitmaps(tmp_path / "images", [1, 2, 3]), archive_format)
    first = open_dataset(path, labeled=True)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "infolist", None)
        patch.setattr(tarfile.TarFile, "__iter__", None)
        second = open_dataset(path, labeled=True)
    assert [second.read(index)[1].max() for index in range(3)] == [1, 3, 2]
    assert (second.names, compute_content_key(second)) == (first.names, compute_content_key(first))
    make_archive(write_bitmaps(tmp_path / "images", [5, 6, 7, 8]), archive_format)
    assert [open_dataset(path).read(index)[1].max() for index in range(4)] == [5, 7, 6, 8]


@pytest.mark.parametrize("archive_format", [None, "zip"])
@pytest.mark.parametrize(
    ("size", "c_dim", "expected"),
    [(None, 0, "45fe2d3eeb155b21"), (None, 2, "2d265b07af86d9f2"), ((8, 8), 2, "0a2a460f59e6e682")],
)
def test_v2_keys_equal_those_of_the_released_version(size, c_dim, expected, archive_format, tmp_path):
    path = make_archive(write_bitmaps(tmp_path / "images", [1, 2, 3]), archive_format)
    assert compute_v2_key(open_for_network(path, size, c_dim=c_dim)) == expected
