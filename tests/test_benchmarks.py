"""The benchmarks that are meant for a GPU, run on a CPU."""

import subprocess
import sys
from types import SimpleNamespace

import torch

from benchmarks import gpu_tuning
from torch_utils.ops.filtered_lrelu import tensor_core
from torch_utils.ops.filtered_lrelu.tensor_core import Tuning
from torch_utils.ops.filtered_lrelu.variant import Mode

from support import build_environment


def test_sweep_reports_the_time_of_each_tuning_and_pass(monkeypatch):
    """Each launch advances a fake clock by a duration that encodes the constants of its build."""
    durations = []

    def encode_duration(output_blocks, min_blocks, mode):
        return 1000 * output_blocks + 10 * min_blocks + mode

    def load_function(options):
        defines = dict(option.removeprefix("-D").split("=") for option in options)
        duration = encode_duration(int(defines["OUTPUT_BLOCKS"]), int(defines["MIN_BLOCKS"]), Mode[defines["MODE"]])
        return SimpleNamespace(launch=lambda *_: durations.append(duration), resident_blocks=8)

    def measure_seconds(function, device):
        durations.clear()
        function()
        return sum(durations) / 1e6

    monkeypatch.setattr(tensor_core, "load_functions", lambda _, builds, *__: [load_function(b[0]) for b in builds])
    monkeypatch.setattr(gpu_tuning, "measure_graph_seconds", measure_seconds)
    monkeypatch.setattr(gpu_tuning, "TUNINGS", [None, Tuning(1, 12), Tuning(4, 8)])
    monkeypatch.setattr(gpu_tuning, "LAYERS", (0, 12))
    header, *rows = (line.strip() for line in gpu_tuning.sweep_tunings("T-32", torch.device("cpu")).splitlines()[1:])
    assert header.count("up 2") == 2
    assert {row[:8].strip(): list(map(int, row[8:].split())) for row in rows} == {
        "default": [encode_duration(*tensor_core.get_tuning(2, 1, mode), mode) for mode in Mode] * 2,
        "(1, 12)": [1120, 1121, 1122] * 2,
        "(4, 8)": [4080, 4081, 4082] * 2,
    }


def test_the_gpu_check_runs_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device=cpu"]
    process = subprocess.run(command, env=build_environment(), capture_output=True, text=True)
    assert process.returncode == 0 and "ok    time training T-32" in process.stdout, process.stdout + process.stderr
