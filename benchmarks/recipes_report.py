"""Draws the results of benchmarks.recipes: score against time, and samples after equal times."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure
from PIL import Image

COLORS = {"stylegan": "tab:gray", "projected": "tab:blue", "r3gan": "tab:orange"}
PICTURED_RECIPES = "stylegan", "projected"


@click.command(help=f"{__doc__} The runs must be named DATA-RECIPE-SEED.")
@click.argument("data_names", nargs=-1, required=True)
@click.option("--seed", default=0, show_default=True, help="Of the samples' runs.")
@click.option("--minutes", default=20.0, show_default=True, help="Of the samples.")
@click.option("--outdir", type=Path, default="out/recipes", show_default=True)
def main(data_names: tuple[str, ...], seed: int, minutes: float, outdir: Path) -> None:
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for record in map(json.loads, (outdir / "scores.jsonl").read_text().splitlines()):
        runs[record["name"]].append(record)
    figure = Figure((10, 7.4), layout="constrained")
    layout: Any = [data_names, *([recipe] * len(data_names) for recipe in PICTURED_RECIPES)]
    axes = figure.subplot_mosaic(layout, height_ratios=(3, 2, 2))
    for data in data_names:
        for name, records in sorted(runs.items()):
            if name.startswith(f"{data}-"):
                _, recipe, run_seed = name.split("-")
                points = ([record[key] for record in records] for key in ("minutes", "distance"))
                axes[data].plot(
                    *points, "o-" if run_seed == "0" else "x:", c=COLORS[recipe], label=f"{recipe}, seed {run_seed}"
                )
        axes[data].set(
            title=data, xlabel="minutes", ylabel="Fréchet distance in DINOv2-S", xlim=(0, None), ylim=(0, None)
        )
        axes[data].legend(fontsize="small")
    for recipe in PICTURED_RECIPES:
        axes[recipe].imshow(Image.open(outdir / f"{data_names[0]}-{recipe}-{seed}-{minutes:g}.png"))
        axes[recipe].set(title=f"{recipe}, seed {seed}, after {minutes:g} minutes", xticks=[], yticks=[])
    figure.savefig(outdir / "recipes.jpg", dpi=110, pil_kwargs={"quality": 90})


if __name__ == "__main__":
    main()
