"""Sample types, TIFF pages, color profiles and HEIC."""

import io
import shutil
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from aliasfree.data import convert_dataset, open_dataset, tiff_pages
from aliasfree.data.preparation import open_for_network
from dnnlib import UserError

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")

LEVELS = np.arange(256).reshape(16, 16)
RGB_LEVELS = np.stack([LEVELS, 255 - LEVELS, LEVELS // 2], axis=2)


def read_images(path):
    """The pixels that training reads, which a conversion must reproduce."""
    convert_dataset(path, converted := path.parent / f"{path.name}-converted.zip", overwrite=True)
    datasets = open_dataset(path), open_dataset(converted)
    actual, from_zip = (np.stack([data.read(index)[1] for index in range(len(data))]) for data in datasets)
    assert np.array_equal(actual, from_zip)
    return actual.squeeze().astype(int)


def make_ramp(black, white, dtype, levels=LEVELS):
    values = black + levels * ((white - black) / 255)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


@pytest.mark.parametrize("levels", [LEVELS, RGB_LEVELS], ids=["gray", "rgb"])
@pytest.mark.parametrize(
    ("black", "white", "dtype", "options"),
    [
        (0, 4095, "u2", {}),
        (0, 1023, "u2", {"compression": "lzw", "byteorder": ">"}),
        (0, 65535, "u2", {"bigtiff": True, "tile": (16, 16)}),
        (0, 255, "i4", {}),
        (0, 10**6, "u4", {}),
        (-1024, 3071, "i2", {}),
        (-128, 127, "i1", {}),
        (0, 1, "f2", {}),
        (0, 1, "f8", {}),
        (-1, 1, "f4", {}),
        (0, 255, "f4", {}),
    ],
)
def test_tiff_sample_type_is_scaled(black, white, dtype, options, levels, tmp_path):
    photometric = "rgb" if levels.ndim == 3 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", make_ramp(black, white, dtype, levels), photometric=photometric, **options)
    assert np.array_equal(read_images(tmp_path), levels)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (make_ramp(0, 4095, "u2", LEVELS // 8), {"bitspersample": 12}, LEVELS // 8),
        (make_ramp(0, 65535, "u2"), {"photometric": "miniswhite"}, 255 - LEVELS),
        (make_ramp(0, 255, "u1"), {"photometric": "miniswhite"}, 255 - LEVELS),
        (make_ramp(0, 4095, "u2"), {"extratags": [(274, "H", 1, 6)]}, np.rot90(LEVELS, -1)),
        (np.where(LEVELS == 9, np.nan, LEVELS / 255), {}, np.where(LEVELS == 9, 0, LEVELS)),
        (
            make_ramp(0, 4095, "u2", RGB_LEVELS).transpose(2, 0, 1),
            {"photometric": "rgb", "planarconfig": "separate"},
            RGB_LEVELS,
        ),
    ],
    ids=["declared-depth", "white-is-zero-16", "white-is-zero-8", "orientation", "nan", "planar"],
)
def test_tiff_tag_is_applied(samples, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    assert np.array_equal(read_images(tmp_path), expected)


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("levels", [LEVELS, RGB_LEVELS], ids=["gray", "rgb"])
def test_images_share_one_intensity_range(levels, white, tmp_path):
    for name, divisor in (("bright", 1), ("dark", 20)):
        (tmp_path / f"{name}.png").write_bytes(imagecodecs.png_encode(make_ramp(0, white, "u2", levels // divisor)))
    assert np.array_equal(read_images(tmp_path), [levels, levels // 20])


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_high_depth_alpha_is_scaled(opaque, tmp_path):
    samples = np.dstack([make_ramp(0, 4095, "u2", RGB_LEVELS), make_ramp(0, opaque, "u2")])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    assert np.array_equal(open_dataset(tmp_path).read(0)[1], np.dstack([RGB_LEVELS, LEVELS]))


def test_checksum_depends_on_the_intensity_range(tmp_path):
    Image.fromarray(make_ramp(0, 4095, "u2")).save(tmp_path / "a.png")
    original_checksum = open_dataset(tmp_path).source.get_pixel_checksum("a.png")
    Image.fromarray(make_ramp(0, 65535, "u2")).save(tmp_path / "b.png")
    assert open_dataset(tmp_path).source.get_pixel_checksum("a.png") != original_checksum


@pytest.mark.parametrize("archive_format", [None, "zip"])
@pytest.mark.parametrize(("dtype", "options"), [("u1", {}), ("u1", {"compression": "lzw"}), ("u2", {"byteorder": ">"})])
def test_each_tiff_page_is_an_image(dtype, options, archive_format, tmp_path):
    (path := tmp_path / "data").mkdir()
    with tifffile.TiffWriter(path / "stack.tif", bigtiff=dtype == "u2", byteorder=options.get("byteorder")) as writer:
        for level in range(11):
            writer.write(np.full((16, 16), level, dtype), compression=options.get("compression"))
        writer.write(np.zeros((4, 4), dtype), subfiletype=1)  # A thumbnail.
    (path / "dataset.json").write_text('{"labels": [["stack.tif", "cells"]]}')
    if archive_format:
        path = tmp_path / shutil.make_archive(path, archive_format, path)
    assert read_images(path)[:, 0, 0].tolist() == list(range(11))
    dataset = open_for_network(path, c_dim=1)
    assert len({dataset.source.get_pixel_checksum(name) for name in dataset.names}) == len(dataset.labels.values) == 11


def test_damaged_page_does_not_hide_the_later_pages(tmp_path, caplog):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((5, 16, 16), np.uint8))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[2].tags["ImageWidth"].overwrite("x", dtype="s")
    assert len(open_dataset(tmp_path)) == 4 and "Skipping" in caplog.text


def test_tiff_page_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(tiff_pages, "MAX_PAGES", 4)
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((5, 16, 16), np.uint8))
    with pytest.raises(UserError, match=r"a\.tif has more than the limit of 4 pages"):
        open_dataset(tmp_path)


def encode_srgb(linear):
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055) * 255


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_adobe_rgb_is_converted_to_srgb(name, tmp_path):
    adobe_to_srgb = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]])  # Of linear values.
    expected = encode_srgb(adobe_to_srgb @ (np.array([189, 44, 44]) / 255) ** 2.19921875)
    profile = imagecodecs.cms_profile("adobergb")
    Image.new("RGBA", (8, 8), (189, 44, 44, 128)).save(tmp_path / name, icc_profile=profile, lossless=True)
    assert open_dataset(tmp_path).read(0)[1][0, 0] == pytest.approx([*expected, 128], abs=1)


def test_gray_profile_is_converted_to_srgb(tmp_path):
    profile = imagecodecs.cms_profile("gray", gamma=1.0)
    Image.fromarray(LEVELS.astype(np.uint8)).save(tmp_path / "a.png", icc_profile=profile)
    assert np.abs(read_images(tmp_path) - encode_srgb(LEVELS / 255))[1:].max() <= 1


@pytest.mark.parametrize(
    "profile", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"invalid"], ids=["srgb", "invalid"]
)
def test_srgb_and_invalid_profiles_change_nothing(profile, tmp_path):
    Image.fromarray(RGB_LEVELS.astype(np.uint8)).save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(read_images(tmp_path), RGB_LEVELS)


def test_cmyk_profile_is_converted_to_srgb(tmp_path):
    """The profile maps K = 0 to L* = 50.2, which is sRGB 119, and full K to black."""
    curve, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    grid = bytes([128, 128, 128, 0, 128, 128]) * 8
    table = b"mft1" + struct.pack(">4x3Bx", 4, 3, 2) + identity + curve * 4 + grid + curve * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"scnrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4s2I", 1, b"A2B0", 144, len(table)) + table
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=profile)
    assert np.abs(read_images(tmp_path) - 119).max() <= 1


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("tag", ["ImageLength", "StripByteCounts"])
def test_tiff_that_declares_more_data_than_it_has_is_refused(tag, compression, tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((16, 16), np.uint16), compression=compression)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages.first.tags[tag].overwrite(10**7)
    with pytest.raises(UserError, match="None of the images"):
        open_dataset(tmp_path)
    assert "a.tif: it is truncated" in caplog.text


