"""`training.train`, and training on a `torch.utils.data.Dataset`."""

import logging
import multiprocessing
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

import aliasfree
import training
from aliasfree.data.torch_dataset import open_torch_dataset
from dnnlib import UserError
from training.components.loader import load_batches
from training.components.updater import Updater
from training.config.groups import GROUPS
from training.recipes.projected import ProjectedRecipe
from training.recipes.r3gan import R3GanRecipe

from support import (
    ROOT,
    assert_same_run,
    build_environment,
    get_error_line,
    get_only_run,
    read_final_state,
    read_pixels,
    run_command,
    write_preset,
)

pytestmark = pytest.mark.usefixtures("one_thread")
PIXELS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (6, 3, 16, 16), np.uint8))


class NoisyImages:
    classes = ("cat", "dog", "emu")

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        gain = (random.random() + np.random.rand() + torch.rand(())) / 3
        return PIXELS[index] / 255 * gain, 2 * (index % 2)


@pytest.fixture
def options(tmp_path):
    cfg = write_preset(tmp_path).removeprefix("--cfg=")
    return {"cfg": cfg, "outdir": tmp_path / "runs", "metrics": "none", "verbose": False}


def test_tiny_gan_learns_two_classes(options):
    """One class is bright on the left and the other at the top, so the labels must reach the images."""
    patterns = torch.full((2, 1, 8, 8), -0.8)
    patterns[0, :, :, :4] = patterns[1, :, :4] = 0.8
    labels = torch.arange(64) % 2
    data = TensorDataset(patterns[labels] + 0.05 * torch.randn(64, 1, 8, 8), labels)
    recipe = {"glr": 0.02, "dlr": 0.02, "gamma": 0.1, "aug": "noaug", "ema_kimg": 0.2, "magnitude_kimg": 0.2}
    run = training.train(data, **options, **recipe, cond=True, batch=16, kimg=4, tick=4, cmax=16)
    z, c = torch.randn(64, 8), torch.eye(2)[labels]
    first, last = (aliasfree.load_generator(path)(z, c) for path in run.snapshots)
    errors = [(images - patterns[labels]).square().mean().sqrt().item() for images in (first, last)]
    assert errors[0] > 0.7 and errors[1] < 0.45  # The best image that ignores the label has an error of 0.57.


def test_python_and_the_command_line_train_the_same_run(train, options, tmp_path):
    run_command(*train, "--metrics=none", "--mirror", "--batch-gpu=4", f"--outdir={tmp_path}/cli")
    run = training.train(tmp_path / "pics", **options, mirror=True, batch_gpu=4)
    assert_same_run(run.directory, get_only_run(tmp_path, "cli"))
    assert (run.kimg, run.is_complete, len(run.snapshots), run.best_snapshot) == (0.016, True, 2, None)
    assert "12 images" in training.describe_training(tmp_path / "pics", cfg=options["cfg"])


def test_dataset_with_random_transforms_resumes_exactly(options):
    options |= {"cond": True, "mirror": True, "kimg": 0.032}
    expected = training.train(NoisyImages(), **options, workers=1, desc="unbroken")
    stopped = training.train(NoisyImages(), **options, auto_resume=True, max_hours=1e-9)
    assert not stopped.is_complete and "training.train(" in get_error_line("train", f"--resume={stopped}")
    with pytest.raises(UserError, match="does not hold the images"):
        training.train(Subset(NoisyImages(), range(5)), resume=stopped)
    resumed = training.train(NoisyImages(), **options, auto_resume=True)
    assert resumed.directory == stopped.directory and resumed.load_model().provenance.class_names == ("cat", "emu")
    assert_same_run(resumed.directory, expected.directory)


def test_dataset_with_its_own_generator_is_found_again(options, capsys):
    class UnseededImages(NoisyImages):
        def __getitem__(self, index):
            return np.random.default_rng().random((16, 16))

    runs = [training.train(UnseededImages(), **options, auto_resume=True, kimg=kimg) for kimg in (0.004, 0.008)]
    assert runs[0].directory == runs[1].directory and "generator of its own" in capsys.readouterr().err


def test_dataset_whose_files_vanish_is_saved(options, tmp_path, monkeypatch):
    class FileImages(NoisyImages):
        def __getitem__(self, index):
            return np.load(tmp_path / "image.npy")

    def step(updater, batch, step=Updater.step):
        step(updater, batch)
        (tmp_path / "image.npy").unlink(missing_ok=True)

    np.save(tmp_path / "image.npy", PIXELS[0, 0])
    monkeypatch.setattr(Updater, "step", step)
    with pytest.raises(UserError, match=r"Cannot read item \d of `data` any more"):
        training.train(FileImages(), **options, kimg=1, workers=1)
    assert read_final_state(get_only_run(tmp_path))["trainer.iteration"] >= 1


def test_dataset_failure_ends_the_workers_while_its_traceback_is_alive(options, tmp_path, monkeypatch):
    """The interpreter keeps the last traceback. Surviving workers would hold the run's lock and block the exit."""

    def fail(*_):
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as failure:
        patch.setattr("training.components.loader._read_seeded_batch", fail)
        training.train(PIXELS, **options)
    assert failure.traceback and not multiprocessing.active_children()
    assert training.train(PIXELS, resume=get_only_run(tmp_path), verbose=False).is_complete


