"""Classes and label vectors, as `--class` and as `label`."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import aliasfree
from aliasfree.checkpoints import Provenance
from aliasfree.conditioning import encode_label, resolve_label
from aliasfree.families import DiffusionConfig
from aliasfree.generation import draw_latents, sample_ws
from aliasfree.images import to_pixels
from dnnlib import UserError

from support import DATA, get_error_line, read_pixels, run_command, write_images

NVIDIA_CHECKPOINT = DATA / "stylegan2-ada-32-cond.pkl"
VECTOR = [0.2, -1, 3]
YEARS, ONE_BASED = ("1990", "2020"), ("1", "2", "3")


@pytest.fixture
def vector_checkpoint(tmp_path):
    snapshot = aliasfree.Snapshot(
        aliasfree.load_generator(NVIDIA_CHECKPOINT), provenance=Provenance(vector_labels=True)
    )
    aliasfree.save_snapshot(snapshot, path := tmp_path / "G.safetensors")
    return path


def test_vector_label_reaches_generator(vector_checkpoint, tmp_path):
    model = aliasfree.load(vector_checkpoint, "cpu")
    (expected,) = to_pixels(model.G(draw_latents([5], model.G.z_dim), torch.tensor([VECTOR]), noise_mode="const"))
    images = [model.images(5, label=label)[0] for label in (VECTOR, np.array(VECTOR), torch.tensor(VECTOR))]
    images += aliasfree.generate_images(model.G, [5], label=VECTOR)
    for path in (vector_checkpoint, NVIDIA_CHECKPOINT):
        run_command(
            "gen-images", f"--network={path}", "--seeds=5", "--class=0.2,-1,3", f"--outdir={tmp_path / path.stem}"
        )
        images.append(read_pixels(tmp_path / path.stem / "seed0005.png"))
    assert abs(np.stack(images).astype(int) - expected).max() <= 1
    assert "vectors of length 3" in run_command("info", vector_checkpoint).stdout


@pytest.mark.parametrize(
    "command",
    [
        ["gen-video", "--seeds=0", "--w-frames=1"],
        ["mix", "--rows=0", "--cols=1"],
        ["sticking", "--num=2"],
        ["nearest", "--seeds=0", "--data=photos", "--features=pixels"],
    ],
)
def test_every_command_takes_vector(command, vector_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", 3, (32, 32), classes="abc")
    assert "a vector of 3" in get_error_line(*command, f"--network={vector_checkpoint}", "--class=1")
    run_command(*command, f"--network={vector_checkpoint}", "--class=-0.2,-1,3")


def test_projection_starts_from_vector(vector_checkpoint, tmp_path):
    target = write_images(tmp_path, 1) / "000.png"
    assert "needs a label vector" in get_error_line("project", f"--network={vector_checkpoint}", f"--target={target}")
    G = aliasfree.load_generator(vector_checkpoint)
    z = torch.from_numpy(np.random.default_rng(0).standard_normal((1, G.z_dim), np.float32))
    expected = G.mapping(z, torch.tensor([VECTOR]))[0, 0]
    torch.testing.assert_close(sample_ws(G, tuple(VECTOR), 1)[0], expected)


@pytest.mark.parametrize(
    ("spec", "class_names", "expected"),
    [
        ("2020", YEARS, 1),
        (2020, YEARS, 1),
        ("0", YEARS, 0),
        ("1", ONE_BASED, 0),
        (3, ONE_BASED, 2),
        ("2", ("01", "02", "03"), 1),
        ("1,0", ("a", "1,0"), 1),
        (np.int64(1), ("a", "b"), 1),
        ([0, 1], ("a", "b"), (0, 1)),
    ],
)
def test_class_name_precedes_index(spec, class_names, expected):
    assert resolve_label(spec, len(class_names), class_names) == expected


@pytest.mark.parametrize(
    ("spec", "class_names", "message"),
    [
        ("0", ONE_BASED, "Give `label` one of 1, 2, 3"),
        (1, ONE_BASED, "both a class index and"),
        ("2000", YEARS, "no class 2000"),
        ("9" * 5000, YEARS, "no class"),
        ([0.5, 0.5], YEARS, "trained on classes"),
        ("1,2,3", (), "has length 3"),
        ("1,nan", (), "finite"),
        ("1,1e30", (), "finite"),
        ("1,a", (), "not a vector"),
    ],
)
def test_ambiguous_or_invalid_label_is_refused(spec, class_names, message):
    with pytest.raises(UserError, match=message):
        resolve_label(spec, len(class_names) or 2, class_names)


def test_scalar_label():
    assert [resolve_label(spec, 1, vector_labels=True) for spec in ("0", "3", 0.5)] == [(0,), (3,), (0.5,)]
    assert [resolve_label(spec, 1) for spec in ("0", "0.0", [3])] == [0, (0,), (3,)]


def test_diffusion_model_takes_only_one_hot_vector():
    G = SimpleNamespace(c_dim=2, config=DiffusionConfig.model_construct())
    assert encode_label(G, (0, 1)).tolist() == [[0, 1]]
    with pytest.raises(UserError, match="embeds a class"):
        encode_label(G, (0.4, 0.6))
