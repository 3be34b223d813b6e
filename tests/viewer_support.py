"""What the viewer's tests share."""

import json
import shlex
from contextlib import chdir
from itertools import groupby
from pathlib import Path

from aliasfree import load_snapshot, save_snapshot
from aliasfree.checkpoints import Provenance

from support import DATA, read_pixels, run_command

FIRST, SECOND = "network-snapshot-000004.safetensors", "network-snapshot-000008_500.safetensors"
MARKUP = "<img src=x onerror=alert(1)>'"


def write_viewer_run(directory):
    directory.mkdir(exist_ok=True)
    snapshot = load_snapshot(DATA / "stylegan3-t-32-gray-cond-freezed.pkl")
    snapshot.provenance = Provenance(class_names=("2", MARKUP, "0"))
    save_snapshot(snapshot, directory / FIRST)
    lines = [{"Progress/kimg": {"mean": kimg}, "Loss/D/loss": {"mean": 1 / kimg}} for kimg in (1, 2, 4)]
    (directory / "stats.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"half')
    result = {"results": {"fid50k": 9.5}, "snapshot_pkl": FIRST, "standard": False, "num_samples": 8}
    (directory / "metric-fid50k.jsonl").write_text(json.dumps(result))
    return directory


def run_copied_command(text, directory):
    """Return the image that it writes."""
    with chdir(directory):
        for is_separator, group in groupby(shlex.split(text), "&&".__eq__):
            if not is_separator:
                words = list(group)
                run_command(*words[1 if words[0] == "aliasfree" else 3 :])
        (path,) = Path(words[-1].removeprefix("--outdir=")).glob("*.png")
        return read_pixels(path)
