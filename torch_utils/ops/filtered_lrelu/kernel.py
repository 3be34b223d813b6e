"""The interface that the lane kernel and the tensor-core kernel implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.ops.filtered_lrelu.variant import Mode, Spec, Variant


class Operands(NamedTuple):
    """The op's small tensors. `scale` and `post` are `[batch, channels]`; those and `bias` are float32."""

    fu: Tensor
    fd: Tensor
    scale: Tensor
    bias: Tensor
    post: Tensor


class Kernel(ABC):
    """The three passes of one variant, built for one device."""

    variant: Variant

    def forward(self, x: Tensor, operands: Operands, spec: Spec, record: bool) -> tuple[Tensor, Tensor]:
        """Returns y and the signs."""
        fine_size, size = spec.get_sizes(x.shape[2:], operands.fu, operands.fd)
        y, signs = allocate_image(x, size), self.allocate_signs(x, fine_size, record)
        self.run_pass(Mode.RECORD if record else Mode.INFER, x, None, y, signs, operands, spec)
        return y, signs

    def backward(
        self, dy: Tensor, y: Tensor | None, signs: Tensor, operands: Operands, size: Sequence[int], spec: Spec
    ) -> tuple[Tensor, Tensor]:
        """Returns dx, and the gradients of scale, bias and post as `[3, batch, channels]`.

        Without `y`, only the gradient of the bias is valid.
        """
        dx = allocate_image(dy, size)
        return dx, self.run_pass(Mode.BACKWARD, dy, y, dx, signs, operands, spec).sum(0)

    @staticmethod
    @abstractmethod
    def allocate_signs(x: Tensor, fine_size: Sequence[int], record: bool) -> Tensor:
        """Uninitialized signs, in the format that the kernel's source describes."""

    @abstractmethod
    def run_pass(
        self,
        mode: Mode,
        source: Tensor,
        y: Tensor | None,
        target: Tensor,
        signs: Tensor,
        operands: Operands,
        spec: Spec,
    ) -> Tensor:
        """Fills `target`, and returns the lanes' partial sums, of which a forward pass has none.

        Each lane writes its own, since atomic additions would round differently from run to run.
        """


def allocate_image(like: Tensor, size: Sequence[int]) -> Tensor:
    return torch.empty(
        (*like.shape[:2], *size), dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )
