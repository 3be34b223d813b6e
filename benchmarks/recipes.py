"""Trains one recipe for a fixed time, and scores it on the way. OVERRIDES are lines of TOML for recipes.toml.

The clock counts training alone. On a CPU it is the process's CPU time on one thread, so that runs can share a machine.
"""

import json
import time
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import metrics
from aliasfree import BaseGenerator, Snapshot, save_snapshot
from aliasfree.data import Dataset
from aliasfree.extractors import files
from aliasfree.extractors.networks import Dinov2
from aliasfree.images import quantize_images, save_contact_sheet, tile_images, to_rgb
from metrics import scores
from torch_utils import devices
from torch_utils.frozen import FrozenWeights
from training.components.loader import get_label_vectors, load_batches, read_batch
from training.components.updater import build_updater
from training.job import prepare_job
from training.run.finetune import transfer_weights

SIDE = 112  # Of DINOv2's input: half of the standard, as the images are small.
SAMPLE_COUNT, REAL_COUNT, CHUNK = 500, 1000, 20


class Scorer:
    """Compares with the real images in the features of DINOv2, a self-supervised transformer unlike any backbone."""

    def __init__(self, dataset: Dataset, device: torch.device, cache: Path) -> None:
        self._dataset, self._device = dataset, device
        self._network = Dinov2(files.read_tensors(files.find_weights("dinov2", "small").path), SIDE).eval().to(device)
        items = np.random.default_rng(0).permutation(len(dataset))[:REAL_COUNT].tolist()
        if not cache.exists():
            pixels = read_batch(dataset, items).pixels.permute(0, 3, 1, 2)
            torch.save(self.extract_features(pixels.split(CHUNK)), cache)
        self.reals = torch.load(cache)

    @torch.no_grad()
    def extract_features(self, batches: Iterable[Tensor]) -> Tensor:
        features = []
        for pixels in batches:
            rgb = F.interpolate(to_rgb(pixels.to(self._device).float()), (SIDE, SIDE), mode="bicubic").clamp(0, 255)
            features.append(self._network.encode(rgb).cpu())
        return torch.cat(features)

    @torch.no_grad()
    def generate_pixels(self, G: BaseGenerator) -> Tensor:
        rng = np.random.default_rng(0)
        c = get_label_vectors(self._dataset, rng.integers(len(self._dataset), size=SAMPLE_COUNT))
        chunks = zip(G.config.draw_preview_latents(rng, SAMPLE_COUNT).split(CHUNK), c.split(CHUNK), strict=True)
        with FrozenWeights().enable_cache():
            return torch.cat([quantize_images(G.config.generate_preview(G, *chunk)).cpu() for chunk in chunks])

    def compute_scores(self, pixels: Tensor) -> dict[str, float]:
        """`nearest` is below 1 if the samples are closer to the real images than those are to each other."""
        fakes, cpu = self.extract_features(pixels.split(CHUNK)), torch.device("cpu")
        moments = [moment for x in (fakes, self.reals) for moment in (x.double().mean(0), x.double().T.cov())]
        precision, recall = scores.compute_precision_recall(fakes, self.reals, cpu)
        spacing = torch.cdist(self.reals, self.reals).kthvalue(2).values.median()
        nearest = float(torch.cdist(fakes, self.reals).amin(1).median() / spacing)
        distance = scores.compute_frechet_distance(*moments)
        return {"distance": distance, "precision": precision, "recall": recall, "nearest": nearest}


def read_clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


@click.command(help=__doc__)
@click.argument("name")
@click.argument("overrides", nargs=-1)
@click.option("--data", required=True)
@click.option("--minutes", required=True, help="The times to score at, such as 1,2,5.")
@click.option("--outdir", type=Path, default="out/recipes", show_default=True)
def main(name: str, overrides: tuple[str, ...], data: str, minutes: str, outdir: Path) -> None:
    options: dict[str, Any] = {"cfg": str(Path(__file__).with_suffix(".toml")), "data": data}
    job = prepare_job(options | tomllib.loads("\n".join(overrides)))
    config, dataset, device = job.config, job.dataset, torch.device(job.config.hardware.device)
    assert dataset is not None
    torch.set_num_threads(1)
    devices.configure_device(device, benchmark=True, tf32=config.allows_tf32)
    outdir.mkdir(parents=True, exist_ok=True)
    scorer = Scorer(dataset, device, outdir / f"reals-{config.identity.content_key}.pt")
    updater = build_updater(config, dataset.labels, device)
    if config.run.resume:
        click.echo(transfer_weights(config.run.resume, updater))
    batches = load_batches(
        dataset, config.optimizer.batch, start=0, seed=config.run.seed, mirror=config.data.mirror, workers=1
    )
    seconds = 0.0
    for limit in map(float, minutes.split(",")):
        origin = read_clock(device) - seconds
        while (seconds := read_clock(device) - origin) < limit * 60:
            with devices.precision(config.hardware.precision):
                updater.step(next(batches))
        updater.stats.reduce_pending()
        stats = {key: entry["mean"] for key, entry in updater.stats.pop_summary().items()}
        pixels, stem = scorer.generate_pixels(updater.ema.G), outdir / f"{name}-{limit:g}"
        save_contact_sheet(tile_images(pixels[:48].permute(0, 2, 3, 1).numpy(), 16), Path(f"{stem}.png"))
        networks: Any = dict(updater.objective.networks)
        save_snapshot(Snapshot(updater.ema.G, networks["G"], networks.get("D")), f"{stem}.safetensors")
        record = {"name": name, "minutes": limit, "kimg": updater.image_count / 1000, **scorer.compute_scores(pixels)}
        record["eqt"] = metrics.evaluate("eqt50k_int", updater.ema.G, num=64)["results"]["eqt50k_int"]
        with (outdir / "scores.jsonl").open("a") as file:
            print(json.dumps(record | stats | updater.objective.get_progress()), file=file)
        click.echo(record)


if __name__ == "__main__":
    main()
