"""Image generation, relative to the convolution bound."""

from itertools import islice

import torch

from aliasfree import generate_images
from aliasfree.generation import choose_batch_size
from benchmarks.common import (
    build_command,
    build_generator,
    count_convolution_flops,
    get_batch_override,
    get_peak_gigabytes,
    measure_convolution_rate,
    measure_seconds,
)


def measure_generation(name: str, device: torch.device, batch: int | None = None) -> str:
    """Milliseconds from a seed to an image's pixels on the host. The bound is direct convolutions at peak rate."""
    G = build_generator(name, device)
    batch = batch or get_batch_override() or choose_batch_size(G)
    count = batch * (1 if device.type == "cpu" and G.img_resolution > 512 else 4)
    images = generate_images(G, range(16 * count), batch=batch)  # Enough for every call of `measure_seconds`.
    duration, peak = measure_seconds(lambda: list(islice(images, count)), device) / count, get_peak_gigabytes(device)
    bound = count_convolution_flops(G) / measure_convolution_rate(device)
    return f"{duration * 1e3:.3f} ms per image, {duration / bound:.2f}x the convolution bound, peak {peak:.2f} GB"


if __name__ == "__main__":
    build_command("T-256", "R-256")(measure_generation)()
