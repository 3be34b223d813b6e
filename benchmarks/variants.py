"""Scores the equivariance of the paper's configurations, for the tables of docs/evidence.md."""

import statistics
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import torch

if TYPE_CHECKING:
    from aliasfree.networks import Generator

LADDER = [*(f"config-{letter}" for letter in "bcdefgh"), "stylegan3-t", "stylegan3-r"]
METRICS = ("eqt50k_int", "eqt50k_frac", "eqr50k")


def build_generator(options: dict[str, Any], data: str | None, output_directory: str) -> "Generator":
    """Trained on `data`, or else at initialization with each layer's magnitude set from one batch."""
    import training
    from aliasfree.checkpoints.snapshot import require_gan
    from training.config.presets import load_options
    from training.config.resolution import resolve_config

    if data:
        return require_gan(training.train(data, outdir=output_directory, verbose=False, **options).load_model().G)
    config = resolve_config(load_options(options | {"data": ""}), (options["resolution"],) * 2, 3, 0).G
    torch.manual_seed(options["seed"])
    G = require_gan(config.model_copy(update={"magnitude_ema_beta": 0}).build()).requires_grad_(False)
    G(torch.randn(8, G.z_dim), update_emas=True)
    return G


def compute_scores(G: "Generator", sample_count: int) -> list[float]:
    """`METRICS`, then the standard deviation over an image's pixels, since a PSNR rises as contrast falls."""
    import metrics
    from aliasfree.generation import map_seeds

    records = metrics.evaluate_many(METRICS, G, num=sample_count)
    contrast = G.synthesis(map_seeds(G, range(16)), "const").var((2, 3)).mean().sqrt().item()
    return [*(record["results"][record["metric"]] for record in records), contrast]


@click.command()
@click.argument("presets", nargs=-1)
@click.option("--data", help="Images to train on. Without them, the generators are untrained.")
@click.option("--outdir", default="out/variants", show_default=True)
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=1, show_default=True)
@click.option("--num", "sample_count", type=click.IntRange(1), default=200, show_default=True)
@click.option("--set", "overrides", multiple=True, help="A line of TOML, such as generator.margin_size=20.")
def print_scores(
    presets: tuple[str, ...],
    data: str | None,
    outdir: str,
    seed_count: int,
    sample_count: int,
    overrides: tuple[str, ...],
) -> None:
    """Print the mean and the standard deviation over seeds for each of PRESETS, by default configs B to R."""
    options = tomllib.loads(Path(__file__).with_suffix(".toml").read_text()) | tomllib.loads("\n".join(overrides))
    click.echo("| preset | EQ-T | EQ-T frac | EQ-R | contrast |")
    for preset in presets or LADDER:
        generators = (
            build_generator(options | {"cfg": preset, "seed": seed}, data, outdir) for seed in range(seed_count)
        )
        columns = zip(*(compute_scores(G, sample_count) for G in generators), strict=True)
        cells = [
            f"{statistics.mean(column):.{digits}f}"
            + (f" ± {statistics.stdev(column):.{digits}f}" if seed_count > 1 else "")
            for column, digits in zip(columns, (1, 1, 1, 2), strict=True)
        ]
        click.echo(f"| `{preset}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    print_scores()
