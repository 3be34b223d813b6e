"""A run's best snapshot, comparing runs, and the directory for the Hugging Face Hub."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

from aliasfree import load, load_snapshot, save_snapshot
from aliasfree.checkpoints import Provenance, locate_checkpoint

from support import DATA, get_error_line, read_pixels, run_command, write_images

NAMES = [f"network-snapshot-00000{kimg}.pkl" for kimg in range(3)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, scores, **options):
    """As NVlabs/stylegan3 writes it. The middle snapshot is another model than the others."""
    (run := Path(name)).mkdir()
    for snapshot, config in zip(NAMES, "trt", strict=True):
        shutil.copy(DATA / f"stylegan3-{config}-64.pkl", run / snapshot)
    (run / "training_options.json").write_text(json.dumps({"batch_size": 4, "run_dir": name, **options}))
    records = [
        {"results": {"fid50k_full": score}, "snapshot_pkl": key} for key, score in zip(NAMES, scores, strict=False)
    ]
    (run / "metric-fid50k_full.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return run


def test_best_names_the_lowest_distance_that_still_exists():
    run = write_run("a", [30, 10, 20])
    assert load("a/best", "cpu").G.config.preset == "stylegan3-r"
    assert "is an input" in get_error_line("export", "--network=a/best", f"--output=a/{NAMES[1]}", "--overwrite")
    lines = run_command("info", "a").stdout.splitlines()
    assert {
        f"File:        a/{NAMES[2]}",
        "Scores:      fid50k_full 20",
        f"Best:        {NAMES[1]}: fid50k_full 10",
    } <= set(lines)
    (run / NAMES[1]).unlink()
    assert locate_checkpoint("a/best").name == NAMES[2]
    assert "has no best snapshot" in get_error_line("gen-images", f"--network={write_run('b', [])}/best", "--seeds=0")


def test_best_of_our_own_run_works_in_other_commands():
    run = shutil.copytree(next((DATA / "format-2/started").glob("00000-*")), Path("run"))
    best = json.loads((run / "best-snapshot.json").read_text())["snapshot_pkl"]
    shutil.copy(run / best, run / "network-snapshot-000009.safetensors")
    assert json.loads(run_command("info", "run/best", "--json").stdout)["file"] == f"run/{best}"
    assert best in run_command("calc-metrics", "--network=run/best", "--metrics=eqt50k_int", "--num=2").stdout
    data = write_images(Path("photos"), classes=("a", "b"))
    run_command(
        "train", "--resume=run/best", f"--data={data}", "--kimg=0.004", "--batch=4", "--metrics=none", "--outdir=new"
    )
    assert load(next(Path("new").glob("0*")), "cpu").provenance.ancestors == (best,)


def test_runs_are_compared_by_what_differs():
    runs = (
        write_run("00007-a", [30, 10, 20], loss={"gamma": 2.0}),
        write_run("b", [5], loss={"gamma": 8.5}, mirror=True),
    )
    rows = [re.split(r" {2,}", line) for line in run_command("info", *runs).stdout.splitlines()]
    assert rows == [
        ["", "00007", "b"],
        ["loss.gamma", "2", "8.5"],
        ["mirror", "-", "True"],
        ["kimg reached", "2", "2"],
        ["best snapshot", NAMES[1], NAMES[0]],
        ["fid50k_full", "10", "5"],
    ]
    assert "conv_kernel" in run_command("info", *(DATA / f"stylegan3-{config}-64.pkl" for config in "tr")).stdout


def test_hub_directory_has_a_card_whose_command_works():
    snapshot = load_snapshot(DATA / "stylegan3-t-32-gray-cond-freezed.pkl")
    snapshot.provenance = Provenance(kimg=5, class_names=("a|b", "<script>[x](y)", "c\n# d"))
    save_snapshot(snapshot, "model.safetensors")
    Path("hub/.git").mkdir(parents=True)
    for _ in range(2):
        run_command("export", "--network=model.safetensors", "--hub", "--output=hub")
    card = ModelCard.load("hub/README.md")
    assert card.data.pipeline_tag == "unconditional-image-generation" and Path("hub/.git").is_dir()
    assert "| Classes | a&#124;b, &#60;script&#62;&#91;x&#93;(y), c&#10;&#35; d |" in card.text
    torch.testing.assert_close(load_snapshot("hub").D.state_dict(), snapshot.D.state_dict())
    flags = re.search("aliasfree gen-images --network=hf://OWNER/NAME (.*)", card.text)[1].replace("'", "").split()
    run_command("gen-images", "--network=hub", *flags)
    assert abs(read_pixels("out/seed0003.png") - read_pixels("hub/samples.png")[:32, 96:128]).max() <= 1
    Path("hub/README.md").write_text("my own card")
    assert "--overwrite" in get_error_line("export", "--network=model.safetensors", "--hub", "--output=hub")
    assert "input" in get_error_line("export", "--network=hub", "--hub", "--output=hub", "--overwrite")
