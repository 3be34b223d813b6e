"""A run never loses or replaces a user's work, and its log is complete."""

import json
import os
import shutil

import pytest
import torch
from PIL import Image, ImageOps
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from aliasfree import load_snapshot
from metrics import scores
from training.components.updater import Updater
from training.run.directory import STATE

from support import (
    assert_same_run,
    get_error_line,
    get_only_run,
    invoke_command,
    read_final_state,
    read_json_lines,
    run_command,
    write_images,
)

pytestmark = pytest.mark.usefixtures("one_thread")


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_stamps(run):
    return sorted(path.stem.removeprefix("network-snapshot-") for path in run.glob("network-snapshot-*"))


def read_best_name(run):
    return json.loads((run / "best-snapshot.json").read_text())["snapshot_pkl"]


def script_scores(monkeypatch, *values):
    remaining = iter(values)
    monkeypatch.setattr(scores, "compute_frechet_distance", lambda *_: next(remaining))


def write_bitmaps(directory, flip=False):
    """Uncompressed, so that other images have the same names and file sizes."""
    for path in sorted(write_images(directory).glob("*.png")):
        with Image.open(path) as image:
            (ImageOps.flip(image) if flip else image).save(path.with_suffix(".bmp"))
        path.unlink()
    return directory


@pytest.mark.parametrize(("flags", "later_scores"), [([], [3]), (["--metric-samples=8"], [30, 20])])
def test_best_snapshot_survives_a_copy_and_new_metric_settings(flags, later_scores, train, tmp_path, monkeypatch):
    script_scores(monkeypatch, 5, 2, 4, *later_scores)
    run_command(*train, "--snap=1", "--keep-snapshots=1")
    run = shutil.copytree(get_only_run(tmp_path), tmp_path / "copy", copy_function=shutil.copy)
    run_command("train", f"--resume={run}", "--kimg=0.02", *flags)
    assert list_stamps(run) == ["000000_012", "000000_020"]
    assert read_best_name(run) == "network-snapshot-000000_012.safetensors"


def test_result_does_not_apply_to_a_replaced_snapshot(train, tmp_path, monkeypatch):
    script_scores(monkeypatch, 5, 2, 4, 3)
    run_command(*train, "--snap=1")
    run = get_only_run(tmp_path)
    shutil.copy2(run / "network-snapshot-000000.safetensors", run / read_best_name(run))
    run_command("train", f"--resume={run}", "--kimg=0.02")
    assert read_best_name(run) == "network-snapshot-000000_020.safetensors"


def test_pruning_neither_counts_nor_deletes_user_files(train, tmp_path):
    run_command(*train, "--metrics=none")
    run = get_only_run(tmp_path)
    names = ["network-snapshot-nice.safetensors", "network-snapshot-000900.safetensors", ".tmp-notes", ".my.tmp"]
    for name in [*names, "network-snapshot-000000_008.safetensors"]:
        shutil.copy(run / "network-snapshot-000000.safetensors", run / name)
    run_command("train", f"--resume={run}", "--kimg=0.024", "--keep-snapshots=2")
    assert list_stamps(run) == ["000000_008", "000000_016", "000000_024", "000900", "nice"]
    assert all((run / name).exists() for name in names)


def test_restored_older_state_does_not_replace_later_snapshots(train, tmp_path):
    run_command(*train, "--snap=1")
    run = get_only_run(tmp_path)
    old_state = (run / STATE).read_bytes()
    run_command("train", f"--resume={run}", "--kimg=0.04")
    (run / STATE).write_bytes(old_state)
    stats = (run / "stats.jsonl").read_bytes()
    assert "fork the run" in get_error_line("train", f"--resume={run}", "--kimg=0.04", "--gamma=5")
    assert (run / "stats.jsonl").read_bytes() == stats


