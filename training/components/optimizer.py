"""Adam as a fixed set of tensors, which can be saved, loaded and sent like a network's.

`torch.optim.Adam` makes its state at the first step, and its import costs a second and 170 MB.
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from training.recipes.objective import Adam

EPSILON = 1e-8


class Optimizer:
    """Steps the parameters of `network` that require gradients now."""

    def __init__(self, network: nn.Module, settings: Adam) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._state = {
            name: {"mean": torch.zeros_like(p), "square": torch.zeros_like(p), "step": p.new_zeros(())}
            for name, p in self.parameters.items()
        }

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], overflow: Tensor | None = None) -> None:
        """A parameter without a gradient stays as it is, with its state. So do all if the flag `overflow` is 1."""
        parameters: list[Tensor] = [self.parameters[name] for name in gradients]
        means, squares, steps = ([self._state[name][key] for name in gradients] for key in ("mean", "square", "step"))
        lr, (beta1, beta2) = self.settings
        adam(
            *(parameters, list(gradients.values()), means, squares, [], steps),
            fused=True,
            found_inf=overflow,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=0,
            eps=EPSILON,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors. Without momentum a step overwrites the mean, so that is left out."""
        keys = ("mean", "square", "step") if self.settings.betas[0] else ("square", "step")
        return {f"{name}.{key}": state[key] for name, state in self._state.items() for key in keys}
