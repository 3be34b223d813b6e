"""`aliasfree gen-images`"""

from pathlib import Path
from typing import Any

import click

from aliasfree_cli import options, studio_options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import OutputJournal


@click.command("gen-images", cls=Command)
@options.network
@click.option("--seeds", type=options.parse_seeds, metavar="LIST", help="Seeds and ranges, such as 0,1,4-6.")
@options.latents
@options.trunc
@options.class_name
@click.option(
    "--weights",
    type=studio_options.parse_numbers,
    metavar="LIST",
    help="Average the latents into one image, with these weights.",
)
@studio_options.editing
@options.switch("--anchor", "Keep each image's position and rotation under edits and mixing.")
@studio_options.canvas
@options.switch("--panorama", "Blend all the latents along one canvas, panorama.png.")
@options.noise_mode
@options.translate("Shift right and down, in image widths.")
@options.rotate("Rotate counterclockwise.")
@click.option(
    "--grid",
    type=lambda text: text if text == "auto" else options.parse_grid(text),
    is_flag=False,
    flag_value="auto",
    metavar="[WxH]",
    help="Save one contact sheet, grid.png, of this many columns and rows, or else nearly square.",
)
@options.switch("--save-latents", "Also save each image's W latent, as an .npz file.")
@options.sampling
@options.outdir
@options.overwrite
@options.batch
@options.precision
@options.device
def main(
    network: str,
    seeds: list[int] | None,
    latents: tuple[Path, ...],
    class_name: str | None,
    save_latents: bool | None,
    sampling: dict[str, Any],
    precision: str | None,
    device: str | None,
    **arguments: Any,
) -> None:
    """Generate an image for each seed or latent.

    \b
    aliasfree gen-images --network=training-runs/00000-... --seeds=0-9 --trunc=0.7 --outdir=samples
    aliasfree gen-images --network=training-runs/00000-... --seeds=0-23 --grid=6x4
    aliasfree gen-images --network=training-runs/00000-... --seeds=7 --canvas=1920x1080 --edit=0:2
    """
    sources = options.combine_sources(seeds, latents)

    from aliasfree import save_images
    from aliasfree_cli.models import open_model

    model = open_model(network, device, precision)
    if not model.G.c_dim:
        options.report_ignored_flags("class_name", reason="this network is unconditional")
        class_name = None
    if model.G.config.has_mapping and not model.G.config.has_input_transform:
        options.report_ignored_flags("translate", "rotate", reason="this generator has no input transform")
        del arguments["translate"], arguments["rotate"]
    journal = OutputJournal(ignore=("seeds", "latents", "grid", "save_latents"))
    path, count = save_images(
        model,
        sources,
        label=class_name,
        save_latents=bool(save_latents),
        writer=journal,
        **options.drop_absent(arguments),
        **sampling,
    )
    click.echo(f"Saved {count} image{'s' * (count > 1)} in {path}")
