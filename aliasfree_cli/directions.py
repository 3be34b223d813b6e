"""`aliasfree directions`"""

from pathlib import Path
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs


@click.command("directions", cls=Command)
@options.network
@options.build_flag("--method", annotation=parameters.DirectionMethod, help=f"[default: {defaults.DIRECTION_METHOD}]")
@options.build_flag(
    "--count", annotation=parameters.DirectionCount, help=f"Directions to keep.  [default: {defaults.DIRECTION_COUNT}]"
)
@click.option("--positive", type=options.parse_sources, metavar="LIST", help="Seeds or latent files with a trait.")
@click.option("--negative", type=options.parse_sources, metavar="LIST", help="Seeds or latent files without it.")
@click.option("--styles", type=options.parse_styles, metavar="LIST", help="The layers that they move.  [default: all]")
@options.class_name
@options.seed("The image on the contact sheet.")
@options.build_flag(
    "--amount",
    annotation=parameters.Amount,
    help=f"The largest step on the sheet.  [default: {defaults.DIRECTION_AMOUNT:g}; for a difference, 1]",
)
@options.trunc
@options.switch("--anchor", "Keep the image's position and rotation on the sheet.")
@options.output(f"{defaults.OUTDIR}/directions.npz", ".npz")
@options.overwrite
@options.device
def main(
    network: str,
    class_name: str | None,
    seed: int,
    amount: float | None,
    trunc: float,
    anchor: bool | None,
    output: Path,
    device: str | None,
    **arguments: Any,
) -> None:
    """Find directions in W for --edit, and draw them on a contact sheet beside the file.

    \b
    aliasfree directions --network=training-runs/00000-... --method=sefa --styles=0-6
    aliasfree directions --network=training-runs/00000-... --positive=3,8,21 --negative=1,2,5 --output=smile.npz
    """
    from aliasfree import draw_directions, find_directions, save_contact_sheet, save_latents
    from aliasfree_cli.models import open_model

    sheet = output.with_suffix(".png")
    if amount is None:
        amount = 1 if arguments["positive"] else defaults.DIRECTION_AMOUNT
    with (
        protect_outputs([output, sheet]) as journal,
        journal.stage_output(output) as directions_file,
        journal.stage_output(sheet) as sheet_file,
    ):
        model = open_model(network, device)
        save_latents(directions := find_directions(model, label=class_name, **arguments), directions_file)
        label = "#0" if class_name is None and model.G.c_dim else class_name
        table = draw_directions(model, directions, seed, amount=amount, label=label, trunc=trunc, anchor=bool(anchor))
        save_contact_sheet(table, sheet_file)
    click.echo(f"Saved {len(directions)} direction{'s' * (len(directions) > 1)} in {output}, and drew {sheet}")
