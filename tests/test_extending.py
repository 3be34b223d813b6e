"""The examples, and extensions from outside the project."""

import functools
import re
import runpy
import subprocess
import sys
import tomllib

import pytest
import torch
from torch import nn

import aliasfree
import training
from dnnlib import UserError
from training.job import prepare_job
from training.recipes.adversarial import AdversarialObjective
from training.run.data_source import DataSource
from training.worker import run_worker

from support import (
    ROOT,
    assert_same_run,
    build_environment,
    get_error_line,
    read_final_state,
    read_pixels,
    write_images,
    write_preset,
)

pytestmark = pytest.mark.usefixtures("one_thread")
EXAMPLES = ROOT / "examples"


@pytest.fixture
def options(tmp_path):
    data = write_images(tmp_path / "images", classes="ab")
    sizes = {"cbase": 128, "cmax": 8, "batch": 8, "batch_gpu": 4, "tick": 0.008}
    return sizes | {"data": data, "outdir": tmp_path / "runs", "metrics": "none", "device": "cpu", "verbose": False}


@pytest.fixture
def tiny_options(options, tmp_path):
    return options | {"cfg": write_preset(tmp_path).removeprefix("--cfg=")}


@pytest.fixture
def site_directory(tmp_path):
    """The metadata that installing the examples leaves."""
    groups = tomllib.loads((EXAMPLES / "pyproject.toml").read_text())["project"]["entry-points"]
    (metadata := tmp_path / "site/examples-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: examples\nVersion: 1\n")
    sections = [f"[{group}]\n{name} = {module}\n" for group in groups for name, module in groups[group].items()]
    (metadata / "entry_points.txt").write_text("".join(sections))
    return metadata.parent


def run_cli(*arguments, search_path=()):
    environment = build_environment(PYTHONPATH=":".join(map(str, [ROOT, *search_path])), OMP_NUM_THREADS="1")
    command = [sys.executable, "-m", "aliasfree_cli", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def train_with_a_stop(**options):
    """Asserts that stopping and resuming changes nothing, and returns the resumed run."""
    expected = training.train(**options, kimg=0.04)
    stopped = training.train(**options, kimg=0.016)
    torch.rand(1)
    resumed = training.train(resume=stopped, kimg=0.04, verbose=False)
    assert_same_run(resumed.directory, expected.directory)
    return resumed


def test_installed_extensions_train_on_two_processes_resume_and_generate(options, site_directory, tmp_path):
    def run_installed(*arguments):
        result = run_cli(*arguments, search_path=[site_directory, EXAMPLES])
        assert result.returncode == 0, result.stderr

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if key != "verbose"]
    run_installed("train", *flags, "--model=dcgan", "--loss=hinge", "--cond", "--gpus=2", "--kimg=0.016")
    (run,) = (tmp_path / "runs").iterdir()
    run_installed("gen-images", f"--network={run}", "--seeds=0", "--class=b", f"--outdir={tmp_path}")
    assert read_pixels(tmp_path / "seed0000.png").std() > 0 and read_final_state(run)["trainer.iteration"] == 2
    missing = run_cli("train", f"--resume={run}")
    assert missing.returncode == 1 and "no generator family 'dcgan'" in missing.stderr


