"""Latent files, grids, style mixing, projection and the short Python API."""

import av
import numpy as np
import pytest
import torch
from PIL import Image

import aliasfree
from aliasfree import load, project_images
from aliasfree.images import to_pixels

from support import DATA, get_error_line, load_reference, read_pixels, run_command

FILE = DATA / "stylegan2-ada-32-cond.pkl"
NETWORK, MODEL = f"--network={FILE}", aliasfree.load(FILE, "cpu")
WS = load_reference(FILE.stem)["ws"].numpy()  # Of seeds 0, 1 and 85, in class 1.
IMAGES = to_pixels(load_reference(FILE.stem)["images"]).astype(int)


def is_close(actual, expected):
    return np.shape(actual) == np.shape(expected) and abs(np.asarray(actual).astype(int) - expected).max() <= 1


def test_images_accepts_seeds_and_latents():
    model = aliasfree.load(FILE)
    images = model.images([0, 1, 85], label=1)
    assert all(isinstance(image, Image.Image) for image in images) and is_close(images, IMAGES)
    for sources in (
        np.array([0, 1, 85]),
        torch.tensor([0, 1, 85]),
        WS,
        model.latents([0, 1, 85], label="1"),
        [0, WS[1], 85],
    ):
        assert is_close(model.images(sources, label=1), IMAGES)


def test_saved_latents_give_the_same_images(tmp_path):
    run_command(
        "gen-images", NETWORK, "--seeds=85", "--class=1", "--trunc=0.7", "--save-latents", f"--outdir={tmp_path}/a"
    )
    np.savez(tmp_path / "seed0085.npz", w=WS[2:])
    run_command("gen-images", NETWORK, f"--latents={tmp_path}/a/seed0085.npz", f"--outdir={tmp_path}/b")
    files = [f"--projected-w={tmp_path}/seed0085.npz"] * 2
    run_command("gen-images", NETWORK, *files, "--trunc=0.7", f"--outdir={tmp_path}/c")
    expected = to_pixels(load_reference(FILE.stem)["images_trunc"])[2]
    assert [is_close(read_pixels(path), expected) for path in tmp_path.glob("*/*.png")] == [True] * 4


@pytest.mark.parametrize(
    ("array", "count"), [(WS[0, 0], 1), (WS[0], 1), (WS[:, 0], 3), (WS[:, :1], 3), (WS.astype(">f8"), 3)]
)
def test_latent_shapes_of_other_programs_are_read(array, count, tmp_path):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array)
    assert is_close(MODEL.images([tmp_path / "a.npy", str(tmp_path / "a.npz")]), [*IMAGES[:count]] * 2)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "damaged"),
        (lambda file: file.write(b"PK\x03\x04 cut short"), "damaged"),
        (lambda file: np.savez(file, w=np.array([{}], object)), "not an array of numbers"),
        (lambda file: np.savez(file, w=np.array(["a"])), "floating-point"),
        (lambda file: np.savez(file, w=WS[:, :5]), "takes [count, 8, 32]"),
        (lambda file: np.savez(file, w=WS * 1e20), "exceed 1e+09"),
        (lambda file: np.savez(file, w=WS * np.nan), "NaN"),
        (lambda file: np.savez(file, a=WS, b=WS), "one key 'w'"),
        (lambda file: np.savez(file, z=WS[:, 0]), "Z latents"),
        (lambda file: np.savez(file, w=WS, version=2), "Upgrade"),
    ],
)
def test_invalid_latent_file_error_names_the_cause(write, message, tmp_path):
    with (tmp_path / "bad.npz").open("wb") as file:
        write(file)
    assert message in get_error_line("gen-images", NETWORK, f"--latents={tmp_path}/bad.npz", f"--outdir={tmp_path}/out")
    assert not (tmp_path / "out").exists()


def test_grid_is_filled_by_rows(tmp_path):
    command = ["gen-images", NETWORK, "--seeds=0,1,85", "--class=1", f"--outdir={tmp_path}"]
    assert "cannot hold 3" in get_error_line(*command, "--grid=1x2") and "limit" in get_error_line(
        *command, "--grid=999x999"
    )
    run_command(*command, "--grid")
    assert is_close(
        read_pixels(tmp_path / "grid.png"), np.vstack([np.hstack(IMAGES[:2]), np.hstack([IMAGES[2], 0 * IMAGES[2]])])
    )
    run_command(*command, "--grid=3x1", "--overwrite")
    assert is_close(read_pixels(tmp_path / "grid.png"), np.hstack(IMAGES)) and len(list(tmp_path.iterdir())) == 1


