"""`aliasfree info`"""

import json

import click

from aliasfree_cli import options
from aliasfree_cli.command import Command


@click.command("info", cls=Command)
@click.argument("sources", nargs=-1)
@click.option("--network", metavar="SOURCE", multiple=True, help=options.NETWORK_HELP)
@click.option("--json", "as_json", is_flag=True, help="Print every setting, as JSON.")
def main(sources: tuple[str, ...], network: tuple[str, ...], as_json: bool) -> None:
    """Describe a checkpoint or a run. For several, compare their settings and scores.

    \b
    aliasfree info network-snapshot-005000.pkl
    aliasfree info training-runs/*
    """
    if not (locations := [*sources, *network]):
        raise click.UsageError(
            "Give one checkpoint or more: a snapshot or .pkl file, a run directory, a URL or a model's name."
        )

    from aliasfree import compare_models, describe_model, get_model_info

    if as_json:
        records = list(map(get_model_info, locations))
        click.echo(json.dumps(records if len(records) > 1 else records[0], indent=2))
    else:
        click.echo(compare_models(list(locations)) if len(locations) > 1 else describe_model(locations[0]))
