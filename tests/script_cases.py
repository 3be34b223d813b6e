"""Calls of the ops that scripts use. On NVlabs/stylegan3, they gave `data/script-helpers.npz`."""

import torch

from torch_utils.ops import bias_act, upfirdn2d


def compute_cases():
    x, bias = torch.linspace(-40, 40, 120).sin().view(1, 2, 6, 10) * 3, torch.tensor([0.5, -1])
    filters = {
        "none": upfirdn2d.setup_filter(None),
        "short": upfirdn2d.setup_filter([1, 4, 2], gain=2, flip_filter=True),
        "long": upfirdn2d.setup_filter(range(1, 9), gain=4),
        "wide": upfirdn2d.setup_filter([[1, 2, 3, 4], [5, 6, 7, 9]], normalize=False),
    }
    cases = dict(filters)
    for name, f in filters.items():
        cases[f"{name} filtered"] = upfirdn2d.filter2d(x, f, [1, 0], gain=2)
        cases[f"{name} up"] = upfirdn2d.upsample2d(x, f, flip_filter=True)
        cases[f"{name} up 3"] = upfirdn2d.upsample2d(x, f, 3, [1, -1, 0, 2], impl="ref")
        cases[f"{name} down"] = upfirdn2d.downsample2d(x, f, gain=3)
    for act in ("linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"):
        cases[act] = bias_act.bias_act(x, bias, act=act)
        cases[f"{act} rows"] = bias_act.bias_act(x[0, :, 0], bias, 0, act, alpha=0.1, gain=1.5, clamp=2)
    return cases
