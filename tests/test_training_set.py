"""How calc-metrics finds a snapshot's data set."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from aliasfree import load, load_snapshot, save_snapshot
from aliasfree.checkpoints import Provenance
from aliasfree.data import open_dataset
from aliasfree.data.identity import compute_content_key
from metrics.training_set import open_training_data

from support import DATA, get_error_line, get_only_run, run_command, write_images

SNAPSHOT_NAME = "network-snapshot-000004.safetensors"
FLAGS = ["calc-metrics", "--metrics=fd_pixels", "--num=1"]


def write_snapshot(path, data_path, checkpoint="stylegan2-64", **provenance):
    snapshot = load_snapshot(DATA / f"{checkpoint}.pkl")
    snapshot.provenance = Provenance(training_set_kwargs={"path": str(data_path)}, **provenance)
    save_snapshot(snapshot, path)
    return path


def count_real_images(network, *flags):
    return json.loads(run_command(*FLAGS, f"--network={network}", *flags).stdout)["num_real"]


@pytest.fixture
def project(tmp_path):
    """A directory with three images in `photos`, and a run in `runs/00000`."""
    data = write_images(tmp_path / "project/photos", 3, (64, 64))
    (run := tmp_path / "project/runs/00000").mkdir(parents=True)
    options = {
        "data": str(data),
        "data_from_outdir": "../photos",
        "content_key": compute_content_key(open_dataset(data)),
    }
    (run / "training_options.json").write_text(json.dumps(options))
    write_snapshot(run / SNAPSHOT_NAME, "photos")
    return tmp_path / "project"


def test_data_is_found_through_the_run_options(project, monkeypatch):
    assert count_real_images(project / "runs/00000") == 3
    assert (
        count_real_images(shutil.copy(project / "runs/00000" / SNAPSHOT_NAME, project / "runs/00000/a.safetensors"))
        == 3
    )
    moved = project.rename(project.with_name("moved"))
    monkeypatch.chdir(moved / "runs/00000")
    assert count_real_images(".") == 3
    write_images(project / "photos", 5, (64, 64))  # Other images now have the original path.
    assert count_real_images(SNAPSHOT_NAME) == 3


def test_training_run_finds_its_converted_and_labeled_data(train, tmp_path):
    data = write_images(tmp_path / "photos", 6, (20, 30), "RGBA", classes=["dog", "cat"])
    flags = [flag for flag in train if not flag.startswith("--data")]
    run_command(*flags, f"--data={data}", "--resolution=16x16", "--cond", "--metrics=none", "--kimg=0.004")
    run = get_only_run(tmp_path)
    assert count_real_images(run) == 6
    assert json.loads(run_command("calc-metrics", f"--network={run}", "--metrics=eqt50k_int", "--num=1").stdout)[
        "labels_key"
    ]
    (data / "dog/000.png").rename(data / "cat/006.png")
    assert "differ from those" in get_error_line(*FLAGS, f"--network={run}")


def test_result_identifies_its_snapshot_and_setting(project):
    run = project / "runs/00000"
    first, second = (
        json.loads(run_command(*FLAGS, f"--network={run}", f"--precision={p}").stdout) for p in ("fp32", "bf16")
    )
    assert first["snapshot_key"] == hashlib.sha256((run / SNAPSHOT_NAME).read_bytes()).hexdigest()[:24]
    assert (first["bfloat16"], second["bfloat16"], first["labels_key"]) == (False, True, None)


def test_changed_data_is_refused_unless_given(project):
    Image.new("RGB", (64, 64)).save(project / "photos/001.png")
    message = get_error_line(*FLAGS, f"--network={project}/runs/00000")
    assert "differ from those that this run was trained on" in message and "--data" in message
    assert count_real_images(project / "runs/00000", f"--data={project}/photos") == 3


def test_bare_name_is_not_resolved_against_the_working_directory(project, monkeypatch):
    monkeypatch.chdir(project)
    shutil.copy(project / "runs/00000" / SNAPSHOT_NAME, project)
    assert "photos, was not found. Give the real images with --data" in get_error_line(
        *FLAGS, f"--network={SNAPSHOT_NAME}"
    )


def test_foreign_snapshot_does_not_get_the_runs_data(project):
    path = write_snapshot(project / "runs/00000/downloaded.safetensors", "ffhq.zip")
    assert "ffhq.zip, was not found" in get_error_line(*FLAGS, f"--network={path}")


def test_released_absolute_path_is_used(project):
    released = shutil.copy(next(DATA.glob("format-2/runs/*/network-snapshot-*")), project)
    assert "/example/data.zip, was not found" in get_error_line(*FLAGS, f"--network={released}")
    provenance = Provenance(training_set_kwargs={"path": str(project / "photos")})
    model = replace(load(project / "runs/00000", "cpu"), provenance=provenance, path=Path(released))
    assert len(open_training_data(model, None, needs_images=True, needs_labels=False)) == 3


def test_nvidia_run_options_are_used(project):
    options = {"training_set_kwargs": {"path": str(project / "photos")}}
    (project / "runs/00000/training_options.json").write_text(json.dumps(options))
    assert count_real_images(project / "runs/00000") == 3


@pytest.mark.parametrize("text", ["", "[]", '{"data": 5}', '{"data": "a\\u0000b"}'])
def test_invalid_run_options_error_names_the_data_flag(project, text):
    (project / "runs/00000/training_options.json").write_text(text)
    assert "with --data" in get_error_line(*FLAGS, f"--network={project}/runs/00000")


def test_missing_labels_give_a_caveat_or_an_error(tmp_path):
    flags = ["calc-metrics", "--metrics=eqt50k_int", "--num=1", f"--network={tmp_path}"]
    write_snapshot(tmp_path / SNAPSHOT_NAME, "photos", "stylegan3-t-32-gray-cond-freezed")
    assert "equally likely classes" in json.loads(run_command(*flags).stdout)["caveats"]
    write_snapshot(tmp_path / SNAPSHOT_NAME, "photos", "stylegan3-t-32-gray-cond-freezed", vector_labels=True)
    assert "label vectors are needed" in get_error_line(*flags)
