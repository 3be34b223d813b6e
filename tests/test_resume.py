import errno
import fcntl
import os
import random
import resource
import shutil
import signal
import time

import pytest
import torch

from aliasfree import load_snapshot
from training.components.updater import Updater
from training.run import state
from training.run.directory import STATE, RunDirectory

from support import (
    assert_same_run,
    get_error_line,
    get_only_run,
    launch_training,
    read_json_lines,
    run_command,
    wait_for_line,
    write_images,
    write_preset,
)

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def stateful_command(train, tmp_path):
    """A run with every kind of state: labels, mirroring, blur, accumulation and a p that moves."""
    preset = write_preset(tmp_path, ada_kimg=0.5, blur_sigma=1, blur_kimg=0.1, tick=0.024, kimg=0.2, batch=8)
    data = write_images(tmp_path / "classes", 11, classes="ab")
    return [*train, preset, f"--data={data}", "--cond", "--mirror", "--p=0.3", "--batch-gpu=4"]


def train_uninterrupted(command, tmp_path):
    run_command(*command, f"--outdir={tmp_path}/unbroken")
    return get_only_run(tmp_path, "unbroken")


def test_auto_resume_after_each_deadline_matches_an_uninterrupted_run(stateful_command, tmp_path):
    for _ in range(25):
        output = run_command(*stateful_command, "--auto-resume", "--max-hours=1e-9").stdout
    assert "Resuming at 0.192 kimg" in output
    assert_same_run(get_only_run(tmp_path), train_uninterrupted(stateful_command, tmp_path))
    assert "already complete" in run_command(*stateful_command, "--auto-resume").stdout
    run_command(*stateful_command, "--auto-resume", "--seed=1", "--kimg=0.008")
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_moved_run_directory_resumes(stateful_command, tmp_path):
    expected = train_uninterrupted(stateful_command, tmp_path)
    run_command(*stateful_command, "--kimg=0.104")
    (tmp_path / "moved").mkdir()
    for name in ("runs", "classes"):
        shutil.move(tmp_path / name, tmp_path / "moved")
    run_command("train", f"--resume={get_only_run(tmp_path, 'moved/runs')}", "--kimg=0.2")
    assert_same_run(get_only_run(tmp_path, "moved/runs"), expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_the_state(number, stateful_command, tmp_path):
    process = launch_training(*stateful_command, "--kimg=100")
    wait_for_line(process, "tick 2")
    process.send_signal(number)
    output = process.communicate()[0]
    assert process.returncode == 128 + number and "To continue" in output and "Traceback" not in output
    iteration = int(state.read_state(get_only_run(tmp_path))[1]["trainer.iteration"])
    assert iteration >= 7
    kimg = f"--kimg={max(iteration + 3, 18) * 8 / 1000}"  # Past the next R1 step.
    assert "Resuming" in run_command("train", f"--resume={get_only_run(tmp_path)}", kimg).stdout
    assert_same_run(get_only_run(tmp_path), train_uninterrupted([*stateful_command, kimg], tmp_path))


def test_sigkill_at_random_times_loses_no_state(stateful_command, tmp_path):
    """The state is saved at every iteration, so that many kills land inside a write."""
    kills = int(os.environ.get("KILLS", 4))
    stateful_command += [f"--kimg={kills / 10}", "--snap=2", "--metrics=eqt50k_int", "--metric-samples=2"]
    rng = random.Random(0)
    for _ in range(kills):
        process = launch_training(*stateful_command, "--auto-resume", f"--save-minutes={rng.choice([1e-9, 5])}")
        wait_for_line(process, "Disk:")
        time.sleep(rng.uniform(0, 0.5))
        process.kill()
        process.communicate()
    run, expected = get_only_run(tmp_path), train_uninterrupted(stateful_command, tmp_path)
    run_command("train", f"--resume={run}")
    assert_same_run(run, expected)
    assert {path.name for path in run.iterdir() if "tfevents" not in path.name} == {
        path.name for path in expected.iterdir() if "tfevents" not in path.name
    }
    actual, expected_results = (
        [line["results"] for line in read_json_lines(path / "metric-eqt50k_int.jsonl")] for path in (run, expected)
    )
    assert actual == expected_results


def test_full_disk_keeps_the_last_state(stateful_command, tmp_path):
    """A limit on the size of files makes writes fail part-way, as a full disk does."""
    run_command(*stateful_command, "--max-hours=1e-9")
    run, limits = get_only_run(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    before = (run / STATE).read_bytes()
    for size in random.Random(0).sample(range(len(before) - 100), 8):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            line = get_error_line("train", f"--resume={run}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "free space" in line and (run / STATE).read_bytes() == before and not list(run.glob(".*tmp*"))
    run_command("train", f"--resume={run}")
    assert_same_run(run, train_uninterrupted(stateful_command, tmp_path))


def test_run_directory_lock_refuses_a_second_writer(train, tmp_path):
    run_command(*train)
    with RunDirectory(get_only_run(tmp_path), None).lock():
        assert "Another run is training" in get_error_line("train", f"--resume={get_only_run(tmp_path)}", "--kimg=1")
    run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.02")


def test_without_locks_the_later_run_takes_over(train, tmp_path, monkeypatch):
    def fail_to_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def step(updater, batch, step=Updater.step):
        step(updater, batch)
        if updater.iteration == 2:
            with RunDirectory(get_only_run(tmp_path), None).lock():
                pass

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    monkeypatch.setattr(Updater, "step", step)
    assert "has taken over" in get_error_line(*train)
    assert len(read_json_lines(get_only_run(tmp_path) / "stats.jsonl")) == 1


def test_diverged_run_stops_and_keeps_its_last_good_state(train, tmp_path):
    run_command(*train)
    run = get_only_run(tmp_path)
    line = get_error_line("train", f"--resume={run}", "--kimg=1", "--glr=1e38", "--dlr=1e38")
    assert "diverged" in line and "0.016 kimg" in line
    assert all(tensor.isfinite().all() for tensor in state.read_state(run)[1].values())
    assert load_snapshot(run).provenance.kimg == 0.016
    run_command("train", f"--resume={run}", "--kimg=0.024", "--glr=0.001", "--dlr=0.001")


def test_invalid_resume_is_refused(train, tmp_path):
    run_command(*train)
    run = get_only_run(tmp_path)
    assert "batch = 4, which cannot change to 8" in get_error_line("train", f"--resume={run}", "--batch=8")
    assert f"Did you mean {run}" in get_error_line("train", f"--resume={run.parent}")
    (tmp_path / "pics").rename(tmp_path / "elsewhere")
    assert "Give its new path with --data" in get_error_line("train", f"--resume={run}")
    run_command("train", f"--resume={run}", f"--data={tmp_path / 'elsewhere'}")
    (tmp_path / "elsewhere/000.png").unlink()
    assert "does not hold the images" in get_error_line("train", f"--resume={run}")
    (run / STATE).write_bytes((run / STATE).read_bytes()[:-1])
    assert "truncated" in get_error_line("train", f"--resume={run}")
    (run / STATE).unlink()
    assert "--resume=" in get_error_line("train", f"--resume={run}")


def test_state_holds_no_momentum_that_adam_does_not_use(train, tmp_path):
    run_command(*train)
    tensors = state.read_state(get_only_run(tmp_path))[1]
    assert tensors["adam.D.b4.out.bias.step"].equal(torch.tensor(4.0)) and "adam.D.b4.out.bias.mean" not in tensors
