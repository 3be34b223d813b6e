"""Refactoring must not change what a seed trains. `RECORD_LOSSES=1` rewrites the expected values."""

import json
import os

import pytest

from support import DATA, get_only_run, read_json_lines, run_command, write_images, write_preset

EXPECTED_PATH = DATA / "seeded-losses.json"
GAN_FLAGS = ["--p=0.5", "--glr=0.02", "--dlr=0.02", "--gamma=1"]


@pytest.mark.parametrize("preset", ["stylegan3-t", "stylegan3-r", "stylegan2", "ddpm"])
def test_seeded_losses_are_unchanged(preset, tmp_path, one_thread):
    flags = [write_preset(tmp_path, base=preset), *GAN_FLAGS]
    if preset == "ddpm":
        flags = ["--cfg=ddpm", "--cbase=32", "--cmax=8", "--device=cpu", "--glr=0.002"]
    flags += [f"--data={write_images(tmp_path / 'images', classes='ab')}", f"--outdir={tmp_path}/runs", "--cond"]
    run_command(
        "train", *flags, "--batch=8", "--batch-gpu=4", "--kimg=0.048", "--tick=0.008", "--metrics=none", "--seed=3"
    )
    actual = [
        {name: entry["mean"] for name, entry in line.items() if name.endswith(("/loss", "_penalty"))}
        for line in read_json_lines(get_only_run(tmp_path) / "stats.jsonl")
    ]
    expected = json.loads(EXPECTED_PATH.read_text())
    if os.environ.get("RECORD_LOSSES"):
        EXPECTED_PATH.write_text(json.dumps(expected | {preset: actual}, indent=1) + "\n")
    assert actual == [pytest.approx(losses, rel=2e-3) for losses in expected.get(preset, [])]
