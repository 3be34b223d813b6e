import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from aliasfree import load_snapshot
from training.run import triggers

from support import (
    ROOT,
    get_error_line,
    get_only_run,
    read_json_lines,
    read_pixels,
    run_command,
    write_images,
    write_preset,
)


@pytest.mark.default_grids
def test_run_directory_contents(train, tmp_path):
    flags = ["--gpus=1", "--gamma=8.2", "--mirror=1", "--desc=a/b", "--snap=1", "--kimg=0.02"]
    result = run_command(*train, *flags, "--metrics=eqt50k_int,eqr50k", "--metric-samples=4")
    run, stamps = get_only_run(tmp_path), ["000000", "000000_012", "000000_020"]
    assert run.name == "00000-tiny-pics-gpus1-batch4-gamma8.2-a_b"
    assert sorted(path.name for path in run.glob("network-*")) == [f"network-snapshot-{s}.safetensors" for s in stamps]
    for name in ["reals", "fakes_init", *(f"fakes{stamp}" for stamp in stamps)]:
        assert read_pixels(run / f"{name}.png").shape == (256, 384, 3)
    assert json.loads((run / "training_options.json").read_text())["mirror"] is True
    assert (run / "log.txt").read_text() == result.stdout and "EQ-T: " in result.stdout

    stats = read_json_lines(run / "stats.jsonl")
    assert [line["Progress/kimg"]["mean"] for line in stats] == [0.004, 0.012, 0.02]
    names = ["Loss/G/loss", "Loss/D/loss", "Loss/r1_penalty", "Loss/scores/real", "Loss/signs/real", "Progress/augment"]
    assert all(set(stats[0][name]) == {"num", "mean", "std"} for name in [*names, "Timing/sec_per_kimg"])
    scores = read_json_lines(run / "metric-eqr50k.jsonl")
    assert scores[-1]["snapshot_pkl"] == "network-snapshot-000000_020.safetensors"
    events = EventAccumulator(str(run)).Reload()
    assert [event.step for event in events.Scalars("Loss/G/loss")] == [4, 12, 20]
    assert events.Scalars("Metrics/eqr50k (non-standard, 4 samples)")[-1].value == pytest.approx(
        scores[-1]["results"]["eqr50k"]
    )
    assert load_snapshot(run).provenance.training_set_kwargs["xflip"] is True


def test_seed_determines_the_run_and_runs_are_numbered(train, tmp_path):
    for seed in (1, 1, 2):
        run_command(*train, f"--seed={seed}")
    runs = sorted((tmp_path / "runs").iterdir())
    first, second, third = (load_snapshot(run).G.synthesis.input.weight for run in runs)
    assert [run.name[:5] for run in runs] == ["00000", "00001", "00002"]
    assert first.equal(second) and not first.equal(third)


@pytest.mark.parametrize(("mode", "channels", "size"), [("L", 1, (16, 16)), ("RGBA", 4, (12, 20))])
def test_conditional_zip_of_any_channels_and_shape(mode, channels, size, train, tmp_path):
    directory = write_images(tmp_path / "other", size=size, mode=mode, classes=["cat", "dog", "emu"])
    run_command(*train, f"--data={shutil.make_archive(directory, 'zip', directory)}", "--cond")
    run_command("gen-images", f"--network={get_only_run(tmp_path)}", "--seeds=1", "--class=emu", f"--outdir={tmp_path}")
    G = load_snapshot(get_only_run(tmp_path)).G_ema
    assert (G.c_dim, G.img_channels, G.img_size) == (3, channels, size)
    assert read_pixels(tmp_path / "seed0001.png").size == size[0] * size[1] * channels


def test_dry_run_writes_nothing(train, tmp_path):
    assert "--batch=4 --gamma=0.062" in run_command(*train, "-n", "--mirror", "0", "--fp32=True").stdout
    assert not (tmp_path / "runs").exists()


def test_demo_finds_its_own_data():
    assert "3000 images, 32x32 gray" in run_command("train", "--cfg=demo", "--dry-run").stdout


def test_only_a_large_model_on_a_cpu_gets_a_note():
    for flags, expected in (([], False), (["--cbase=32768", "--cmax=512"], True)):
        summary = run_command("train", "--cfg=demo", "--dry-run", "--device=cpu", *flags).stdout
        assert ("On a CPU, try --resolution=64 --cbase=4096" in summary) == expected


def test_terminal_gets_a_live_bar(train):
    reader, terminal = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *train[1:]]
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    output = subprocess.run(["cat"], stdin=reader, capture_output=True).stdout.decode()
    os.close(reader)
    assert process.wait() == 0 and "\x1b[" in output and "left" in output and "tick 1" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch=12", "--batch-gpu=8"], "not a multiple"),
        (["--batch=6"], "--mbstd-group=2"),
        (["--batch=0"], "'batch' is 0"),
        (["--kimg=nan"], "finite"),
        (["--gpus=3"], "does not divide among --gpus=3"),
        (["--p=1.5"], "less than or equal to 1"),
        (["--augpipe=flip"], "no transform 'flip'"),
        (["--resolution=big"], "WIDTHxHEIGHT"),
        (["--resolution=640x360"], "640x384"),
        (["--resume=missing.pkl"], "does not exist"),
        (["--cond=1"], "has no labels"),
        (["--cfg=stylegan3-x"], "stylegan3-r-stopband, stylegan3-t"),
        (["--metrics=eq"], "no metric 'eq'"),
        (["--device=cuda:99"], "no device"),
        (["--data=/no/such/directory"], "does not exist"),
        ([f"--data={ROOT / 'notebooks'}"], "holds no images"),
        ([f"--data={ROOT / 'LICENSE'}"], "not a zip"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, message, train, tmp_path):
    assert message in get_error_line(*train, *flags)
    assert not (tmp_path / "runs").exists()


