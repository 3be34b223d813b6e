"""`aliasfree gen-video`"""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options, studio_options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs

_DEFAULT_NAMES = {"prores": "video.mov", "vp9": "video.webm", "png": "frames"}


def _parse_bands(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9}){2}\s*", text):
        raise ValueError(f"'{text:.60}' is not three directions. Write them like 0,1,2.")
    return tuple(map(int, text.split(",")))


@click.command("gen-video", cls=Command)
@options.network
@click.option("--seeds", type=options.parse_seeds, metavar="LIST", help="The keyframes' seeds, such as 0,1,4-6.")
@options.latents
@click.option(
    "--keyframes", type=parameters.parse_path, metavar="FILE", help="A TOML file of keyframes, instead of seeds."
)
@options.build_flag("--shuffle-seed", annotation=parameters.Seed, metavar="SEED", help="Shuffle the keyframes.")
@options.build_flag(
    "--grid", annotation=options.parse_grid, default=defaults.VIDEO_GRID, metavar="WxH", help="Columns and rows."
)
@options.build_flag(
    "--num-keyframes",
    annotation=parameters.ImageCount,
    help="In each cell.  [default: the seeds, divided among the cells]",
)
@options.build_flag(
    "--w-frames", annotation=parameters.FrameCount, help=f"Frames between keyframes.  [default: {defaults.W_FRAMES}]"
)
@options.build_flag(
    "--seconds", annotation=parameters.Seconds, metavar="LENGTH", help="The length, instead of --w-frames."
)
@options.build_flag(
    "--fps",
    annotation=parameters.FrameRate,
    metavar="RATE",
    help=f"Frames per second.  [default: {defaults.VIDEO_FPS}; for a GIF, {defaults.GIF_FPS}]",
)
@options.trunc
@click.option(
    "--class",
    "class_name",
    multiple=True,
    metavar="CLASS",
    help="A class name, class index or label vector. If it is repeated, the keyframes take them in turn.",
)
@studio_options.editing
@click.option(
    "--audio", type=parameters.parse_path, metavar="FILE", help="A sound that drives the video, and is in it."
)
@options.build_flag(
    "--audio-strength",
    annotation=parameters.AudioStrength,
    metavar="AMOUNT",
    help=f"How far each band pushes its direction.  [default: {defaults.AUDIO_STRENGTH:g}]",
)
@click.option("--bands", type=_parse_bands, metavar="N,N,N", help="The directions that bass, midrange and treble push.")
@options.noise_mode
@options.switch("--stabilize", "Fix the generator's learned translation and rotation at their average.")
@options.switch("--anchor", "Fix them at those of the first frame.")
@studio_options.canvas
@options.switch("--panorama", "Scroll along an endless strip of the keyframes.")
@options.translate("Shift by this many image widths, and back.")
@options.rotate("Rotate by this angle and back; a multiple of 360 rotates continuously.")
@click.option(
    "--output",
    type=parameters.parse_path,
    metavar="FILE",
    help=f"A file that ends in {', '.join(parameters.VIDEO_CONTAINERS)}, or a directory for --codec=png.  "
    f"[default: {defaults.OUTDIR}/video.mp4, or as suits --codec]",
)
@options.build_flag(
    "--codec", annotation=parameters.CodecName, help="ProRes, VP9 and PNG keep transparency.  [default: by the suffix]"
)
@options.build_flag(
    "--quality", annotation=parameters.Quality, help=f"Higher makes a larger file.  [default: {defaults.VIDEO_QUALITY}]"
)
@options.overwrite
@options.batch
@options.precision
@options.device
def main(
    network: str,
    seeds: list[int] | None,
    latents: tuple[Path, ...],
    class_name: tuple[str, ...],
    output: Path | None,
    precision: str | None,
    device: str | None,
    **arguments: Any,
) -> None:
    """Generate a looping video that interpolates between the images of seeds or latents.

    \b
    aliasfree gen-video --network=training-runs/00000-... --seeds=0-31 --grid=4x2 --output=grid.mp4
    aliasfree gen-video --network=training-runs/00000-... --seeds=7 --rotate=360 --output=spin.gif
    aliasfree gen-video --network=training-runs/00000-... --seeds=0-29 --audio=song.mp3 --canvas=1920x1080
    """
    sources = None if arguments["keyframes"] and not (seeds or latents) else options.combine_sources(seeds, latents)
    codec = arguments["codec"]
    output = output or Path(defaults.OUTDIR, _DEFAULT_NAMES.get(codec, "video.mp4"))

    from aliasfree import save_video
    from aliasfree.video import create_video_format
    from aliasfree_cli.models import open_model

    create_video_format(output, arguments["fps"], codec, arguments["quality"])  # So that an error names `output`.
    with (
        protect_outputs([output]) as journal,
        nullcontext(output) if codec == "png" else journal.stage_output(output) as path,
    ):
        model, labels = open_model(network, device, precision), list(class_name) or None
        frame_count = save_video(model, sources, path, labels=labels, **options.drop_absent(arguments))
    click.echo(f"Saved {frame_count} frames in {output}")
