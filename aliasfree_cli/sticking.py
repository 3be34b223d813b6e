"""`aliasfree sticking`"""

from pathlib import Path
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs


@click.command("sticking", cls=Command)
@click.option("--network", multiple=True, required=True, metavar="SOURCE", help="A checkpoint. Repeat it to compare.")
@options.seed("Of the image.")
@options.build_flag(
    "--num", annotation=parameters.PanelImageCount, default=defaults.STICKING_NUM, help="Images in each panel."
)
@options.build_flag(
    "--column",
    annotation=parameters.RelativePosition,
    default=defaults.STICKING_COLUMN,
    metavar="X",
    help="From the left, in image widths.",
)
@options.trunc
@options.class_name
@options.output(f"{defaults.OUTDIR}/sticking.png", ".png")
@options.overwrite
@options.device
def main(network: tuple[str, ...], class_name: str | None, output: Path, device: str | None, **arguments: Any) -> None:
    """Show whether fine detail sticks to the pixels, for checkpoints side by side.

    Detail that sticks stays sharp in an average of similar images, and draws horizontal streaks over time.

    \b
    aliasfree sticking --network=stylegan2-ffhqu-256x256 --network=stylegan3-r-ffhqu-256x256
    """
    from aliasfree import save_contact_sheet
    from aliasfree_cli.models import open_model
    from metrics import draw_sticking

    with protect_outputs([output]) as journal, journal.stage_output(output) as temporary:
        models, titles = [open_model(source, device) for source in network], [Path(source).name for source in network]
        save_contact_sheet(draw_sticking(*models, titles=titles, label=class_name, **arguments), temporary)
    click.echo(f"Saved {output}")
