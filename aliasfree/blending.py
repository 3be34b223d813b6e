"""Makes one generator from two, by interpolating their weights or by switching layers (Pinkney and Adler 2020)."""

import copy
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from aliasfree import defaults
from aliasfree.checkpoints import Provenance
from aliasfree.model import Model, Network, resolve_gan
from aliasfree.networks import Generator
from aliasfree.parameters import BlendWeight, Depth
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments

# Of the median cosine between corresponding weights, which is about 0 for independently initialized networks.
MIN_SIMILARITY = 0.1
_TRAINING_SETTINGS = {"num_fp16_res", "conv_clamp", "magnitude_ema_beta", "w_avg_beta"}
_MAPPING_SETTINGS = {"z_dim", "c_dim", "map_depth", "lr_multiplier"}


@validate_arguments
def blend_models(
    first: Network,
    second: Network,
    *,
    weight: BlendWeight | None = None,
    depth: Depth | None = None,
    softness: Depth | None = None,
    allow_unrelated: bool = False,
) -> Model:
    """Return a model with `weight` of `second` in its weights.

    With `depth`, the mapping network and the styles below `depth` are those of `first`, and the share of `second`
    rises to `weight` over `softness` styles around it.
    """
    if softness is not None and depth is None:
        raise UserError("`softness` is the width of the switch at a depth. Give `depth`.")
    base, other = resolve_gan(first), resolve_gan(second)
    G = copy.deepcopy(base.G)
    _check_architectures(G, other.G, uses_mapping=depth is None)
    targets = G.state_dict()
    sources = {name: tensor.to(G.mapping.w_avg.device) for name, tensor in other.G.state_dict().items()}
    if depth is None:
        shares = dict.fromkeys(targets, defaults.BLEND_WEIGHT if weight is None else weight)
    else:
        ramp = _compute_ramp(G, depth, defaults.BLEND_SOFTNESS if softness is None else softness)
        shares = {name: share * (1 if weight is None else weight) for name, share in ramp.items()}
    if not allow_unrelated and (similarity := _compute_similarity(G, sources)) < MIN_SIMILARITY:
        raise UserError(
            f"The two models share no ancestor: their weights have a correlation of {similarity:.2f}, so a blend "
            "would be noise. Blend a model with one that was fine-tuned from it, or give `allow_unrelated`."
        )
    for name, share in shares.items():
        if name.endswith("magnitude_ema"):  # A mean square, which must stay positive when `weight` extrapolates.
            targets[name].mul_((sources[name] / targets[name].clamp(min=1e-20)) ** share)
        elif targets[name].is_floating_point():
            targets[name].lerp_(sources[name], share)
    return Model(G, _merge_provenance(base, other))


def _check_architectures(first: Generator, second: Generator, *, uses_mapping: bool) -> None:
    ignored = _TRAINING_SETTINGS | (set() if uses_mapping else _MAPPING_SETTINGS)
    settings = [{"model": G.config.preset} | G.config.model_dump(exclude={"model", *ignored}) for G in (first, second)]
    names = [name for name in settings[0] | settings[1] if settings[0].get(name) != settings[1].get(name)]
    names = ["model"] if "model" in names else names
    if "layers" in names:
        raise UserError("The two models have different layers. Blend a model with one that was fine-tuned from it.")
    if names:
        differences = "; ".join(f"{name} is {settings[0].get(name)} and {settings[1].get(name)}" for name in names)
        remedy = (
            "Give `depth`, which keeps the first one's mapping network."
            if set(names) <= _MAPPING_SETTINGS
            else "Blend a model with one that was fine-tuned from it at the same size."
        )
        raise UserError(f"The two models have different architectures: {differences}. {remedy}")


def _compute_ramp(G: Generator, depth: float, softness: float) -> dict[str, float]:
    """The second model's share of each synthesis tensor. It is a half between styles `depth - 1` and `depth`."""
    if not (indices := G.synthesis.get_style_indices()):
        raise UserError(f"A {G.config.preset} generator has no numbered layers. Omit `depth`.")
    if depth > G.num_ws - 1:
        raise UserError(f"This network has no style {depth:g}. Give `depth` from 0 to {G.num_ws - 1}.")
    return {
        f"synthesis.{name}": min(max((index + 0.5 - depth) / max(softness, 1e-6) + 0.5, 0), 1)
        for name in G.synthesis.state_dict()
        for prefix, index in indices.items()
        if f"{name}.".startswith(f"{prefix}.")
    }


def _compute_similarity(G: Generator, sources: dict[str, Tensor]) -> float:
    """Of the weight matrices, which unlike biases start from random values."""
    with torch.no_grad():
        cosines = [
            F.cosine_similarity(weight.flatten(), sources[f"synthesis.{name}"].flatten(), dim=0).item()
            for name, weight in G.synthesis.named_parameters()
            if weight.ndim > 1
        ]
    return median(cosines or [1])


def _merge_provenance(base: Model, other: Model) -> Provenance:
    ancestors = [name for model in (base, other) for name in model.derive_provenance().ancestors]
    return base.derive_provenance().model_copy(update={"ancestors": tuple(dict.fromkeys(ancestors))})