def test_fork_leaves_its_parent_alone_and_trains_as_the_parent_would(train, tmp_path):
    run_command(*train)
    run = get_only_run(tmp_path)
    before = read_files(run)
    command = ["train", f"--resume={run}", f"--outdir={tmp_path}/branch", "--gamma=50", "--auto-resume"]
    run_command(*command, "--kimg=0.04")
    assert "Resuming at 0.04" in run_command(*command, "--kimg=0.08").stdout
    run_command(*command[:2], f"--outdir={run.parent}", "--gamma=7")
    fork = get_only_run(tmp_path, "branch")
    assert read_files(run) == before and "gamma50" in fork.name
    assert list_stamps(next(run.parent.glob("00001-*gamma7"))) == ["000000"]
    assert read_json_lines(fork / "stats.jsonl")[0]["Progress/kimg"]["mean"] > 0.016

    run_command(*command[:2], f"--outdir={run.parent}/", "--kimg=0.02")  # The run's own outdir, and no other change.
    run_command(*command[:2], "--gamma=50", "--kimg=0.08")
    torch.testing.assert_close(read_final_state(fork), read_final_state(run), rtol=0, atol=0)


def test_other_data_of_the_same_shape_needs_a_fork(train, tmp_path):
    first, second = write_bitmaps(tmp_path / "first"), write_bitmaps(tmp_path / "second", flip=True)
    run_command(*train, f"--data={first}")
    run = get_only_run(tmp_path)
    assert "--outdir" in get_error_line("train", f"--resume={run}", f"--data={second}")
    assert "--outdir" in get_error_line(
        *train, f"--data={shutil.copytree(second, first, dirs_exist_ok=True)}", "--auto-resume"
    )

    gray = write_images(tmp_path / "gray", 5, (24, 20), "L")
    for index, data in enumerate((second, gray), 1):
        run_command("train", f"--resume={run}", f"--data={data}", f"--outdir={run.parent}", "--kimg=0.02")
        fork = next(run.parent.glob(f"0000{index}-*{data.name}*"))
        tensors = read_final_state(fork)
        assert (tensors["trainer.iteration"], tensors["adam.D.b4.out.bias.step"]) == (5, 5)
    assert "Resuming" in run_command("train", f"--resume={fork}", "--kimg=0.024").stdout
    alpha = write_images(tmp_path / "alpha", mode="RGBA")
    assert "has 4 channels" in get_error_line("train", f"--resume={run}", f"--data={alpha}", f"--outdir={tmp_path}")


