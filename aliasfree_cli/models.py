"""Loads the model of a command, and checks the flags that depend on it."""

import click

from aliasfree import DiffusionModel, Model, load
from aliasfree_cli import options
from torch_utils import devices


def open_model(network: str, device: str | None, precision: str | None = None) -> Model | DiffusionModel:
    target = devices.select_device(device)
    devices.check_precision(precision, target)
    devices.configure_device(target)
    click.get_current_context().with_resource(devices.precision(precision))
    model = load(network, target)
    if model.G.config.has_mapping and not model.G.config.has_noise_inputs:
        options.report_ignored_flags("noise_mode", reason="this generator has no noise inputs")
    if precision not in (None, "fp32") and not model.G.config.has_reduced_layers:
        options.refuse_flags("precision", reason="does not apply to a network that was built for float32 alone")
    return model
