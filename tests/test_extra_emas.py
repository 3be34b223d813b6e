import json

import pytest
import torch

from aliasfree import load_generator
from aliasfree.checkpoints.naming import list_snapshots

from support import get_error_line, get_only_run, read_json_lines, run_command


def test_extra_ema_equals_that_of_a_run_of_its_own_after_resuming(train, tmp_path):
    command = [*train, "--metrics=none", "--glr=0.1"]
    run_command(*command, "--ema-kimg=0.002", "--extra-ema-kimg=0.04,2", "--kimg=0.008")
    run_command("train", f"--resume={get_only_run(tmp_path)}", "--kimg=0.016")
    preset = tmp_path / "tiny.toml"
    preset.write_text(f"ema_rampup = 1\n{preset.read_text()}")  # 20 times the default, as is the half-life.
    run_command(*command, "--ema-kimg=0.04", f"--outdir={tmp_path}/own")
    snapshot = list_snapshots(get_only_run(tmp_path))[-1]
    main, extra = (load_generator(snapshot.with_stem(snapshot.stem + suffix)) for suffix in ("", "-ema0.04"))
    torch.testing.assert_close(extra.state_dict(), load_generator(get_only_run(tmp_path, "own")).state_dict())
    assert not torch.allclose(main.mapping.fc0.weight, extra.mapping.fc0.weight)


def test_each_ema_is_ranked_and_pruned_with_its_snapshot(train, tmp_path):
    run_command(*train, "--extra-ema-kimg=5", "--snap=1", "--keep-snapshots=1", "--kimg=0.028", "--glr=0.1")
    run = get_only_run(tmp_path)
    scores = {
        line["snapshot_pkl"]: line["results"]["fd_pixels"] for line in read_json_lines(run / "metric-fd_pixels.jsonl")
    }
    best = json.loads((run / "best-snapshot.json").read_text())["snapshot_pkl"]
    assert len(scores) == 2 * 4 and scores[best] == min(scores.values())
    stems = {best.removesuffix(".safetensors").removesuffix("-ema5"), "network-snapshot-000000_028"}
    assert {path.stem for path in run.glob("network-*")} == {stem + end for stem in stems for end in ("", "-ema5")}


@pytest.mark.parametrize("value", ["-1", "0", "1,x", "nan", ",", "1,2,3,4,5,6,7,8,9"])
def test_invalid_half_lives_are_refused(value, train, tmp_path):
    line = get_error_line(*train, f"--extra-ema-kimg={value}")
    assert ("extra" in line or "commas" in line) and not (tmp_path / "runs").exists()