def test_auto_resume_finds_its_data_by_any_spelling_or_by_content(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree("pics", "scratch/copy")
    (tmp_path / "link").symlink_to("pics")
    for spelling in ("pics", "pics/", "./pics", "scratch/../pics", "link", "scratch/copy"):
        run_command(*train, f"--data={spelling}", "--auto-resume", "--max-hours=1e-9", "--kimg=1", "--metrics=none")
    assert read_final_state(get_only_run(tmp_path))["trainer.iteration"] == 6
    run_command(*train, f"--data={write_images(tmp_path / 'other', 5)}", "--auto-resume")
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_run_inside_its_data_directory_resumes(train, tmp_path):
    command = [*train, f"--outdir={tmp_path}/pics/runs", "--auto-resume"]
    run_command(*command)
    assert "12 images" in run_command(*command, "--kimg=0.02").stdout
    assert read_final_state(get_only_run(tmp_path, "pics/runs"))["trainer.iteration"] == 5


@pytest.mark.parametrize("stride", [1, 2])
def test_vanished_data_saves_then_stops_with_the_cause(stride, train, tmp_path, monkeypatch):
    def step(updater, batch, step=Updater.step):
        step(updater, batch)
        if updater.iteration == 3:
            for path in sorted((tmp_path / "pics").iterdir())[::stride]:
                path.unlink()

    train += ["--kimg=0.06", "--tick=1", "--metrics=none"]
    with monkeypatch.context() as patch:
        patch.setattr(Updater, "step", step)
        message = get_error_line(*train)
    run = get_only_run(tmp_path)
    assert "pics" in message and message in (run / "log.txt").read_text()
    assert load_snapshot(run).provenance.kimg * 250 == pytest.approx(read_final_state(run)["trainer.iteration"].item())
    assert read_final_state(run)["trainer.iteration"] >= 3
    write_images(tmp_path / "pics")
    run_command("train", f"--resume={run}")
    run_command(*train, f"--outdir={tmp_path}/unbroken")
    assert_same_run(run, get_only_run(tmp_path, "unbroken"))


def test_log_holds_planning_warnings_and_unexpected_errors(train, tmp_path, monkeypatch):
    def fail(*_):
        raise ZeroDivisionError("unexpected")

    (tmp_path / "pics/bad\x1b[2J.png").write_text("not an image")
    monkeypatch.setattr(Updater, "step", fail)
    with pytest.raises(ZeroDivisionError):
        run_command(*train)
    text = (get_only_run(tmp_path) / "log.txt").read_text()
    assert "Warning: Skipping bad" in text and "\x1b" not in text and "ZeroDivisionError: unexpected" in text


def test_snapshot_holds_no_absolute_path(train, tmp_path):
    run_command(*train)
    source = get_only_run(tmp_path) / "network-snapshot-000000.safetensors"
    run_command(*train, f"--resume={source}", f"--outdir={tmp_path}/tuned")
    assert not any(os.fsencode(tmp_path) in path.read_bytes() for path in tmp_path.rglob("network-snapshot-*"))


@pytest.mark.parametrize("module", [event_accumulator, plugin_event_accumulator])
def test_open_tensorboard_follows_a_resumed_run(module, train, tmp_path, monkeypatch):
    def step(updater, batch, step=Updater.step):
        if updater.iteration == 6:
            raise KeyboardInterrupt
        step(updater, batch)

    with monkeypatch.context() as patch:  # The state is from 4 images, and the log reaches 20.
        patch.setattr(Updater, "step", step)
        assert "Aborted" in invoke_command(*train, "--kimg=1", "--metrics=none").output
    reader = module.EventAccumulator(str(get_only_run(tmp_path))).Reload()
    read_points = getattr(reader, "Scalars", None) or reader.Tensors
    assert [point.step for point in read_points("Loss/G/loss")] == [4, 12, 20]
    run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.028", "--tick=0.012")
    reader.Reload()
    assert [point.step for point in read_points("Loss/G/loss")] == [4, 16, 28]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--freezed=9999"], "has 7 layers"),
        (["--aug=noaug", "--augpipe=color"], "--augpipe has no effect with --aug=noaug"),
        (["--metrics=none", "--metric-samples=5"], "--metric-samples has no effect"),
        (["--dinov2=small"], "--dinov2 has no effect with --metrics=fd_pixels"),
        (["--resume="], "--resume"),
        (["--metrics="], "--metrics"),
        (["--metrics=,"], "metrics"),
        (["--outdir=~nouser/x"], "nouser"),
    ],
)
def test_inapplicable_flag_is_refused(flags, message, train, tmp_path):
    assert message in get_error_line(*train, *flags)
    assert not (tmp_path / "runs").exists()


def test_flag_that_nvidia_ignores_gets_a_notice(train):
    output = run_command(*train, "--aug=noaug", "--p=0.2", "--target=0.6", "--nobench=1", "--dry-run").stderr
    assert all(f"--{name} has no effect" in output for name in ("p", "target", "nobench"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, "torchrun on each node"),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}, "SLURM_NTASKS is 2"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "a job of its own"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "x"}, "MASTER_PORT is 'x'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "less than WORLD_SIZE"),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),  # A batch script.
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "0"}, None),
    ],
)
def test_launcher_environment(variables, message, train, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if message:
        assert message in get_error_line(*train) and not (tmp_path / "runs").exists()
    else:
        assert "tick 0" in run_command(*train, "--kimg=0.004", "--metrics=none").stdout


def test_single_task_may_start_processes(train, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert "--gpus=2" in run_command(*train, "--gpus=2", "--batch=8", "--dry-run").stdout
