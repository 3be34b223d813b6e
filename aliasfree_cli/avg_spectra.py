"""`aliasfree avg-spectra`"""

from pathlib import Path
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs

main = click.Group(
    "avg-spectra",
    help="Compare the average power spectra of data sets and generators.",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add_source_options(command: Any) -> Any:
    num_help = f"Images.  [default: all, or {defaults.SPECTRUM_SAMPLES} of a network]"
    for option in (
        options.device,
        options.seed("Chooses the images."),
        options.build_flag("--num", annotation=parameters.ImageCount, help=num_help),
        click.option(
            "--source", required=True, metavar="SOURCE", help="A checkpoint, or a directory or archive of images."
        ),
    ):
        command = option(command)
    return command


def _add_plot_options(file_name: str, default_smooth: float) -> options.Decorator:
    save = options.output(f"{defaults.OUTDIR}/{file_name}", *parameters.PLOT_SUFFIXES, flag="--save")
    dpi = options.build_flag(
        "--dpi", annotation=parameters.Dpi, default=defaults.PLOT_DPI, metavar="DPI", help="The plot's resolution."
    )
    smooth = options.build_flag(
        "--smooth",
        annotation=parameters.SmoothingSigma,
        default=default_smooth,
        metavar="SIGMA",
        help="Of a Gaussian blur.",
    )
    return lambda command: save(options.overwrite(dpi(smooth(command))))


@main.command("stats", cls=Command)
@_add_source_options
def print_stats(**arguments: Any) -> None:
    """Print the mean and the standard deviation of the pixels, for calc."""
    from metrics import compute_pixel_stats

    click.echo("--mean={:g} --std={:g}".format(*compute_pixel_stats(**arguments)))


@main.command("calc", cls=Command)
@_add_source_options
@options.output(None, ".npz", flag="--dest")
@options.overwrite
@options.build_flag(
    "--mean", annotation=parameters.PixelMean, metavar="LEVEL", help="From stats.  [default: the source's own]"
)
@options.build_flag(
    "--std", annotation=parameters.PixelStd, metavar="LEVEL", help="Use the same for all spectra that you compare."
)
@options.build_flag(
    "--beta",
    annotation=parameters.KaiserBeta,
    default=defaults.SPECTRUM_BETA,
    metavar="BETA",
    help="Of the Kaiser window.",
)
@options.build_flag(
    "--interp",
    annotation=parameters.InterpolationFactor,
    default=defaults.SPECTRUM_INTERP,
    help="Samples for each frequency.",
)
def calculate_spectrum(dest: Path, **arguments: Any) -> None:
    """Compute the average power spectrum, and save it."""
    from metrics import compute_spectrum, save_spectrum

    with protect_outputs([dest]) as journal, journal.stage_output(dest) as temporary:
        save_spectrum(spectrum := compute_spectrum(**arguments), temporary)
    if None in (arguments["mean"], arguments["std"]):
        click.echo(f"Using --mean={spectrum.mean:g} --std={spectrum.std:g}. Give these for the spectra to compare.")
    click.echo(f"Saved {dest}")


@main.command("heatmap", cls=Command)
@click.argument("npz_file", type=parameters.parse_path)
@_add_plot_options("heatmap.png", defaults.HEATMAP_SMOOTH)
def draw_heatmap(npz_file: Path, save: Path, **arguments: Any) -> None:
    """Plot one spectrum."""
    from metrics import plot_heatmap

    with protect_outputs([save]) as journal, journal.stage_output(save) as temporary:
        plot_heatmap(npz_file, temporary, **arguments)
    click.echo(f"Saved {save}")


@main.command("slices", cls=Command)
@click.argument("npz_files", type=parameters.parse_path, nargs=-1, required=True)
@_add_plot_options("slices.png", defaults.SLICES_SMOOTH)
def draw_slices(npz_files: tuple[Path, ...], save: Path, **arguments: Any) -> None:
    """Plot spectra together, along the horizontal axis and the diagonal."""
    from metrics import plot_slices

    with protect_outputs([save]) as journal, journal.stage_output(save) as temporary:
        plot_slices(list(npz_files), temporary, **arguments)
    click.echo(f"Saved {save}")