def encode_heic(image):
    """One HEVC frame, moved from an MP4 into a HEIF container, and tagged as rotated by 90 degrees anticlockwise."""
    with av.open(movie := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx265", Fraction(1), {"x265-params": "log-level=none:qp=1"})
        stream.cctx.width, stream.cctx.height = image.size
        container.mux(stream.encode(av.VideoFrame.from_image(image)) + stream.encode())
    with av.open(io.BytesIO(movie.getvalue())) as container:
        configuration, frame = container.streams.video[0].cctx.extradata, bytes(next(container.demux()))

    def pack_box(kind, *parts):
        return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)

    prefix = pack_box(b"ftyp", b"heic\0\0\0\0mif1heic")
    properties = (
        pack_box(b"hvcC", configuration),
        pack_box(b"ispe", struct.pack(">4x2I", *image.size)),
        pack_box(b"irot", b"\1"),
    )
    metadata = (
        pack_box(b"hdlr", bytes(8), b"pict", bytes(13)),
        pack_box(b"pitm", struct.pack(">4xH", 1)),
        pack_box(b"iloc", struct.pack(">4x5H2I", 0x4400, 1, 1, 0, 1, len(prefix) + 8, len(frame))),
        pack_box(b"iinf", struct.pack(">4xH", 1), pack_box(b"infe", struct.pack(">B3x2H4sx", 2, 1, 0, b"hvc1"))),
        pack_box(
            b"iprp", pack_box(b"ipco", *properties), pack_box(b"ipma", struct.pack(">4xIH4B", 1, 1, 3, 0x81, 2, 0x83))
        ),
    )
    return prefix + pack_box(b"mdat", frame) + pack_box(b"meta", bytes(4), *metadata)


def test_heic_is_read_upright_without_registering_a_plugin(tmp_path):
    pytest.importorskip("pi_heif")
    image = Image.new("RGB", (96, 64), (200, 200, 200))
    image.paste((40, 40, 40), (0, 0, 48, 64))
    (tmp_path / "IMG_0.HEIC").write_bytes(encode_heic(image))
    assert np.abs(read_images(tmp_path) - np.rot90(image)).mean() < 2 and "HEIF" not in Image.OPEN
