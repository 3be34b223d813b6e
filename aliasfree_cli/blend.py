"""`aliasfree blend`"""

from pathlib import Path
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs


@click.command("blend", cls=Command)
@click.option("--network", required=True, multiple=True, metavar="SOURCE", help=f"{options.NETWORK_HELP} Give two.")
@options.build_flag(
    "--weight",
    annotation=parameters.BlendWeight,
    metavar="SHARE",
    help=f"The second model's share.  [default: {defaults.BLEND_WEIGHT}; with --depth, 1]",
)
@options.build_flag(
    "--depth",
    annotation=parameters.Depth,
    metavar="STYLE",
    help="Take the styles below this one from the first model alone.",
)
@options.build_flag(
    "--softness",
    annotation=parameters.Depth,
    metavar="STYLES",
    help=f"The width of the switch at --depth.  [default: {defaults.BLEND_SOFTNESS:g}]",
)
@options.switch("--allow-unrelated", "Blend models that share no ancestor.")
@options.output(None, ".safetensors")
@options.overwrite
def main(network: tuple[str, ...], output: Path, **arguments: Any) -> None:
    """Make one model from two, of which one was fine-tuned from the other, or both from a third.

    \b
    aliasfree blend --network=photos.pkl --network=paintings.pkl --output=halfway.safetensors
    aliasfree blend --network=photos.pkl --network=paintings.pkl --depth=7 --output=painted.safetensors
    """
    if len(network) != 2:
        raise click.UsageError(f"A blend has two models, not {len(network)}. Give --network twice.")

    from aliasfree import blend_models, load

    with protect_outputs([output]) as journal, journal.stage_output(output) as temporary:
        first, second = (load(source, "cpu") for source in network)
        blend_models(first, second, **options.drop_absent(arguments)).save(temporary)
    click.echo(f"Saved {output}")
