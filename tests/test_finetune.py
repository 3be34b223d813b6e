import json
import shutil

import pytest
import torch

from aliasfree import load_snapshot

from support import DATA, compute_error, get_error_line, get_only_run, make_one_hot, run_command, write_images

R64, GRAY = DATA / "stylegan3-r-64.pkl", DATA / "stylegan3-t-32-gray-cond-freezed.pkl"


@pytest.fixture
def tune(tmp_path):
    """Fine-tune for one iteration, by default without learning, and return the output and the new snapshot."""

    def run(source, *flags, side=64, **images):
        data, outdir = write_images(tmp_path / "pics", 6, (side, side), **images), tmp_path / "runs"
        shutil.rmtree(outdir, ignore_errors=True)
        frozen_flags = ["--glr=0", "--dlr=0", "--batch=4", "--kimg=0.004", "--device=cpu"]
        result = run_command(
            "train", f"--resume={source}", f"--data={data}", f"--outdir={outdir}", *frozen_flags, *flags
        )
        return result.stdout, load_snapshot(get_only_run(tmp_path))

    return run


@pytest.fixture(autouse=True)
def use_small_grids(monkeypatch):
    monkeypatch.setattr("aliasfree.families.FamilyConfig.get_preview_shape", lambda self: (1, 2))


def test_architecture_and_the_weights_come_from_the_file(tune, tmp_path, server, monkeypatch):
    monkeypatch.setenv("ALIASFREE_MODEL_URL", server.url)
    shutil.copy(R64, server.directory / "stylegan3-r-afhqv2-512x512.pkl")
    output, new = tune("stylegan3-r-afhqv2-512x512")
    old = load_snapshot(R64)
    assert output.count("kept 100% of the weights\n") == 2 and "stylegan3-r-pics" in get_only_run(tmp_path).name
    for name in ("G", "D"):
        assert all(map(torch.equal, new.get_networks()[name].parameters(), old.get_networks()[name].parameters()))
    assert compute_error(new.G_ema.synthesis.input.weight, old.G_ema.synthesis.input.weight) < 1e-2
    options = json.loads((get_only_run(tmp_path) / "training_options.json").read_text())
    assert (options["blur_sigma"], options["ema_rampup"], options["ada_kimg"]) == (0, 0, 100)

    shutil.copy(next(get_only_run(tmp_path).glob("network-*")), tmp_path / "child.safetensors")
    _, grandchild = tune(tmp_path / "child.safetensors", "--cfg=stylegan3-r")
    assert grandchild.provenance.ancestors == ("stylegan3-r-afhqv2-512x512", "child.safetensors")
    assert "Resuming" in run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.008").stdout


def test_fine_tuning_to_gray_and_to_classes(tune):
    output, new = tune(R64, "--cond", mode="L", classes="ab")
    old, z = load_snapshot(R64), torch.randn(2, load_snapshot(R64).G.z_dim)
    assert compute_error(new.G(z, make_one_hot([0, 1], 2)), old.G(z).mean(1, keepdim=True)) < 1e-2
    gray = torch.randn(2, 1, 64, 64)
    inputs = ((new.D, gray), (old.D, gray.expand(-1, 3, -1, -1)))
    assert compute_error(*(D.b64.fromrgb(images, D._pack_weights(False)) for D, images in inputs)) < 1e-5
    assert "new: mapping.embed" in output and "adapted: b64.fromrgb" in output


def test_fine_tuning_from_gray_to_rgba(tune):
    _, new = tune(GRAY, "--cond", side=32, mode="RGBA", classes="abc")
    old, c = load_snapshot(GRAY), make_one_hot([0, 1, 2, 0], 3)
    z = torch.randn(4, old.G.z_dim)
    gray, rgba = old.G(z, c), new.G(z, c)
    assert compute_error(rgba, torch.cat([gray, gray, gray, torch.ones_like(gray)], 1)) < 1e-2
    assert compute_error(new.D(rgba, c), old.D(rgba[:, :1], c)) < 1e-4


@pytest.mark.parametrize("side", [32, 128])
def test_fine_tuning_to_another_resolution(side, tune):
    output, new = tune(R64, side=side)
    old = load_snapshot(R64)
    assert new.G.img_size == (side, side) and f"b{side}.fromrgb" in output
    assert new.D.b16.conv0.weight.equal(old.D.b16.conv0.weight)
    assert new.G.synthesis.layers[0].weight.equal(old.G.synthesis.layers[0].weight)


def test_freezed(tune):
    _, new = tune(R64, "--freezed=2", "--dlr=0.01")
    old = load_snapshot(R64).D.b64
    assert new.D.b64.conv0.weight.equal(old.conv0.weight) and not new.D.b64.conv1.weight.equal(old.conv1.weight)


@pytest.mark.parametrize("flag", ["--cfg=stylegan3-t", "--cbase=12345", "--map-depth=7"])
def test_another_architecture_is_refused(flag, tmp_path):
    data = write_images(tmp_path / "pics")
    assert "is a stylegan3-r model" in get_error_line(
        "train", f"--resume={R64}", f"--data={data}", f"--outdir={data}/runs", flag
    )
    assert not (data / "runs").exists()
