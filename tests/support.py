"""What several test modules share."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import aliasfree_cli
from training.run import state

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
CHECKPOINTS = ["stylegan3-t-64", "stylegan3-r-64", "stylegan3-t-32-gray-cond-freezed"]
STYLEGAN2 = ["stylegan2-64", "stylegan2-ada-32-cond"]
TINY = {"z_dim": 16, "w_dim": 16, "channel_base": 256, "channel_max": 12, "num_layers": 4, "margin_size": 4}


def load_reference(name):
    with np.load(DATA / f"{name}.npz") as file:
        return {key: torch.from_numpy(value) if value.dtype.kind != "U" else str(value) for key, value in file.items()}


def compute_error(actual, expected):
    """The relative L2 error."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def make_one_hot(classes, c_dim):
    return torch.eye(c_dim)[classes] if c_dim else torch.zeros(len(classes), 0)


def build_environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | variables


def run_python(code, *arguments, **variables):
    command = [sys.executable, "-X", "faulthandler", "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=build_environment(**variables), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def write_images(directory, count=12, size=(16, 16), mode="RGB", classes=()):
    """Random images, in a sub-directory for each of `classes` if there are any."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / (classes[index % len(classes)] if classes else "") / f"{index:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (*size, 4), np.uint8)).convert(mode).save(path)
    return directory


def write_preset(directory, **values):
    """The flag for a preset that trains in milliseconds."""
    values = {"cbase": 128, "cmax": 8, "batch": 4, "kimg": 0.016, "tick": 0.008, "device": "cpu"} | values
    lines = [f"{key} = {json.dumps(value)}" for key, value in values.items()]
    lines += ["[generator]", "z_dim = 8", "w_dim = 8"]
    if values.get("base") != "stylegan2":
        lines += ["num_layers = 3", "num_critical = 1", "margin_size = 2"]
    (directory / "tiny.toml").write_text("\n".join(lines))
    return f"--cfg={directory / 'tiny.toml'}"


def drop_overridden_flags(arguments):
    """Keep the last of each of `train`'s flags, so that a test can override those of a fixture."""
    arguments = list(map(str, arguments))
    if arguments[:1] != ["train"]:
        return arguments
    keys = [text.partition("=")[0] if text.startswith("--") else index for index, text in enumerate(arguments)]
    return [text for index, text in enumerate(arguments) if keys[index] not in keys[index + 1 :]]


def invoke_command(*arguments, verbatim=False):
    arguments = list(map(str, arguments)) if verbatim else drop_overridden_flags(arguments)
    return CliRunner().invoke(aliasfree_cli.main, arguments, catch_exceptions=False)


def run_command(*arguments):
    result = invoke_command(*arguments)
    assert result.exit_code == 0, result.output
    return result


def get_error_line(*arguments, verbatim=False):
    """The one line with which a command fails."""
    result = invoke_command(*arguments, verbatim=verbatim)
    assert result.exit_code != 0, result.output
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return line


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def get_only_run(tmp_path, outdir="runs"):
    (run,) = (tmp_path / outdir).glob("0*")
    return run


def launch_training(*arguments, launcher=(), **options):
    """Start `train.py` in a process of its own, without the command line's first word."""
    command = [sys.executable, *launcher, ROOT / "train.py", *drop_overridden_flags(arguments)[1:]]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A suite that a script starts in the background ignores SIGINT, and its children would inherit that.
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen(
        command, start_new_session=True, env=build_environment(OMP_NUM_THREADS="1"), **piped, **options
    )


def wait_for_line(process, text):
    """Read a process's output up to the line with `text`."""
    lines = []
    for line in process.stdout:
        if text in line:
            return
        lines.append(line)
    raise AssertionError(f"{text!r} never came:\n{''.join(lines)}")


def read_final_state(run):
    return state.read_state(run)[1]


def assert_same_run(run, other):
    """The same weights and optimisers, bit for bit, and the same logs apart from timings."""
    torch.testing.assert_close(read_final_state(run), read_final_state(other), rtol=0, atol=0)
    logs = [
        [
            {key: line[key]["mean"] for key in line if key.startswith(("Loss", "Progress"))}
            for line in read_json_lines(path)
        ]
        for path in (run / "stats.jsonl", other / "stats.jsonl")
    ]
    torch.testing.assert_close(*logs)
    steps = [
        [event.step for event in EventAccumulator(str(path)).Reload().Scalars("Progress/kimg")] for path in (run, other)
    ]
    assert steps[0] == steps[1]


def write_backbone(directory, name="test_efficientnet"):
    """The options of the projected recipe on a timm model with random weights and statistics."""
    import timm

    tensors = timm.create_model(name).state_dict()
    for key, tensor in tensors.items():
        if key.endswith(("running_mean", "running_var")):
            tensor.add_(torch.rand_like(tensor) / 4)
    save_file(tensors, path := directory / f"{name}.safetensors")
    return {"recipe": "projected", "backbone": name, "backbone_weights": str(path)}