def test_mixed_cell_takes_styles_from_its_column(tmp_path):
    np.save(tmp_path / "w.npy", WS[2])
    command = ["mix", NETWORK, "--class=1", "--rows=0", f"--cols=1,{tmp_path}/w.npy", f"--output={tmp_path}/mix.png"]
    assert "from 0 to 7" in get_error_line(*command, "--styles=6-8")
    run_command(*command, "--styles=0-2")
    mixed = [np.asarray(MODEL.images(np.concatenate([WS[column, :3], WS[0, 3:]]))[0]) for column in (1, 2)]
    expected = np.vstack([np.hstack([0 * IMAGES[0], *IMAGES[1:]]), np.hstack([IMAGES[0], *mixed])])
    assert is_close(read_pixels(tmp_path / "mix.png"), expected)


@pytest.mark.parametrize("space", ["w", "w+"])
def test_projection_recovers_a_generated_image(space, tmp_path):
    rotated, orientation = Image.fromarray(IMAGES[2].astype(np.uint8)).rotate(90), Image.Exif()
    orientation[0x0112] = 6
    rotated.save(tmp_path / "photo.png", exif=orientation)
    flags = [f"--target={tmp_path}/photo.png", "--steps=100", f"--space={space}", f"--save-video={space == 'w'}"]
    run_command("project", NETWORK, *flags, f"--outdir={tmp_path}/out")
    (image,) = MODEL.images(tmp_path / "out/photo.npz")
    assert (
        is_close(image, read_pixels(tmp_path / "out/photo-projected.png"))
        and np.square(IMAGES[2] - image).mean() < 255**2 / 10**2.5
    )  # 25 dB.
    assert (np.ptp(np.load(tmp_path / "out/photo.npz")["w"], axis=1).max() == 0) == (space == "w")
    if space == "w":
        with av.open(tmp_path / "out/photo-search.mp4") as container:
            assert [(frame.width, frame.height) for frame in container.decode()] == [(64, 32)] * 100


def test_invalid_target_is_refused(tmp_path):
    assert "does not exist" in get_error_line("project", NETWORK, f"--target={tmp_path}/absent.png")
    assert "not an image" in get_error_line("project", NETWORK, f"--target={FILE}")


def test_directory_is_projected_and_tuned(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name, pixels in (("a.png", 255 - IMAGES[0]), ("A.bmp", IMAGES[1].swapaxes(0, 1))):
        Image.fromarray(pixels.astype(np.uint8)).save(photos / name)
    command = [
        "project",
        NETWORK,
        f"--target={photos}",
        "--steps=8",
        "--tune",
        "--tune-steps=12",
        f"--outdir={photos}/out",
    ]
    (photos / "damaged.png").write_text("not an image")
    assert "damaged.png" in get_error_line(*command) and not (photos / "out").exists()
    (photos / "damaged.png").unlink()
    output, tuned = run_command(*command).stdout, load(photos / "out/tuned.safetensors", "cpu")
    for name in ("A", "a-2"):
        target, before, after = (
            read_pixels(photos / f"out/{name}-{kind}.png") for kind in ("target", "projected", "tuned")
        )
        assert is_close(tuned.images(photos / f"out/{name}.npz")[0], after)
        errors = [np.square(image - target).mean() for image in (before, after)]
        assert errors[1] < 0.8 * errors[0] and f"PSNR of {10 * np.log10(255**2 / errors[1]):.1f} dB" in output


def test_batch_gives_the_latents_of_single_searches():
    targets = [Image.fromarray(pixels.astype(np.uint8)) for pixels in IMAGES[:2]]
    single, batched = (
        torch.cat([item.ws for item in project_images(MODEL, targets, steps=4, batch=size)]) for size in (1, 2)
    )
    torch.testing.assert_close(batched, single, atol=0.02, rtol=0)
