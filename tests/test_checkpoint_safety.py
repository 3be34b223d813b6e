"""Loading refuses non-finite weights, and saving writes no private paths."""

import math
from unittest import mock

import pytest
import safetensors.torch
import torch

import legacy
from aliasfree import Snapshot, load_generator, load_snapshot, save_snapshot
from aliasfree.checkpoints import Provenance, container, exporting
from aliasfree.checkpoints.snapshot import is_finite
from aliasfree.extractors import files
from aliasfree.families import StyleGAN2Config
from aliasfree.networks import Discriminator, DiscriminatorConfig, Generator
from dnnlib import UserError
from dnnlib.errors import FormatError

from support import run_command

SAVERS = {"model.safetensors": save_snapshot, "model.pkl": exporting.save_pickle}


@pytest.fixture
def snapshot():
    shared = {"img_size": (8, 8), "channel_max": 2, "map_depth": 1}
    G_ema, G = (Generator(StyleGAN2Config(**shared, z_dim=2, w_dim=32)).requires_grad_(False) for _ in range(2))
    D = Discriminator(DiscriminatorConfig(**shared))
    return Snapshot(G_ema, G, D, provenance=Provenance(training_set_kwargs={"path": "data"}))


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_non_finite_generator_is_refused(name, value, snapshot, tmp_path):
    snapshot.G_ema.mapping.w_avg[3] = value
    SAVERS[name](snapshot, tmp_path / name)
    with pytest.raises(UserError, match=r"G_ema\.mapping\.w_avg has an infinite or NaN value"):
        load_generator(tmp_path / name)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("part", ["G", "D", "augment_pipe"])
def test_other_parts_are_checked_only_when_loaded(name, part, snapshot, tmp_path):
    snapshot.augment_pipe = {"p": torch.zeros(())}
    tensors = snapshot.augment_pipe if part == "augment_pipe" else getattr(snapshot, part).state_dict()
    next(iter(tensors.values())).fill_(math.nan)
    SAVERS[name](snapshot, tmp_path / name)
    with mock.patch("aliasfree.checkpoints.snapshot.is_finite", wraps=is_finite) as check:
        assert len(load_generator(tmp_path / name).state_dict()) == check.call_count
    for load in (load_snapshot, legacy.load_network_pkl):
        with pytest.raises(UserError, match=rf"tensor {part}\..* infinite or NaN"):
            load(tmp_path / name)


@pytest.mark.parametrize(("dtype", "message"), [(torch.float64, "infinite"), (torch.complex64, "dtype")])
def test_weight_that_float32_cannot_hold_is_refused(dtype, message, snapshot, tmp_path):
    save_snapshot(snapshot, path := tmp_path / "model.safetensors")
    header, tensors = container.read_container(path, "snapshot", 2)
    tensors["G_ema.mapping.w_avg"] = torch.full((32,), 1e300, dtype=torch.float64).to(dtype)
    container.write_container(path, "snapshot", 2, header, tensors)
    with pytest.raises(UserError, match=message):
        load_generator(path)


def test_non_finite_extractor_weight_is_refused(tmp_path):
    safetensors.torch.save_file({"weight": torch.tensor([1, math.nan])}, tmp_path / "weights")
    with pytest.raises(FormatError, match="'weight' has an infinite or NaN"):
        files.read_tensors(tmp_path / "weights")


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    "path", ["/home/PRIVATE/cats", "/home/PRIVATE/cats/", r"C:\PRIVATE\cats", "~PRIVATE/cats", "file:///PRIVATE/cats"]
)
def test_saved_provenance_has_only_base_names(name, path, snapshot, tmp_path):
    snapshot.provenance = Provenance(
        training_set_kwargs={"path": path, "label_file": path, "nested": {"paths": [path]}, "xflip": True},
        class_names=("/home/PRIVATE/dog", "AC/DC"),
        ancestors=(path, "https://PRIVATE:PRIVATE@host.invalid/a.pkl?key=PRIVATE"),
    )
    SAVERS[name](snapshot, tmp_path / name)
    assert b"PRIVATE" not in (tmp_path / name).read_bytes() and snapshot.provenance.ancestors[0] == path
    actual = load_snapshot(tmp_path / name).provenance
    assert actual.training_set_kwargs.items() >= {"path": "cats", "label_file": "cats", "xflip": True}.items()
    assert (actual.class_names, actual.ancestors) == (("dog", "AC/DC"), ("cats", "https://host.invalid/a.pkl"))


@pytest.mark.parametrize("name", SAVERS)
def test_export_removes_the_path_of_an_older_snapshot(name, snapshot, tmp_path):
    save_snapshot(snapshot, source := tmp_path / "old.safetensors")
    header, tensors = container.read_container(source, "snapshot", 2)
    header["provenance"]["training_set_kwargs"]["path"] = "/home/PRIVATE/cats.zip"
    container.write_container(source, "snapshot", 2, header, tensors)
    run_command("export", f"--network={source}", f"--output={tmp_path / name}")
    contents = (tmp_path / name).read_bytes()
    assert b"PRIVATE" not in contents and b"cats.zip" in contents


def test_pickle_keeps_provenance_and_augmentation_state(snapshot, tmp_path):
    snapshot.provenance = Provenance(kimg=1.5, class_names=("a", "b"), ancestors=("base.pkl",), vector_labels=True)
    snapshot.augment_pipe = {"p": torch.tensor(0.25)}
    exporting.save_pickle(snapshot, tmp_path / "model.pkl")
    actual = load_snapshot(tmp_path / "model.pkl")
    assert actual.provenance == snapshot.provenance and actual.augment_pipe == {"p": 0.25}
