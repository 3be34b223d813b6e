"""The time that the viewer adds to the generator's own, from a request to its parsed response."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import torch

from aliasfree import Snapshot, save_snapshot
from benchmarks.common import build_command, build_generator


def measure_viewer(name: str, device: torch.device) -> str:
    """The median of ten frames."""
    with tempfile.TemporaryDirectory() as directory:
        save_snapshot(Snapshot(build_generator(name, torch.device("cpu"))), path := Path(directory, "G.safetensors"))
        command = [sys.executable, "-um", "aliasfree_cli", "view", str(path), "--port=0", f"--device={device}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                host, query = re.findall(r"//(.*)/(\S+)", server.stdout.readline())[0]
                connection = HTTPConnection(host)
                generator_times, overhead_times = zip(
                    *(_time_frame(connection, query, path.name, seed) for seed in range(1, 11)), strict=True
                )
            finally:
                server.terminate()
    generator_ms, overhead_ms = (statistics.median(times) * 1e3 for times in (generator_times, overhead_times))
    return f"the generator takes {generator_ms:.0f} ms, and the viewer {overhead_ms:.0f} more"


def _time_frame(connection: HTTPConnection, query: str, snapshot: str, seed: int) -> tuple[float, float]:
    started = time.perf_counter()
    connection.request("POST", f"/api/frame{query}", json.dumps({"snapshot": snapshot, "latent": {"seed": seed}}))
    generator_seconds = json.load(connection.getresponse())["seconds"]
    return generator_seconds, time.perf_counter() - started - generator_seconds


if __name__ == "__main__":
    build_command("S2-256", "T-256")(measure_viewer)()