def test_random_transforms_differ_between_epochs():
    dataset = open_torch_dataset(Subset(NoisyImages(), [0]))
    pixels = next(load_batches(dataset, 4, start=0, seed=0, mirror=False, workers=1)).pixels
    assert len(pixels.unique(dim=0)) == 4


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image,
        lambda image: image / 255,
        lambda image: (image / 127.5 - 1, "label"),
        lambda image: image.double(),
        lambda image: image.permute(1, 2, 0).numpy(),
        lambda image: {"image": Image.fromarray(image.permute(1, 2, 0).numpy())},
    ],
)
def test_every_image_convention_gives_the_same_pixels(convert):
    dataset = open_torch_dataset(list(map(convert, PIXELS)))
    assert np.array_equal([dataset.read(index)[1] for index in range(6)], PIXELS.permute(0, 2, 3, 1))


def test_dataset_of_mixed_sizes_is_cropped_as_files_are(options, tmp_path):
    images = [
        Image.fromarray(image.permute(1, 2, 0).numpy()).resize((20 + 9 * i, 30)) for i, image in enumerate(PIXELS)
    ]
    (tmp_path / "files").mkdir()
    for index, image in enumerate(images):
        image.save(tmp_path / f"files/{index}.png")
    runs = [training.train(data, **options, kimg=0.004) for data in (images, tmp_path / "files")]
    assert np.array_equal(*(read_pixels(run.directory / "reals.png") for run in runs))


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (None, {}, "no data"),
        (iter(PIXELS), {}, "indexable"),
        ([], {}, "not empty"),
        (["a.png"], {}, "Item 0 of `data` holds a str"),
        (PIXELS[None], {}, r"shape \[6, 3, 16, 16\]"),
        ((PIXELS / 255 - 0.45) / 0.22, {}, "without normalizing"),
        (PIXELS * torch.nan, {}, "span nan"),
        (PIXELS, {"cond": True}, "no usable labels"),
        (PIXELS, {"gama": 1}, "Did you mean 'gamma'"),
        (PIXELS, {"batch": 6}, "`mbstd_group=2`"),
        (PIXELS, {"resume": ""}, "`resume` is empty"),
        (PIXELS, {"generator": 3}, "'generator' is 3"),
        (PIXELS, {"loss": "absent"}, "no loss 'absent'"),
        (PIXELS, {"recipe": "diffusion"}, "needs a noise schedule"),
    ],
)
def test_invalid_arguments_raise_user_error(data, arguments, message, options, tmp_path):
    with pytest.raises(UserError, match=message):
        training.train(data, **options, **arguments)
    assert not (tmp_path / "runs").exists()


def test_interrupt_saves_raises_and_restores_global_state(options, monkeypatch, capsys):
    def step(updater, batch, step=Updater.step):
        step(updater, batch)
        if updater.iteration == 3:
            signal.raise_signal(signal.SIGTERM)

    def get_global_state():
        flags = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
        return flags, torch.get_rng_state().tolist(), signal.getsignal(signal.SIGTERM), logging.getLogger().handlers[:]

    monkeypatch.setattr(Updater, "step", step)
    before = get_global_state()
    with pytest.raises(KeyboardInterrupt):
        training.train(PIXELS, **options | {"verbose": True})
    assert get_global_state() == before and "tick 1" in capsys.readouterr().out
    assert read_final_state(get_only_run(options["outdir"].parent))["trainer.iteration"] == 3


TORCHRUN_SCRIPT = """
import sys, torch, training

data = torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(0))
run = training.train(data, cfg=sys.argv[1], outdir=sys.argv[2], batch=8, kimg=0.008, metrics="none")
try:
    training.train(data, resume=run, batch=16)
except ValueError as error:
    print("refused", flush=True)
print("result", training.train(data, resume=run, kimg=0.016).kimg, flush=True)
"""


def test_successive_calls_under_torchrun(options, tmp_path):
    (tmp_path / "script.py").write_text(TORCHRUN_SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", tmp_path / "script.py", options["cfg"], options["outdir"]]
    result = subprocess.run(command, env=build_environment(), capture_output=True, text=True, timeout=300)
    assert [result.stdout.count(text) for text in ("refused", "result 0.016", "tick 1")] == [2, 2, 1], result.stderr
    assert "gpus2" in get_only_run(tmp_path).name


def test_manual_lists_every_option_with_its_default():
    rows = [line.split("|") for line in (ROOT / "docs/options.md").read_text().splitlines() if line.startswith("| `")]
    documented = {row[1].strip(" `").removeprefix("--").replace("-", "_"): row[2].strip(" `") for row in rows}
    for group in (*GROUPS.values(), ProjectedRecipe, R3GanRecipe):
        for key, field in group.model_fields.items():
            is_plain = field.default is not None and not isinstance(field.default, bool | dict | tuple)
            assert key in documented and (not is_plain or documented[key] == str(field.default)), key
