"""Sampling with 50 DDIM steps, relative to diffusers' own pipeline."""

from functools import partial

import click
import torch
from diffusers import DDIMPipeline

from aliasfree import DiffusionModel, load
from aliasfree.checkpoints import locate_checkpoint
from aliasfree_cli import options
from benchmarks.common import measure_seconds, prepare_device


@click.command(help=__doc__)
@click.argument("name", default="google/ddpm-cifar10-32")
@options.device
def main(name: str, device: str | None) -> None:
    model = load(name, target := prepare_device(device))
    assert isinstance(model, DiffusionModel)
    pipeline = DDIMPipeline.from_pretrained(locate_checkpoint(name)).to(target)
    pipeline.set_progress_bar_config(disable=True)
    for count in (1, 8):
        duration = measure_seconds(partial(model.images, range(count)), torch.device("cpu"), 1, warm=count > 1)
        baseline = measure_seconds(
            partial(pipeline, count, num_inference_steps=50), torch.device("cpu"), 1, warm=count > 1
        )
        click.echo(f"batch {count}: {duration / count:.2f} s per image, {baseline / duration:.2f}x diffusers' speed")


if __name__ == "__main__":
    main()
