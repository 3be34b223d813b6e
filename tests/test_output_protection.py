"""A command replaces only what the same command would write again; anything else needs --overwrite."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aliasfree import Generator, GeneratorConfig, Snapshot, save_snapshot
from aliasfree.animation.rendering import Animation
from aliasfree_cli import outputs

from support import TINY, get_error_line, invoke_command, run_command, write_images

NETWORK = "--network=G.safetensors"
GEN_IMAGES = ["gen-images", NETWORK]
SPECTRUM = ["avg-spectra", "calc", "--source=photos", "--dest=a.npz"]
# A command, its output, and a flag that changes the output.
COMMANDS = {
    "images": ([*GEN_IMAGES, "--seeds=0"], "out/seed0000.png", "--trunc=0.5"),
    "grid": ([*GEN_IMAGES, "--seeds=0-1", "--grid"], "out/grid.png", "--rotate=9"),
    "latents": ([*GEN_IMAGES, "--seeds=0", "--save-latents"], "out/seed0000.npz", "--trunc=0.5"),
    "video": (["gen-video", NETWORK, "--seeds=0", "--w-frames=2"], "out/video.mp4", "--fps=5"),
    "mix": (["mix", NETWORK, "--rows=0", "--cols=1"], "out/mix.png", "--styles=1"),
    "sticking": (["sticking", NETWORK, "--num=2"], "out/sticking.png", "--seed=1"),
    "nearest": (["nearest", NETWORK, "--data=photos", "--features=pixels"], "out/nearest.png", "--seeds=9"),
    "export": (["export", NETWORK, "--output=a.pkl"], "a.pkl", "--generator-only"),
    "spectrum": (SPECTRUM, "a.npz", "--beta=2"),
    "npz": (["save-npz", "--source=photos", "--output=b.npz"], "b.npz", "--num=3"),
    "heatmap": (["avg-spectra", "heatmap", "spectrum.npz", "--dpi=20"], "out/heatmap.png", "--smooth=0"),
}


def save_generator(path):
    save_snapshot(Snapshot(Generator(GeneratorConfig(img_size=(16, 16), **TINY))), Path(path))


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(*arguments, message="--overwrite"):
    before = read_tree()
    line = get_error_line(*arguments)
    assert message in line and read_tree() == before
    return line


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_generator("G.safetensors")
    write_images(Path("photos"), 6)
    np.savez("spectrum.npz", spectrum=np.ones((8, 8)), image_size=8)
    np.savez("me.npz", w=np.ones(16))


@pytest.mark.parametrize("name", COMMANDS)
def test_command_replaces_only_its_own_output(name):
    command, output, other_flag = COMMANDS[name]
    inputs = read_tree().keys()
    run_command(*command)
    run_command(*command)
    assert read_tree().keys() - inputs - {Path("out/seed0000.png")} <= {Path(output)}
    if output.endswith(".png"):
        with Image.open(output) as image:
            assert image.info.get("aliasfree:content") == (None if name == "images" else "contact-sheet")
    assert_refused(*command, other_flag)
    status = Path(output).stat()
    Path(output).write_bytes(edited := Path(output).read_bytes()[::-1])
    os.utime(output, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert output in assert_refused(*command)
    run_command(*command, "--overwrite")
    assert Path(output).read_bytes() != edited


@pytest.mark.parametrize("name", ["me.npz", "me-target.png", "me-projected.png", "me-search.mp4"])
def test_project_protects_each_output(name):
    Path("out").mkdir()
    Path("out", name).write_text("the user's file")
    shutil.copy("photos/000.png", "me.png")
    assert name in assert_refused("project", NETWORK, "--target=me.png", "--save-video")


def test_spelling_batch_device_and_other_seeds_do_not_count(tmp_path):
    run_command(*GEN_IMAGES, "--seeds=0-1")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    flags = ["--seeds=0-3", "--latents=me.npz", "--trunc=1.0", "--batch=1", "--device=cpu", "--save-latents"]
    run_command("gen-images", f"--network={tmp_path}/photos/../G.safetensors", "--outdir=./copy/", *flags)
    assert len(list(Path("copy").iterdir())) == 10


def test_grid_depends_on_all_seeds():
    run_command(*GEN_IMAGES, "--seeds=0-2", "--grid")
    assert_refused(*GEN_IMAGES, "--seeds=0-3", "--grid")


def test_renamed_output_is_protected():
    run_command(*GEN_IMAGES, "--seeds=0")
    Path("out/seed0000.png").rename("out/seed0001.png")
    assert_refused(*GEN_IMAGES, "--seeds=0-1")


@pytest.mark.parametrize(
    ("command", "change_input"),
    [
        ([*GEN_IMAGES, "--seeds=0"], lambda: save_generator("G.safetensors")),
        ([*GEN_IMAGES, "--latents=me.npz"], lambda: np.savez("me.npz", w=np.zeros(16))),
        (SPECTRUM, lambda: shutil.copy("photos/000.png", "photos/001.png")),
    ],
)
def test_changed_input_contents_need_overwrite(command, change_input):
    run_command(*command)
    change_input()
    assert_refused(*command)


def test_newer_snapshot_in_run_directory_is_same_command():
    Path("run").mkdir()
    images = set()
    for kimg in (1, 2):
        save_generator(f"run/network-snapshot-00000{kimg}.safetensors")
        run_command("gen-images", "--network=run", "--seeds=0")
        images.add(Path("out/seed0000.png").read_bytes())
    assert len(images) == 2
    command = ["export", "--network=run", "--output=run/network-snapshot-000002.safetensors", "--overwrite"]
    assert_refused(*command, message="is an input")


def test_photo_with_name_of_latent_file_is_kept():
    shutil.copy("photos/000.png", "me.png")
    assert "me.png" in assert_refused(*GEN_IMAGES, "--seeds=0", "--latents=me.npz", "--outdir=.")


@pytest.mark.parametrize(
    "command",
    [
        [*GEN_IMAGES, "--latents=me.npz", "--outdir=.", "--save-latents"],
        ["export", NETWORK, "--output=link.safetensors"],
        ["nearest", NETWORK, "--data=photos", "--features=pixels", "--output=photos/000.png"],
    ],
)
def test_overwrite_never_replaces_input(command):
    Path("link.safetensors").hardlink_to("G.safetensors")
    assert_refused(*command, "--overwrite", message="is an input")


def test_interrupted_command_runs_again(monkeypatch):
    replace = Path.replace

    def interrupt_after_replace(path, target):
        replace(path, target)
        if not target.name.startswith("."):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_after_replace)
        for name in ("images", "video"):
            assert invoke_command(*COMMANDS[name][0]).exit_code == 1 and Path(COMMANDS[name][1]).exists()
    for name in ("images", "video"):
        run_command(*COMMANDS[name][0])


def test_file_created_during_command_is_kept(monkeypatch):
    def render_frames(*_):
        Path("out/video.mp4").write_text("the user's file")
        yield np.zeros((16, 16, 3), np.uint8)

    monkeypatch.setattr(Animation, "render_frames", render_frames)
    assert "--overwrite" in get_error_line(*COMMANDS["video"][0])
    assert [path.read_text() for path in Path("out").iterdir()] == ["the user's file"]


def test_unusable_journal_fails_safe(monkeypatch):
    monkeypatch.setattr(outputs, "get_cache_directory", lambda name: Path("me.npz", name))
    assert "journal" in run_command(*GEN_IMAGES, "--seeds=0").stderr
    assert_refused(*GEN_IMAGES, "--seeds=0")


def test_failed_command_leaves_no_directory():
    assert "Cannot read a spectrum" in get_error_line("avg-spectra", "heatmap", "me.npz", "--save=new/plots/a.png")
    assert not Path("new").exists()
