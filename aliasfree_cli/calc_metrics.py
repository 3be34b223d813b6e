"""`aliasfree calc-metrics`"""

import json
from typing import Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from training.config.fields import split_names


@click.command("calc-metrics", cls=Command)
@click.option("--network", metavar="SOURCE", help=options.NETWORK_HELP)
@click.option(
    "--images", metavar="PATH", help="A directory, an archive or an .npz file, to measure instead of a network."
)
@options.build_flag(
    "--metrics", annotation=split_names, default=defaults.METRIC, metavar="LIST", help="Comma-separated names."
)
@click.option(
    "--data", metavar="PATH", help="The real images, or their .npz statistics.  [default: the snapshot's own]"
)
@options.switch("--mirror", "Add mirror images, for fid50k, kid50k and pr50k3.  [default: as in training]")
@options.build_flag(
    "--gpus", annotation=parameters.ProcessCount, default=defaults.GPUS, help="GPUs, or processes on a CPU."
)
@options.build_flag(
    "--num", annotation=parameters.ImageCount, help="Use this many samples instead of the standard number."
)
@options.build_flag("--num-real", annotation=parameters.ImageCount, help="Use at most this many real images.")
@options.build_flag("--seed", annotation=parameters.Seed, help=f"Chooses the samples.  [default: {defaults.SEED}]")
@options.sampling
@options.weights()
@options.switch("--verbose", "Show progress.", default=True)
@options.precision
@options.device
def main(network: str | None, metrics: tuple[str, ...], sampling: dict[str, Any], **arguments: Any) -> None:
    """Measure a checkpoint or a directory of images, and print a line of JSON for each metric.

    The lines of a snapshot in a run directory are also added to that directory's metric-NAME.jsonl.

    \b
    distance to the real images  fid50k_full, kid50k_full, fd_dinov2, fd_pixels, fid50k, kid50k
    precision and recall         pr50k3_full, pr50k3
    without real images          is50k, ppl2_wend
    equivariance                 eqt50k_int, eqt50k_frac, eqr50k

    \b
    aliasfree calc-metrics --network=training-runs/00000-... --metrics=fid50k_full,eqr50k
    aliasfree calc-metrics --images=out --data=photos --metrics=kid50k_full
    """
    if bool(network) == bool(arguments["images"]):
        raise click.UsageError("Give either --network, a checkpoint, or --images, a directory of images.")

    from metrics import evaluate_many

    weights = options.pop_weights(arguments)
    evaluate_many(
        metrics,
        network,
        weights=weights,
        strict=True,
        append_to_run=True,
        report=_print_record,
        **arguments,
        **sampling,
    )


def _print_record(record: dict[str, Any]) -> None:
    print(json.dumps(record), flush=True)
