"""`aliasfree save-npz`"""

from pathlib import Path
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import protect_outputs


@click.command("save-npz", cls=Command)
@click.option("--source", required=True, metavar="SOURCE", help="A checkpoint, or a directory or archive of images.")
@options.output(None, ".npz")
@options.switch("--statistics", "Write the features' mu and sigma instead of the images.")
@options.build_flag(
    "--features",
    annotation=parameters.FrechetFeatureName,
    default=defaults.STATISTICS_FEATURES,
    help="Of the statistics.",
)
@options.build_flag(
    "--num",
    annotation=parameters.ImageCount,
    help=f"Images.  [default: all, or {defaults.METRIC_SAMPLES} of a network]",
)
@options.seed("Chooses the images.")
@options.sampling
@options.weights("--inception", "--dinov2")
@options.overwrite
@options.device
def main(
    source: str, output: Path, statistics: bool | None, features: Any, sampling: dict[str, Any], **arguments: Any
) -> None:
    """Write images, or their feature statistics, as an .npz file for calc-metrics and other evaluators.

    \b
    aliasfree save-npz --source=training-runs/00000-... --output=samples.npz
    aliasfree save-npz --source=photos --statistics --output=photos.npz
    """
    if not statistics:
        options.refuse_flags("features", "inception", "dinov2", reason="needs --statistics")
    weights = options.pop_weights(arguments, features)

    from metrics import save_image_batch, save_statistics

    with protect_outputs([output]) as journal, journal.stage_output(output) as temporary:
        if statistics:
            count = save_statistics(source, temporary, features=features, weights=weights, **arguments, **sampling)
        else:
            count = save_image_batch(source, temporary, **arguments, **sampling)
    click.echo(f"Saved {'the statistics of ' * bool(statistics)}{count} images in {output}")
