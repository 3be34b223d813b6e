"""The pixels per second of canvases, edits and video formats, relative to the generator alone."""

import math
import tempfile
import wave
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from aliasfree import Generator, generate_images, save_video
from aliasfree.generation import choose_batch_size, draw_latents
from benchmarks.common import build_command, build_generator, measure_seconds

ROUND_COUNT = 5
SECONDS = 1.5  # Approximate generation time in each round.
FPS, SAMPLE_RATE = 30, 44_100
KEYFRAMES = "loop = true\n[[keyframe]]\nseed = 0\n[[keyframe]]\nseed = 1\nrotate = 30\n"
CPU = torch.device("cpu")

Workload = tuple[Callable[[int], object], int]  # A function of the output count, and an output's area in images.


def measure_studio(name: str, device: torch.device) -> str:
    """The median of rounds that each time both. The fixed cost of a call, such as finding directions, is excluded."""
    G = build_generator(name, device).requires_grad_(False)
    z = draw_latents(range(choose_batch_size(G)), G.z_dim).to(device)
    generate = partial(G, z, noise_mode="const")
    batch_count = math.ceil(SECONDS / measure_seconds(generate, device))

    def measure_ratio(run: Callable[[int], object], area: int) -> float:
        counts = (unit := max(len(z) // area, 1)), unit * (1 + math.ceil(batch_count * len(z) / area / unit))
        short, long = (measure_seconds(partial(run, count), CPU, 1, warm=True) for count in counts)
        image_seconds = measure_seconds(generate, device, 1, warm=True, calls=batch_count) / len(z)
        return image_seconds * area * (counts[1] - counts[0]) / (long - short)

    with tempfile.TemporaryDirectory() as directory:
        workloads = _list_workloads(G, Path(directory)).items()
        ratios = {label: median(measure_ratio(*workload) for _ in range(ROUND_COUNT)) for label, workload in workloads}
    return ", ".join(f"{label} {ratio:.0%}" for label, ratio in ratios.items())


def _list_workloads(G: Generator, directory: Path) -> dict[str, Workload]:
    (keyframes := directory / "keyframes.toml").write_text(KEYFRAMES)
    with wave.open(str(audio := directory / "noise.wav"), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).integers(-9999, 9999, 120 * SAMPLE_RATE, np.int16).tobytes())

    def render_images(count: int, **options: Any) -> None:
        deque(generate_images(G, range(count), **options), maxlen=0)

    def render_video(count: int, name: str = "a.mp4", **options: Any) -> None:
        seeds = None if "keyframes" in options else [0, 1]
        save_video(G, seeds, directory / name, seconds=count / FPS, fps=FPS, **options)

    height, width = G.img_size
    return {
        "canvas 2x1": (partial(render_images, canvas=(2 * width, height)), 2),
        "canvas 4x3": (partial(render_images, canvas=(4 * width, 3 * height)), 12),
        "panorama video 2x1": (partial(render_video, panorama=True, canvas=(2 * width, height)), 2),
        "edits": (partial(render_images, edits=[(0, 1)], anchor=True), 1),
        "audio": (partial(render_video, audio=audio), 1),
        "keyframes": (partial(render_video, keyframes=keyframes), 1),
        "VP9": (partial(render_video, name="a.webm"), 1),
        "ProRes": (partial(render_video, name="a.mov", codec="prores"), 1),
        "PNG": (partial(render_video, name="frames", codec="png"), 1),
    }


if __name__ == "__main__":
    build_command("T-32", "T-64")(measure_studio)()
