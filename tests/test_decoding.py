import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from aliasfree.data import decoding, resizing
from aliasfree.data.sources import open_source

from support import ROOT, run_python

PUBLIC_DIRECTORY = ROOT.parent / "shared/data/image-files"
needs_public_files = pytest.mark.skipif(
    not PUBLIC_DIRECTORY.exists(), reason="the public image test files are not here"
)
RAMP = np.add.outer(np.arange(16) * 10, np.arange(24) * 4).astype(np.uint8)
COLORS = np.stack([RAMP, 255 - RAMP, RAMP // 2], axis=2)


def read_pixels(path, channels=3, size=None, transform=None):
    with decoding.open_image(open_source(path.parent), path.name) as image:
        size = size or decoding.read_header(image).size
        return decoding.to_array(resizing.resize_image(image, size, transform, channels)).astype(int)


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.PNG", "RGB", {}, 0),
        ("a.png", "P", {}, 30),
        ("a.JPeG", "RGB", {"quality": 100, "subsampling": 0}, 3),
        ("a.jpg", "CMYK", {"quality": 100}, 3),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.bmp", "RGB", {}, 0),
        ("a.gif", "P", {}, 30),
        ("a.avif", "RGB", {"quality": 100, "subsampling": "4:4:4"}, 3),
        ("a.jp2", "RGB", {}, 0),
        ("a.ppm", "RGB", {}, 0),
        ("a.tga", "RGB", {}, 0),
        ("a.tif", "CMYK", {}, 0),
        ("really a png.jpg", "RGBA", {"format": "PNG"}, 0),
    ],
)
def test_format_and_mode_decode(name, mode, options, tolerance, tmp_path):
    Image.fromarray(COLORS).convert(mode, dither=Image.Dither.NONE).save(tmp_path / name, **options)
    assert np.abs(read_pixels(tmp_path / name) - COLORS).max() <= tolerance


@pytest.mark.parametrize(("name", "values"), [("a.png", RAMP * np.uint16(257)), ("a.tiff", RAMP / np.float32(255))])
def test_high_depth_gray_is_scaled(name, values, tmp_path):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_pixels(tmp_path / name, 1)[..., 0], RAMP)


def test_alpha_is_flattened_on_white_or_kept(tmp_path):
    Image.new("RGBA", (8, 8), (100, 0, 200, 51)).save(tmp_path / "a.png")
    assert read_pixels(tmp_path / "a.png")[0, 0].tolist() == [224, 204, 244]
    assert read_pixels(tmp_path / "a.png", 4)[0, 0].tolist() == [100, 0, 200, 51]


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff", "jpg"])
def test_exif_rotation_is_applied(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLORS)).save(
        tmp_path / f"a.{suffix}", exif=exif, quality=100, subsampling=0, lossless=True
    )
    assert np.abs(read_pixels(tmp_path / f"a.{suffix}") - COLORS).max() <= 3


@given(st.integers(40, 1200), st.integers(40, 1200), st.sampled_from([(16, 16), (12, 20)]))
def test_drafted_center_crop_of_a_jpeg_matches_a_full_decode(height, width, size):
    y, x = np.mgrid[:height, :width] * (12 / min(height, width))
    file = io.BytesIO()
    Image.fromarray((127 + 60 * np.sin(x) + 60 * np.cos(y)).astype(np.uint8)).save(file, "JPEG", quality=95)
    actual = resizing.resize_image(Image.open(file), size, "center-crop", 1)
    scale = max(size[0] / height, size[1] / width)
    crop_height, crop_width = round(size[0] / scale), round(size[1] / scale)
    left, top = (width - crop_width) // 2, (height - crop_height) // 2
    expected = Image.open(file).resize(size[::-1], Image.LANCZOS, (left, top, left + crop_width, top + crop_height))
    assert np.abs(np.asarray(actual, int) - np.asarray(expected, int)).mean() < 1


def test_wide_crop_is_padded_with_black(tmp_path):
    Image.new("RGB", (90, 70), "red").save(tmp_path / "a.png")
    actual = read_pixels(tmp_path / "a.png", size=(8, 16), transform="center-crop-wide")
    assert actual.shape == (16, 16, 3) and actual[:, 0, 0].tolist() == [0] * 4 + [255] * 8 + [0] * 4


def test_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(decoding.UnreadableImage, match="limit"):
        read_pixels(tmp_path / "a.ppm")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["avif", "bmp", "gif", "jp2", "jpg", "png", "ppm", "tga", "tif", "webp"])
def test_pillows_pixel_limit_does_not_apply(suffix, tmp_path, monkeypatch):
    Image.new("RGB", (96, 64), (204, 0, 0)).save(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert read_pixels(tmp_path / f"a.{suffix}").shape == (64, 96, 3)
    assert np.abs(read_pixels(tmp_path / f"a.{suffix}", size=(8, 8)) - (204, 0, 0)).max() <= 3
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_import_leaves_pillow_unchanged_and_loads_no_decoder_library():
    run_python(
        "import sys; from PIL import Image; Image.init(); before = Image.MAX_IMAGE_PIXELS, dict(Image.OPEN)\n"
        "import aliasfree.data.preparation\n"
        "assert before == (Image.MAX_IMAGE_PIXELS, Image.OPEN)\n"
        "assert not {'tifffile', 'imagecodecs', 'pi_heif', 'inflate64'} & set(sys.modules)"
    )


@needs_public_files
def test_pngsuite_matches_reference_pixels():
    paths = sorted((PUBLIC_DIRECTORY / "pngsuite/png").glob("*.png"))
    for path in paths:
        actual = read_pixels(path, 4)
        eight_bit = Path(PUBLIC_DIRECTORY, "pngsuite/json", f"{path.stem}_to8.json")
        file = eight_bit if eight_bit.exists() else eight_bit.with_name(f"{path.stem}.json")
        expected = np.reshape(json.loads(file.read_text()), actual.shape)
        expected = expected >> 8 if expected.max() > 255 else expected
        visible = np.concatenate([np.repeat(expected[..., 3:] > 0, 3, 2), np.ones_like(actual[..., 3:])], 2)
        assert (np.abs(actual - expected) * visible).max() <= 1, path.name
    assert len(paths) == 161


@needs_public_files
def test_public_jpegs_decode_consistently():
    rotated = [
        read_pixels(path, 3, (64, 96), "center-crop") for path in (PUBLIC_DIRECTORY / "exif-orientation").glob("*.jpg")
    ]
    assert len(rotated) == 9 and max(np.abs(image - rotated[0]).mean() for image in rotated) < 1.5
    assert (
        np.abs(
            read_pixels(PUBLIC_DIRECTORY / "jpeg/pil_sample_cmyk.jpg")
            - read_pixels(PUBLIC_DIRECTORY / "jpeg/pil_sample_rgb.jpg")
        ).mean()
        < 6
    )
