"""`aliasfree dataset-tool`"""

from typing import Any, get_args

import click

from aliasfree.defaults import DEFAULT_ALPHA, AlphaMode, Transform
from aliasfree.parameters import FrameRate
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs
from dnnlib.urls import parse_local_path


@click.command("dataset-tool", cls=Command)
@click.option(
    "--source",
    required=True,
    metavar="PATH",
    help="A directory, zip, tar, LMDB database or video, or CIFAR-10's or MNIST's file.",
)
@click.option("--dest", required=True, metavar="PATH", help="The .zip or the directory to write.")
@click.option("--resolution", metavar="WxH", help="The size to scale to.  [default: the images' own]")
@click.option("--transform", type=click.Choice(get_args(Transform)), help="Crop instead of stretching.")
@click.option(
    "--alpha",
    type=click.Choice(get_args(AlphaMode)),
    help=f"Composite transparency on white, or keep it.  [default: {DEFAULT_ALPHA}]",
)
@click.option("--max-images", type=click.IntRange(1), help="Take a fixed random sample, in proportion to the classes.")
@click.option("--zip-encoding", metavar="NAME", help="The code page of a zip's file names, such as cp932.")
@options.build_flag(
    "--fps", annotation=FrameRate, metavar="RATE", help="Frames to take from each second of a video.  [default: all]"
)
@options.overwrite
def main(source: str, dest: str, **values: Any) -> None:
    """Convert images to a data set of one size. Labels come from dataset.json or from subdirectories.

    \b
    aliasfree dataset-tool --source=photos --dest=photos.zip --resolution=512x512 --transform=center-crop
    """
    from aliasfree.data import convert_dataset
    from aliasfree.data.destination import check_destination

    dest_path = parse_local_path(dest)
    check_destination(dest_path, parse_local_path(source))  # Before `protect_outputs` suggests --overwrite.
    with protect_outputs([dest_path]):
        arguments = {name: value for name, value in values.items() if value is not None}
        convert_dataset(source, dest_path, overwrite=True, **arguments)
