"""The options that gen-images and gen-video share: canvases, and edits of the latents."""

import re
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree.parameters import MAX_CANVAS_SIDE, Edit
from aliasfree_cli import options


def parse_canvas(text: str) -> tuple[int, int]:
    """`1920x1080`, as (width, height)."""
    match = re.fullmatch(r"(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})", text.strip())
    if not match or not all(1 <= int(side) <= MAX_CANVAS_SIDE for side in match.groups()):
        raise ValueError(
            f"'{text:.60}' is not a size. Write WIDTHxHEIGHT from 1 to {MAX_CANVAS_SIDE:,}, like 1920x1080."
        )
    return int(match[1]), int(match[2])


def parse_edit(text: str) -> Edit:
    """`3:-1.5` is -1.5 steps along direction 3, and `3:-1.5:0-6` is the same in styles 0 to 6."""
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*:([^:]+)(?::(.+))?", text)):
        raise ValueError(
            f"'{text:.60}' is not an edit. Write DIRECTION:AMOUNT or DIRECTION:AMOUNT:STYLES, like 3:-1.5:0-6."
        )
    amount = options.build_type(parameters.Amount)(match[2])
    return Edit(int(match[1]), amount, options.parse_styles(match[3]) if match[3] else None)


def parse_numbers(text: str) -> list[float]:
    return list(map(options.build_type(parameters.Amount), text.strip(", ").split(",")))


canvas = click.option(
    "--canvas", type=parse_canvas, metavar="WxH", help="The size in pixels, around the ordinary image. StyleGAN3 only."
)
_EDITING = (
    options.build_flag(
        "--trunc-centers",
        annotation=parameters.CenterCount,
        help="Truncate toward the nearest of this many cluster centers.",
    ),
    options.build_flag("--mix-seed", annotation=parameters.Seed, metavar="SEED", help="The seed of --mix-styles."),
    click.option(
        "--mix-styles", type=options.parse_styles, metavar="LIST", help="The layers that come from --mix-seed."
    ),
    click.option(
        "--directions",
        metavar="FILE",
        help=f"A file from `aliasfree directions`, or pca or sefa.  [default: {defaults.DIRECTION_METHOD}]",
    ),
    click.option(
        "--edit",
        "edits",
        type=parse_edit,
        multiple=True,
        metavar="N:AMOUNT[:STYLES]",
        help="Step along direction N, in some styles or all. May be repeated.",
    ),
)


def editing(command: Any) -> Any:
    for option in reversed(_EDITING):
        command = option(command)
    return command
