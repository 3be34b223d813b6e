"""`aliasfree nearest`"""

from pathlib import Path
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs


@click.command("nearest", cls=Command)
@options.network
@click.option("--data", metavar="PATH", help="The training images.  [default: the snapshot's own]")
@options.switch("--mirror", "Also search their mirror images.  [default: as in training]")
@options.build_flag(
    "--seeds", annotation=options.parse_seeds, default=defaults.NEAREST_SEEDS, metavar="LIST", help="A row for each."
)
@options.trunc
@options.class_name
@options.build_flag(
    "--neighbours",
    "neighbors",
    annotation=parameters.NeighborCount,
    help=f"In each row.  [default: {defaults.NEAREST_NEIGHBORS}]",
)
@options.build_flag(
    "--features",
    annotation=parameters.FeatureName,
    default=defaults.NEAREST_FEATURES,
    help="What is compared; pixels needs no download.",
)
@options.weights()
@options.output(f"{defaults.OUTDIR}/nearest.png", ".png")
@options.overwrite
@options.device
def main(
    network: str, seeds: list[int], class_name: str | None, output: Path, device: str | None, **arguments: Any
) -> None:
    """Draw samples beside their nearest training images, to see whether the model has memorized them.

    \b
    aliasfree nearest --network=training-runs/00000-... --seeds=0-7
    """
    weights = options.pop_weights(arguments, arguments["features"])

    from aliasfree import save_contact_sheet
    from aliasfree_cli.models import open_model
    from metrics import find_neighbors

    with protect_outputs([output]) as journal, journal.stage_output(output) as temporary:
        result = find_neighbors(open_model(network, device), seeds, label=class_name, weights=weights, **arguments)
        journal.add_input(result.data_path)  # Without --data, it comes from the snapshot.
        save_contact_sheet(result.image, temporary)
    for seed, name, distance in zip(seeds, result.names, result.distances, strict=True):
        click.echo(f"seed {seed:<6} distance {distance:<9.4g} {name}")
    click.echo(
        f"A real image is typically {result.typical_distance:.4g} from its nearest other. Far less suggests a copy."
    )
    click.echo(f"Saved {output}, with the samples in the first column")
