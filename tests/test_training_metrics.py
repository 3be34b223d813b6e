import json
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from aliasfree.extractors import files
from metrics import METRICS, scores
from torch_utils import devices
from training.config.presets import load_options
from training.config.resolution import resolve_config

from support import assert_same_run, get_error_line, get_only_run, read_json_lines, run_command


def test_cpu_run_measures_cheaply_and_changes_nothing(train, tmp_path):
    output = run_command(*train, "--snap=1").output
    run = get_only_run(tmp_path)
    results = read_json_lines(run / "metric-fd_pixels.jsonl")
    assert [(line["num_samples"], line["standard"]) for line in results] == [(32, False)] * 3
    best = min(results, key=lambda line: line["results"]["fd_pixels"])["snapshot_pkl"]
    assert json.loads((run / "best-snapshot.json").read_text())["snapshot_pkl"] == best
    assert f"Best so far: {best}" in output and "not the standard fd_pixels: 32 samples" in output
    curve = EventAccumulator(str(run)).Reload().Scalars("Metrics/fd_pixels (non-standard, 32 samples, pixels)")
    assert [point.value for point in curve] == pytest.approx([line["results"]["fd_pixels"] for line in results])

    again = json.loads(run_command("calc-metrics", f"--network={run}", "--metrics=fd_pixels", "--num=32").stdout)
    assert again["results"] == pytest.approx(results[-1]["results"]) and again["data_key"] == results[-1]["data_key"]
    run_command(*train, "--snap=1", "--metrics=none", f"--outdir={tmp_path / 'plain'}")
    assert_same_run(run, get_only_run(tmp_path, "plain"))


def test_default_gpu_run_reports_the_standard_fid(monkeypatch):
    monkeypatch.setattr(devices, "select_device", lambda name: torch.device("cuda:0"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "get_usable_memory", lambda device: 80 << 30)
    request = resolve_config(load_options({"data": ""}), (256, 256), 3, 0).metric_request
    reals = SimpleNamespace(count_images=lambda with_mirrored: 70_000)
    (name,) = request.names  # NVIDIA's protocol: Inception features of 50,000 samples and of all real images.
    assert (request.get_sample_counts(name, None, reals), METRICS[name].feature_spec.extractor) == (
        (50_000, 70_000),
        "inception",
    )


def test_best_snapshot_is_chosen_among_comparable_results(train, tmp_path, monkeypatch):
    distances = iter([5, 2, 4, 1, 3])
    monkeypatch.setattr(scores, "compute_frechet_distance", lambda *_: next(distances))
    run_command(*train, "--snap=1", "--keep-snapshots=1")
    run = get_only_run(tmp_path)
    run_command("calc-metrics", f"--network={run}", "--metrics=fd_pixels", "--num=5")
    with (run / "metric-fd_pixels.jsonl").open("a") as file:
        file.write("\nmy note\n[]\n")
    assert "with Pixel distance: 2 " in run_command("train", f"--resume={run}", "--kimg=0.024").output
    assert sorted(path.stem[-3:] for path in run.glob("network-snapshot-*")) == ["012", "024"]


def test_missing_extractor_stops_the_run_before_it_begins(train, tmp_path, server, monkeypatch):
    monkeypatch.setitem(files.PUBLISHED, "inception", files.PublishedWeights("", f"{server.url}/absent.pth", ""))
    message = get_error_line(*train, "--metrics=fid50k_full")
    assert all(way in message for way in ("--inception=FILE", "--metrics=fd_pixels", "--metrics=none", "absent.pth"))
    assert not (tmp_path / "runs").exists()
    run_command(*train, "--metrics=fid50k_full", "--dry-run")
    assert len(server.requests) == 1


def test_metric_that_fails_does_not_end_the_run(train, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(scores, "compute_frechet_distance", fail)
    assert run_command(*train).stderr.count("failed: out of memory. Training goes on.") == 2
    assert len(list(get_only_run(tmp_path).glob("network-snapshot-*"))) == 2


def test_transparent_model_is_measured(train, tmp_path):
    run_command(*train, "--alpha=keep")
    again = run_command("calc-metrics", f"--network={get_only_run(tmp_path)}", "--metrics=fd_pixels", "--num=32").stdout
    *_, during, after = read_json_lines(get_only_run(tmp_path) / "metric-fd_pixels.jsonl")
    assert json.loads(again) == after and after["results"] == pytest.approx(during["results"])
