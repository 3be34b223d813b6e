"""`aliasfree train`, whose flags are generated from the option groups and the built-in recipes."""

import sys
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from aliasfree_cli import options
from aliasfree_cli.command import Command
from dnnlib.settings import Settings
from dnnlib.terminal import translate_parameters
from training.config.fields import get_spec
from training.config.groups import GROUPS
from training.recipes.projected import ProjectedRecipe
from training.recipes.r3gan import R3GanRecipe


def _add_flags(command: Any) -> Any:
    groups: list[type[Settings]] = [*GROUPS.values(), ProjectedRecipe, R3GanRecipe]
    fields = {key: field for group in groups for key, field in group.model_fields.items()}
    for key, field in reversed(fields.items()):
        if get_spec(field).has_flag:
            command = _build_flag(f"--{key.replace('_', '-')}", field)(command)
    return command


def _build_flag(name: str, field: FieldInfo) -> Any:
    """The flag's own default is None, so that a preset applies unless the flag is given."""
    spec, value_type = get_spec(field), _unwrap_type(field.annotation)
    default = spec.default_text or (None if value_type is bool else field.default)
    help = str(field.description) + ("" if default is None else f"  [default: {default}]")
    if value_type is bool:
        return options.switch(name, help)
    if get_origin(value_type) is Literal:
        return click.option(name, type=click.Choice(get_args(value_type)), help=help)
    return click.option(name, type=value_type if value_type in (int, float) else str, metavar=spec.metavar, help=help)


def _unwrap_type(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return _unwrap_type(next(argument for argument in get_args(annotation) if argument is not NoneType))
    return annotation


@click.command("train", cls=Command)
@_add_flags
@click.option("-n", "--dry-run", is_flag=True, help="Show the configuration and stop.")
def main(dry_run: bool, **flags: Any) -> None:
    """Train a model. A flag overrides the preset, which overrides the defaults.

    \b
    aliasfree train --cfg=demo
    aliasfree train --data=photos
    aliasfree train --cfg=stylegan3-r --data=faces.zip --batch=32 --gamma=2 --mirror
    aliasfree train --resume=training-runs/00000-...
    """
    from training import api
    from training.run.triggers import Interrupted

    try:
        if dry_run:
            click.echo(translate_parameters(api.describe_training(**flags)))
        else:
            api.train(**flags)
    except Interrupted as interruption:
        sys.exit(128 + interruption.signal_number)
