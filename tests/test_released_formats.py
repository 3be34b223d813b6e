import shutil

import pytest
import torch

from aliasfree import load_snapshot
from aliasfree.checkpoints import container
from metrics import scores

from support import DATA, read_final_state, read_json_lines, read_pixels, run_command


@pytest.mark.parametrize("version", [1, 2])
def test_released_snapshot_opens_whole(version, tmp_path):
    (file,) = DATA.glob(f"format-{version}/runs/*/network-snapshot-*")
    snapshot, stored = load_snapshot(file), container.read_container(file, "snapshot", version)[1]
    loaded = container.flatten_state({name: network.state_dict() for name, network in snapshot.get_networks().items()})
    torch.testing.assert_close(loaded | {"augment_pipe.p": snapshot.augment_pipe["p"]}, stored, rtol=0, atol=0)
    run_command("gen-images", f"--network={file}", "--seeds=0", "--class=dog", f"--outdir={tmp_path}")
    assert abs(read_pixels(tmp_path / "seed0000.png") - read_pixels(DATA / f"format-{version}/seed0000.png")).max() <= 1


@pytest.mark.parametrize("version", [1, 2])
def test_released_run_resumes(version, tmp_path):
    run = shutil.copytree(DATA / f"format-{version}", tmp_path / "moved") / "runs/00000-tiny"
    before = {name: tensor.clone() for name, tensor in read_final_state(run).items()}
    assert "already complete" in run_command("train", f"--resume={run}").output
    torch.testing.assert_close(read_final_state(run), before, rtol=0, atol=0)
    assert "Resuming at 0.016" in run_command("train", f"--resume={run}", "--kimg=0.024").output
    assert read_final_state(run)["trainer.iteration"] == 6
    if version == 1:
        last = read_json_lines(run / "metric-eqt50k_int.jsonl")[-1]
        assert (last["snapshot_pkl"], last["num_samples"]) == ("network-snapshot-000000_024.safetensors", 4)


def test_run_gains_and_drops_loss_scales_with_its_precision(tmp_path):
    run = shutil.copytree(DATA / "format-2", tmp_path / "moved") / "runs/00000-tiny"
    run_command("train", f"--resume={run}", "--kimg=0.024", "--precision=fp16")
    assert read_final_state(run)["loss_scale.Gmain.scale"] > 1
    run_command("train", f"--resume={run}", "--kimg=0.032", "--precision=fp32")
    assert read_final_state(run)["trainer.iteration"] == 8 and "loss_scale.Gmain.scale" not in read_final_state(run)


STARTED_COMMANDS = {
    "00000-r-splits-gpus1-batch4-gamma1": "--cfg=r.toml --data=splits.zip --mirror --gamma=1 --augpipe=blit",
    "00001-ddpm-sparse-gpus1-batch4": "--cfg=ddpm --data=sparse.zip --cbase=32 --cmax=4 --batch=4 --device=cpu",
}


@pytest.mark.parametrize("name", STARTED_COMMANDS)
def test_released_run_auto_resumes_with_its_own_classes(name, tmp_path, monkeypatch):
    """The first has the classes `test` and `train`, and the second has five classes for the labels 1 and 4."""
    monkeypatch.chdir(shutil.copytree(DATA / "format-2", tmp_path / "moved"))
    run = tmp_path / "moved/started" / name
    before, c_dim = {key: tensor.clone() for key, tensor in read_final_state(run).items()}, load_snapshot(run).G.c_dim
    command = ["train", *STARTED_COMMANDS[name].split(), "--cond", "--outdir=started", "--auto-resume"]
    assert "already complete" in run_command(*command).output
    torch.testing.assert_close(read_final_state(run), before, rtol=0, atol=0)
    run_command(*command, "--kimg=0.016")
    assert (read_final_state(run)["trainer.iteration"], load_snapshot(run).G.c_dim) == (4, c_dim)
    assert sorted(path.name for path in run.parent.iterdir()) == list(STARTED_COMMANDS)


def test_best_snapshot_of_a_released_run_is_measured_again_and_kept(tmp_path, monkeypatch):
    run = shutil.copytree(DATA / "format-2", tmp_path / "moved") / "started" / next(iter(STARTED_COMMANDS))
    distances = iter([2, 1])
    monkeypatch.setattr(scores, "compute_frechet_distance", lambda *_: next(distances))
    run_command("train", f"--resume={run}", "--kimg=0.016")
    assert sorted(path.stem[-3:] for path in run.glob("network-snapshot-*")) == ["000", "016"]
