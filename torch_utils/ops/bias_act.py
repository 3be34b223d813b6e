"""`bias_act`, for scripts that were written against NVlabs/stylegan3."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dnnlib import UserError
from torch_utils.ops.activation import activate

# The negative slope of each piecewise linear activation, and the other activations.
_SLOPES = {"linear": 1.0, "relu": 0.0, "lrelu": 0.2}
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": F.elu,
    "selu": F.selu,
    "softplus": F.softplus,
    "swish": F.silu,
}


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """Add `b` along `dim`, apply `act`, multiply by `gain` and clamp. `alpha` is the slope of `lrelu`."""
    if act not in _SLOPES | _FUNCTIONS:
        raise UserError(f"`act` is {act!r}, and should be one of {', '.join(_SLOPES | _FUNCTIONS)}.")
    gain = float((math.sqrt(2) if act in ("relu", "lrelu", "swish") else 1) if gain is None else gain)
    slope = float(alpha) if act == "lrelu" and alpha is not None else _SLOPES.get(act, 1)
    if act == "lrelu" and impl != "ref" and (x.ndim, dim) == (4, 1) and gain > 0 and 0 < slope <= 1:
        return activate(x, bias=b, gain=gain, slope=slope, clamp=clamp)
    if b is not None:
        x = x + b.view(-1, *[1] * (x.ndim - 1 - dim))
    x = (_FUNCTIONS[act](x) if act in _FUNCTIONS else F.leaky_relu(x, slope)) * gain
    return x if clamp is None else x.clamp(-clamp, clamp)
