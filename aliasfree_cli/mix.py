"""`aliasfree mix`"""

from pathlib import Path
from typing import Any

import click

from aliasfree import defaults
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs


@click.command("mix", cls=Command)
@options.network
@options.build_flag(
    "--rows", annotation=options.parse_sources, default=defaults.MIX_ROWS, metavar="LIST", help="Seeds or latent files."
)
@options.build_flag(
    "--cols", annotation=options.parse_sources, default=defaults.MIX_COLS, metavar="LIST", help="Seeds or latent files."
)
@click.option(
    "--styles", type=options.parse_styles, metavar="LIST", help="The columns' layers.  [default: the coarse ones]"
)
@options.trunc
@options.class_name
@options.noise_mode
@options.output(f"{defaults.OUTDIR}/mix.png", ".png")
@options.overwrite
@options.device
def main(
    network: str,
    rows: list[int | Path],
    cols: list[int | Path],
    class_name: str | None,
    output: Path,
    device: str | None,
    **arguments: Any,
) -> None:
    """Draw a table in which each image has some styles from its column, and the rest from its row.

    \b
    aliasfree mix --network=training-runs/00000-... --rows=85,100,face.npz --cols=55,821 --styles=0-6
    """
    options.check_class_applies(rows + cols)

    from aliasfree import mix_styles, save_contact_sheet
    from aliasfree_cli.models import open_model

    with protect_outputs([output]) as journal, journal.stage_output(output) as temporary:
        table = mix_styles(open_model(network, device), rows, cols, label=class_name, **arguments)
        save_contact_sheet(table, temporary)
    click.echo(f"Saved {output}")
