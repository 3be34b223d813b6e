"""Training in two real processes, over gloo."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from support import (
    DATA,
    assert_same_run,
    build_environment,
    compute_error,
    get_only_run,
    launch_training,
    read_final_state,
    read_json_lines,
    run_command,
    run_python,
    wait_for_line,
    write_backbone,
    write_images,
    write_preset,
)

pytestmark = pytest.mark.usefixtures("one_thread")

REPLICAS = """
import copy, json, sys, torch
from torch_utils import distributed
from torch_utils.launching import join_process_group, spawn_processes
from training.components.updater import build_updater
from training.components.loader import load_batches
from training.job import prepare_job

def work(address):
    with join_process_group(address):
        options = json.loads(sys.argv[4])
        job = prepare_job({"cfg": sys.argv[1], "data": sys.argv[2], "batch": 8, "batch_gpu": 4, **options})
        updater = build_updater(job.config, None, torch.device("cpu"))
        data = load_batches(job.dataset, 8, start=0, seed=0, mirror=True, workers=1)
        images, labels = next(data)
        gradients = [
            copy.deepcopy(updater.compute_gradients(phase, updater.split_batch(images, labels, index))[0])
            for index, phase in enumerate(updater.objective.phases)
        ]
        for _ in range(9):
            updater.step(next(data))
        name = f"{distributed.get_rank()}-of-{distributed.get_world_size()}"
        torch.save((gradients, updater.state_dict()), f"{sys.argv[3]}/{name}")
    return 0

if __name__ == "__main__":
    sys.exit(work("") or spawn_processes(2, work))
"""


@pytest.fixture
def two_process_command(train, tmp_path):
    return [*train, write_preset(tmp_path, ada_kimg=0.5, batch=8, tick=0.024, kimg=0.16), "--gpus=2", "--p=0.3"]


def wait_for_exit(process, status=0):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == status, output
    return output


def list_workers(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.parametrize(("recipe", "tolerances"), [("stylegan", (1e-5, 1e-3, 1e-5)), ("projected", (1e-2,))])
def test_two_processes_equal_one_that_accumulates_and_stay_identical(recipe, tolerances, train, tmp_path):
    options = json.dumps({"p": 0.5} | (write_backbone(tmp_path) if recipe == "projected" else {}))
    (tmp_path / "replicas.py").write_text(REPLICAS)
    run_file = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
    run_python(run_file, tmp_path / "replicas.py", tmp_path / "tiny.toml", tmp_path / "pics", tmp_path, options)
    single, first, second = (torch.load(tmp_path / name) for name in ("0-of-1", "0-of-2", "1-of-2"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # In the discriminator's step one process sees its magnitudes move twice, and each of two sees them move once.
    for actual, expected, tolerance in zip(first[0], single[0], tolerances, strict=True):
        assert actual.keys() == expected.keys()
        assert (
            compute_error(*(torch.cat([side[key].flatten() for key in actual]) for side in (actual, expected)))
            < tolerance
        )


def test_stopping_resuming_and_two_launchers(two_process_command, tmp_path):
    process = launch_training(*two_process_command, "--kimg=100")
    wait_for_line(process, "tick 1")
    process.terminate()
    assert wait_for_exit(process, 128 + signal.SIGTERM).count("To continue") == 1
    run = get_only_run(tmp_path)
    wait_for_exit(launch_training("train", f"--resume={run}", "--kimg=0.32"))
    assert "gpus2" in run.name and read_json_lines(run / "stats.jsonl")[0]["Loss/D/loss"]["num"] == 8

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        launch_training(
            *two_process_command,
            "--kimg=0.32",
            f"--outdir={tmp_path}/node{rank}",
            launcher=[*torchrun, f"--node-rank={rank}", "--"],
        )
        for rank in range(2)
    ]
    assert ["tick 1" in wait_for_exit(node) for node in nodes] == [True, False]
    assert not (tmp_path / "node1").exists()
    assert_same_run(run, get_only_run(tmp_path, "node0"))

    before = read_final_state(run)["G.synthesis.input.weight"].clone()
    assert "--gpus=1 --batch-gpu=4" in run_command("train", f"--resume={run}", "--gpus=1", "--kimg=0.344").stdout
    assert 0 < compute_error(read_final_state(run)["G.synthesis.input.weight"], before) < 0.02
    assert [line["Progress/tick"]["mean"] for line in read_json_lines(run / "stats.jsonl")] == list(range(15))


@pytest.mark.parametrize("target", ["worker", "launcher"])
def test_all_processes_stop_when_one_dies(target, two_process_command):
    process = launch_training(*two_process_command, "--kimg=1000")
    wait_for_line(process, "tick 1")
    children = list_workers(process)
    os.kill(children[1].pid if target == "worker" else process.pid, signal.SIGKILL)
    output = process.communicate(timeout=60)[0]  # The pipe closes when the last of them has gone.
    assert len(children) == 2 and process.returncode != 0 and "Error" in output and "Traceback" not in output


def test_metrics_are_the_same_in_two_processes(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("ALIASFREE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ALIASFREE_PORTABLE", "1")
    data = write_images(tmp_path / "real", 3, (64, 64))
    command = ["calc-metrics", f"--network={DATA / 'stylegan3-t-64.pkl'}", f"--data={data}", "--device=cpu"]
    command += ["--metrics=eqr50k,fd_pixels", "--num=5"]
    single = list(map(json.loads, run_command(*command).stdout.splitlines()))
    run_command(*command, "--gpus=2")
    for one, two in zip(single, map(json.loads, capfd.readouterr().out.splitlines()), strict=True):
        assert two["results"] == pytest.approx(one["results"], rel=1e-4) and two["num_gpus"] == 2
        assert (two["num_samples"], two["num_real"], two["data_key"]) == (5, one["num_real"], one["data_key"])


MEASURING = """
import sys
import torch
from aliasfree.extractors.networks import Thumbnail
from metrics.scores import compute_precision_recall
from torch_utils import distributed
from torch_utils.launching import join_process_group, spawn_processes
import training

