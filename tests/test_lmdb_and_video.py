"""LSUN's databases and video files as sources, and the cached scan of a large data set."""

import io
import json
from fractions import Fraction
from pathlib import Path
from unittest import mock

import av
import lmdb
import numpy as np
import pytest
from PIL import Image

from aliasfree.data import decoding, open_dataset, scan_cache
from aliasfree.data.sources import open_source

from support import get_error_line, read_pixels, run_command, write_images


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_source(source, *flags):
    run_command("dataset-tool", f"--source={source}", "--dest=out", "--overwrite", *flags)
    return np.stack([read_pixels(path) for path in sorted(Path("out").glob("*/*.png"))])


def write_video(name, rotation=0, aspect=1):
    """50 frames at 25 a second, which become brighter on the left."""
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "5", "bf": "3"}, width=32, height=16)
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_rotation(rotation)
        for index in range(50):
            pixels = np.zeros((16, 32, 3), np.uint8)
            pixels[:, :16] = 5 * index
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return name


def test_lmdb_images_come_in_the_order_of_their_keys():
    with lmdb.open("cat_lmdb") as database, database.begin(write=True) as transaction:
        for key, level, kind in ((b"c", 30, "WEBP"), (b"a", 90, "JPEG"), (b"b", 200, "PNG")):
            Image.new("RGB", (40, 30), (level,) * 3).save(file := io.BytesIO(), kind)
            transaction.put(key, file.getvalue())
        transaction.put(b"d", b"not an image")
    images = convert_source("cat_lmdb", "--resolution=16", "--transform=center-crop")
    assert images.shape == (3, 16, 16, 3) and abs(images.mean((1, 2, 3)) - [90, 200, 30]).max() < 2
    sources = [open_source(Path("cat_lmdb")) for _ in range(2)]
    assert sources[0].open("00000003.jpg").read() == sources[1].open("00000003.jpg").read() == b"not an image"
    contents = Path("cat_lmdb/data.mdb").read_bytes()
    for name, data, message in (("short", contents[:9000], "truncated"), ("text", b"text" * 9999, "not an LMDB")):
        Path(name).mkdir()
        Path(name, "data.mdb").write_bytes(data)
        assert message in get_error_line("dataset-tool", f"--source={name}", "--dest=b.zip")


@pytest.mark.parametrize(("flags", "step"), [([], 1), (["--fps=5"], 5), (["--fps=99"], 1)])
def test_video_frames_are_taken_at_the_rate(flags, step):
    levels = convert_source(write_video("clip.MP4"), *flags)[:, 8, 4, 0]
    assert abs(levels - np.arange(0, 250, 5 * step)).max() <= 2


def test_video_frames_look_as_in_a_player():
    assert convert_source(write_video("wide.mp4", aspect=2), "--max-images=3").shape == (3, 16, 64, 3)
    upright = convert_source(write_video("phone.mov", rotation=-90))[-1]  # Clockwise, so the left becomes the top.
    assert upright.shape == (32, 16, 3) and upright[:12].min() > 200 > 50 > upright[20:].max()


def test_invalid_video_error_names_the_cause():
    Path("short.mp4").write_bytes(Path(write_video("clip.mp4")).read_bytes()[:500])
    assert "Cannot read the video" in get_error_line("dataset-tool", "--source=short.mp4", "--dest=a.zip")
    assert "only to a video" in get_error_line(
        "dataset-tool", f"--source={write_images(Path('a'))}", "--dest=a.zip", "--fps=1"
    )
    assert "Convert it first" in get_error_line("train", "--data=clip.mp4")


def test_second_opening_reads_no_headers_until_a_file_changes(monkeypatch, caplog):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_FILES", 0)
    monkeypatch.setattr(scan_cache, "MIN_AGE_NS", 0)
    photos = write_images(Path("photos"), 6, classes="ab")
    (photos / "a/damaged.png").write_text("text")
    first = open_dataset(photos, labeled=True)
    with mock.patch.object(decoding, "read_header", side_effect=AssertionError):
        second = open_dataset(photos, labeled=True)
    assert (second.names, second.size, second.labels.class_names) == (first.names, first.size, ("a", "b"))
    assert second.labels.values.tolist() == first.labels.values.tolist() and caplog.text.count("damaged.png") == 2
    Image.new("RGB", (16, 16)).save(photos / "a/damaged.png")
    names = open_dataset(photos, labeled=True).names
    assert len(names) == 7
    for label in ([0.5], [0.25, 1]):
        (photos / "dataset.json").write_text(json.dumps({"labels": [[name, label] for name in names]}))
        assert open_dataset(photos, labeled=True).labels.values[0].tolist() == label
