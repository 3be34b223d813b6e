"""`aliasfree export`"""

from pathlib import Path
from typing import Any, get_args

import click

from aliasfree.defaults import DEFAULT_ONNX_INPUT, DEFAULT_ONNX_TRUNCATION, EXPORT_SUFFIXES, OnnxInput
from aliasfree.outputs import parse_output_file
from aliasfree.parameters import parse_path
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs


@click.command("export", cls=Command)
@options.network
@click.option(
    "--output",
    type=parse_path,
    required=True,
    metavar="FILE",
    help=f"The {' or '.join(EXPORT_SUFFIXES)} file to write, or with --hub the directory.",
)
@options.switch("--hub", "Write a directory for the Hugging Face Hub, with a model card and samples.")
@options.switch("--generator-only", "Keep only G_ema, and drop the data set's name.")
@click.option(
    "--input",
    type=click.Choice(get_args(OnnxInput)),
    help=f"The latents that an ONNX graph takes.  [default: {DEFAULT_ONNX_INPUT}]",
)
@click.option(
    "--trunc",
    type=options.parse_truncation,
    metavar="PSI",
    help=f"The truncation of an ONNX graph.  [default: {DEFAULT_ONNX_TRUNCATION}]",
)
@options.overwrite
def main(network: str, output: Path, hub: bool | None, **values: Any) -> None:
    """Write a checkpoint in our format, as a .pkl for NVlabs/stylegan3, as ONNX, or for the Hugging Face Hub.

    \b
    aliasfree export --network=old.pkl --output=model.safetensors --generator-only
    aliasfree export --network=training-runs/00000-... --output=model.onnx
    aliasfree export --network=training-runs/00000-.../best --hub --output=my-model
    """
    if hub or parse_output_file(output, EXPORT_SUFFIXES).suffix.lower() != ".onnx":
        options.refuse_flags("input", "trunc", reason="is only for an .onnx file")

    from aliasfree.checkpoints import export_checkpoint, locate_checkpoint

    if hub:
        from aliasfree.sharing import export_hub_directory, list_hub_files

        with protect_outputs(list_hub_files(output)):
            export_hub_directory(network, output, overwrite=True, **options.drop_absent(values))
    else:
        with protect_outputs([output]) as journal, journal.stage_output(output) as temporary:
            export_checkpoint(network, temporary, **options.drop_absent(values))
            journal.add_input(locate_checkpoint(network))  # Protects a download. `stage_output` checks it on exit.
    click.echo(f"Saved {output}")