def fail_once(self, rgb, forward=Thumbnail.forward):
    Thumbnail.forward = forward
    raise RuntimeError("unlucky")

def work(address):
    torch.manual_seed(0)
    sets = torch.randn(101, 8), torch.randn(77, 8) + 0.5, torch.device("cpu")
    single = compute_precision_recall(*sets)
    with join_process_group(address):
        assert compute_precision_recall(*sets) == single
        if distributed.get_rank() == 1:
            Thumbnail.forward = fail_once
        flags = dict(zip(["cfg", "data", "outdir"], sys.argv[1:]), batch=8)
        training.train(**flags)
    return 0

if __name__ == "__main__":
    sys.exit(spawn_processes(2, work))
"""


def test_metric_failure_on_one_rank_keeps_ranks_synchronized(train, tmp_path):
    (tmp_path / "script.py").write_text(MEASURING)
    command = [sys.executable, tmp_path / "script.py", *(flag.partition("=")[2] for flag in train[1:])]
    done = subprocess.run(command, env=build_environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "failed in process 1: unlucky" in done.stderr, done.stderr
    (result,) = read_json_lines(get_only_run(tmp_path) / "metric-fd_pixels.jsonl")
    assert (result["num_gpus"], result["num_real"]) == (2, 12)


DATA_LOSS = """
import logging, sys
from aliasfree.data import Dataset, DataUnavailableError
from torch_utils import distributed
import training

def read(self, index, mirrored=False, read=Dataset.read, calls=[]):
    calls.append(index)
    if distributed.get_rank() == 1 and len(calls) == 5:
        logging.getLogger("aliasfree").warning("A slow disk.")
    if distributed.get_rank() == 1 and len(calls) > 20:
        raise DataUnavailableError("The disk is gone.")
    return read(self, index, mirrored)

Dataset.read = read
if __name__ == "__main__":
    flags = dict(zip(["cfg", "data", "outdir"], sys.argv[1:]), batch=8, gpus=2, workers=1, kimg=1, metrics="none")
    try:
        training.train(**flags)
    except DataUnavailableError as error:
        sys.exit(str(error))
"""


def test_data_loss_in_one_process_saves_and_reaches_the_log(train, tmp_path):
    (tmp_path / "script.py").write_text(DATA_LOSS)
    command = [sys.executable, tmp_path / "script.py", *(flag.partition("=")[2] for flag in train[1:])]
    done = subprocess.run(command, env=build_environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    text = (get_only_run(tmp_path) / "log.txt").read_text()
    assert "Process 1: Warning: A slow disk." in text and "Error: The disk is gone." in text
    assert read_final_state(get_only_run(tmp_path))["trainer.iteration"] == 5
