"""The throughput of gen-images and gen-video relative to the generator alone, and their startup time."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from aliasfree import Snapshot, save_snapshot
from aliasfree.generation import choose_batch_size, draw_latents
from aliasfree_cli import main
from benchmarks.common import build_command, build_generator, measure_seconds

SECONDS = 5  # Approximate generation time for each figure.
CPU = torch.device("cpu")


def measure_commands(name: str, device: torch.device) -> str:
    """The speed of each command as a fraction of the generator's, excluding the command's fixed overhead."""
    G = build_generator(name, device).requires_grad_(False)
    z = draw_latents(range(choose_batch_size(G)), G.z_dim).to(device)
    image_seconds = measure_seconds(partial(G, z, noise_mode="const"), device) / len(z)
    count = len(z) * max(round(SECONDS / image_seconds / len(z)), 2)
    with tempfile.TemporaryDirectory() as directory:
        save_snapshot(Snapshot(G), path := Path(directory, "G.safetensors"))
        flags = [f"--network={path}", f"--device={device}", "--overwrite"]
        commands = {
            "images": lambda n: ["gen-images", f"--seeds=1-{n}", f"--outdir={directory}"],
            "video": lambda n: ["gen-video", "--seeds=0,1", f"--w-frames={n // 2}", f"--output={directory}/a.mp4"],
            "GIF": lambda n: ["gen-video", "--seeds=0,1", f"--w-frames={n // 2}", f"--output={directory}/a.gif"],
        }
        ratios = {}
        for label, command in commands.items():
            counts = (2 * len(z), 2 * (len(z) + count // 2))
            runs = (partial(main, [*command(n), *flags], standalone_mode=False) for n in counts)
            short_seconds, long_seconds = (
                measure_seconds(run, CPU, 1, warm=bool(index)) for index, run in enumerate(runs)
            )
            ratios[label] = image_seconds * (counts[1] - counts[0]) / (long_seconds - short_seconds)
        launcher = [sys.executable, Path(__file__).parent.parent / "gen_images.py"]
        first_image_seconds, help_seconds = (
            measure_seconds(partial(subprocess.run, [*launcher, *arguments], capture_output=True, check=True), CPU, 1)
            for arguments in ([*flags, "--seeds=0", f"--outdir={directory}"], ["--help"])
        )
    speeds = ", ".join(f"{label} {ratio:.0%}" for label, ratio in ratios.items())
    startup = f"one image from a new process in {first_image_seconds:.1f} s, and --help in {help_seconds:.2f} s"
    return f"{speeds}; {startup}"


if __name__ == "__main__":
    build_command("T-32", "T-256", "S2-256")(measure_commands)()
