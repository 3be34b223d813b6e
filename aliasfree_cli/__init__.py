"""The `aliasfree` command. Each sub-command imports PyTorch only once it runs, so help and usage errors are fast."""

import click

from aliasfree_cli import (
    avg_spectra,
    blend,
    cache,
    calc_metrics,
    dataset_tool,
    directions,
    export,
    gen_images,
    gen_video,
    info,
    mix,
    nearest,
    project,
    save_npz,
    sticking,
    train,
    view,
)

_COMMANDS = (
    train,
    view,
    gen_images,
    gen_video,
    mix,
    directions,
    blend,
    project,
    calc_metrics,
    save_npz,
    nearest,
    sticking,
    avg_spectra,
    dataset_tool,
    info,
    export,
    cache,
)

main = click.Group(
    "aliasfree",
    commands=[module.main for module in _COMMANDS],
    help="Train, sample and measure alias-free GANs (StyleGAN3).",
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
click.version_option(package_name="aliasfree")(main)