def test_family_with_batch_normalization_and_dropout(options, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import custom_generator

    run = train_with_a_stop(**options, model="dcgan", generator={"width": 6}, cond=True)
    snapshot = aliasfree.load_snapshot(run)
    assert snapshot.G_ema.config == custom_generator.DcganConfig(img_size=(16, 16), c_dim=2, width=6)
    current, averaged = (G.synthesis.module.layers[1] for G in (snapshot.G, snapshot.G_ema))
    assert 0 < torch.dist(averaged.running_mean, current.running_mean) < current.running_mean.norm() / 10
    assert averaged.num_batches_tracked.equal(torch.tensor(5 * 2 * 2))  # Iterations, phases and micro-batches.

    model = run.load_model()
    assert model.latents(model.latents(0, label="b"), trunc=0.5).equal(model.latents(0, label="b", trunc=0.5))

    tuned = training.train(**options, resume=run.snapshots[-1], kimg=0.008, glr=0)
    actual = aliasfree.load_snapshot(tuned).G.synthesis.module.layers[4].weight
    assert actual.equal(snapshot.G.synthesis.module.layers[4].weight)


def test_loss_is_used_and_stored_with_its_settings(tiny_options, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import custom_loss  # noqa: F401

    run = train_with_a_stop(**tiny_options, loss="hinge", loss_settings={"margin": 50}, aug="noaug")
    last = run.read_stats()[-1]
    assert last["Loss/D/loss"] == pytest.approx(100, abs=1)
    with pytest.raises(UserError, match="loss = hinge, which cannot change"):
        training.train(resume=run, loss="logistic")
    fork = training.train(resume=run, loss="logistic", outdir=tiny_options["outdir"], kimg=0.048, verbose=False)
    assert fork.read_stats()[-1]["Loss/D/loss"] < 2
    with pytest.raises(UserError, match="Did you mean 'margin'"):
        training.train(**tiny_options, loss="hinge", loss_settings={"margn": 1})


def test_documented_recipe(tiny_options, tmp_path):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    (tmp_path / "smooth.py").write_text(source)
    runpy.run_path(str(tmp_path / "smooth.py"))
    run = train_with_a_stop(**tiny_options, recipe="smooth", tv_weight=0.5)
    assert run.config.recipe.tv_weight == 0.5
    assert ["Loss/tv" in tick for tick in run.read_stats()] == [True, False, True, False, True]


def test_patched_loss_is_not_replaced_on_resuming(tiny_options, monkeypatch):
    @functools.wraps(AdversarialObjective.compute_generator_loss)
    def compute_generator_loss(self, inputs):
        return training.Loss(self.generate_images(inputs)[0].square().mean())

    with monkeypatch.context() as patch:
        patch.setattr(AdversarialObjective, "compute_generator_loss", compute_generator_loss)
        run = train_with_a_stop(**tiny_options)
        job = prepare_job({key: str(tiny_options[key]) for key in ("cfg", "data", "outdir")})
    with pytest.raises(UserError, match="patched in the main process, but not in its workers"):
        run_worker(DataSource(), job)
    assert "objective.compute_generator_loss" in get_error_line("train", f"--resume={run}", "--kimg=1")


@aliasfree.register_family("mean-image")
class MeanImageConfig(aliasfree.FamilyConfig):
    """Neither a GAN nor a diffusion model."""

    default_recipe = "regression"

    def build(self):
        G = aliasfree.BaseGenerator(self)
        G.image = nn.Parameter(torch.ones(self.img_channels, *self.img_size))
        return G

    def sample(self, G, seeds, c, sampler):
        return G.image.expand(len(seeds), -1, -1, -1)


@training.register_recipe("regression")
class RegressionRecipe(training.Recipe):
    def build(self, context):
        def compute_loss(inputs):
            return training.Loss((context.G.image - aliasfree.images.from_pixels(inputs["pixels"])).square().mean())

        phase = training.Phase("fit", "G", lambda batch: {"pixels": batch.pixels}, compute_loss)
        return training.Objective({"G": context.G}, {"G": training.Adam(0.2)}, [phase])


def test_recipe_and_family_that_share_nothing_with_ours(options):
    run = train_with_a_stop(**options | {"metrics": "fd_pixels"}, model="mean-image")
    losses = [tick["Loss/fit/loss"] for tick in run.read_stats()]
    assert losses == sorted(losses, reverse=True) and run.best_snapshot == run.snapshots[-1]
    assert run.load_model().images([0])[0].size == (16, 16)


def test_invalid_registrations(tmp_path):
    with pytest.raises(UserError, match="already a loss 'logistic'"):
        training.register_loss("logistic")(type("Other", (training.AdversarialLoss,), {}))

    class Unregistered(MeanImageConfig):
        pass

    with pytest.raises(UserError, match="Unregistered is not registered"):
        aliasfree.save_snapshot(aliasfree.Snapshot(Unregistered(img_size=(8, 8)).build()), tmp_path / "G.safetensors")
