"""`aliasfree view`"""

import click

from aliasfree.defaults import DEFAULT_VIEWER_PORT, MAX_PORT
from aliasfree_cli import options
from aliasfree_cli.command import Command


@click.command("view", cls=Command)
@click.argument("sources", nargs=-1, required=True)
@click.option(
    "--directions", metavar="FILE", help="A file from `aliasfree directions`, or pca or sefa.  [default: pca]"
)
@click.option(
    "--port",
    type=click.IntRange(0, MAX_PORT),
    help=f"0 is any free port.  [default: {DEFAULT_VIEWER_PORT}, if it is free]",
)
@options.device
def main(sources: tuple[str, ...], directions: str | None, port: int | None, device: str | None) -> None:
    """Explore a checkpoint, or a run as it trains, in a browser. Several are shown side by side.

    \b
    aliasfree view training-runs/00000-...
    aliasfree view training-runs/00000-... training-runs/00001-...
    """
    from aliasfree.viewer import serve_viewer
    from torch_utils import devices

    devices.configure_device(target := devices.select_device(device))
    serve_viewer(sources, directions=directions, port=port, device=target)