def test_prepared_images_of_an_impossible_size(train, tmp_path):
    line = get_error_line(*train, f"--data={write_images(tmp_path / 'odd', size=(21, 21))}")
    assert "nearest sizes are 20x20" in line and "--resolution" in line


def test_mixed_sizes_are_converted_once(train, tmp_path, caches):
    for name, size in (("a", (40, 70)), ("b", (90, 33))):
        write_images(tmp_path / "raw" / name, 4, size, "RGBA")
    (tmp_path / "raw/a/broken.jpg").write_text("not an image")
    train += [f"--data={tmp_path / 'raw'}", "--kimg=0.004"]
    assert "8 images, 32x32 RGB" in run_command(*train, "-n").stdout and not list(caches.glob("*.zip"))
    first, second = run_command(*train), run_command(*train)
    assert "Skipping a/broken.jpg" in first.stderr and "--cond trains on them" in first.stdout
    assert "Cropping" in first.stdout and "Cropping" not in second.stdout
    write_images(tmp_path / "raw/a", 4, (41, 70))
    assert "Cropping" in run_command(*train).stdout
    assert (
        "20x12 RGBA, 2 classes: a (4), b (4)"
        in run_command(*train, "--resolution=20x12", "--alpha=keep", "--cond").stdout
    )


def test_image_that_fails_late_is_skipped_and_named_once(train, tmp_path):
    damaged = tmp_path / "pics/003.png"
    damaged.write_bytes(damaged.read_bytes()[:200])
    assert run_command(*train, "--kimg=0.04").stderr.count("Skipping 003.png") == 1


def test_dry_run_shows_the_layers_and_the_disk_space(tmp_path):
    data = write_images(tmp_path / "pics", 2, (256, 256))
    output = run_command("train", f"--data={data}", "--cbase=16384", "--device=cpu", "-n").stdout
    assert "--batch=32 --gamma=2 --aug=ada" in output and "L13_256_64" in output and "G 23,320,443" in output
    assert re.search(r"about 3[67]\.\d GB", output)  # 126 snapshots of 283 MB, their grids, and two states.


def test_disk_estimate_is_close(train, tmp_path):
    flags = ["--cbase=2048", "--cmax=128", "--snap=1"]
    estimate = int(re.search(r"about (\d+) MB of", run_command(*train, *flags).stdout)[1]) * 1e6
    assert 1 < estimate / sum(path.stat().st_size for path in get_only_run(tmp_path).iterdir()) < 2


def test_ada_adapts_and_warns_of_leaks(train, tmp_path):
    preset = write_preset(tmp_path, ada_kimg=0.16)
    result = run_command(*train, preset, "--p=0.7", "--target=0", "--kimg=0.2", "--glr=0", "--augpipe=xflip,color")
    p = [line["Progress/augment"]["mean"] for line in read_json_lines(get_only_run(tmp_path) / "stats.jsonl")]
    assert p[0] == 0.7 and max(p) == 1 and "may leak" in result.stderr
    assert load_snapshot(get_only_run(tmp_path)).augment_pipe["p"].item() == pytest.approx(p[-1])


def test_fixed_p_is_constant(train, tmp_path):
    run_command(*train, "--aug=fixed", "--kimg=0.04")
    assert {line["Progress/augment"]["mean"] for line in read_json_lines(get_only_run(tmp_path) / "stats.jsonl")} == {
        0.2
    }


def test_timers_trigger_grids_and_snapshots_unless_snap_is_given(train, tmp_path, monkeypatch):
    monkeypatch.setattr(triggers, "GRID_SECONDS", 0)
    run_command(*train, "--snap=50", f"--outdir={tmp_path}/snap")
    run_command(*train, f"--outdir={tmp_path}/grid")
    assert [path.parts[-3] for path in tmp_path.glob("*/*/fakes_latest.png")] == ["grid"]
    monkeypatch.setattr(triggers, "SNAPSHOT_MINUTES", 0)
    run_command(*train, "--keep-snapshots=3", "--metrics=none")
    assert sorted(path.stem[-3:] for path in get_only_run(tmp_path).glob("network-*")) == ["008", "012", "016"]


def test_bfloat16_trains_like_float32(train, tmp_path):
    losses = []
    for precision in ("fp32", "bf16"):
        run_command(*train, f"--precision={precision}", f"--outdir={tmp_path / precision}")
        losses.append(read_json_lines(get_only_run(tmp_path, precision) / "stats.jsonl")[0]["Loss/D/loss"]["mean"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)
    assert "bfloat16 layers" in read_json_lines(get_only_run(tmp_path, "bf16") / "metric-fd_pixels.jsonl")[0]["caveats"]
    assert "float32 model" in get_error_line(*train, "--fp32", "--precision=bf16")
