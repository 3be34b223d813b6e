"""Invalid arguments of the public ops."""

import re
from functools import partial
from unittest import mock

import pytest
import torch

from dnnlib import UserError
from torch_utils.ops.activation import activate
from torch_utils.ops.affine_warp import warp_images
from torch_utils.ops.conv2d import conv2d, upsample_conv2d
from torch_utils.ops.filtered_lrelu import filtered_lrelu
from torch_utils.ops.upfirdn2d import upfirdn2d

X, WEIGHT, FILTER = torch.zeros(2, 3, 4, 4), torch.zeros(5, 3, 3, 3), torch.ones(12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(filtered_lrelu, X[0]), "`x` must be"),
        (partial(filtered_lrelu, X.long()), "not torch.int64"),
        (partial(filtered_lrelu, X, b=torch.zeros(2)), "`b` must have shape [3] on cpu, not [2]"),
        (partial(filtered_lrelu, X, post=torch.zeros(2, 3, device="meta")), "`post` must have shape [2, 3] on cpu"),
        (partial(filtered_lrelu, X, gain=0), "`gain`"),
        (partial(filtered_lrelu, X, slope=-1), "`slope`"),
        (partial(filtered_lrelu, X, clamp=float("nan")), "`clamp`"),
        (partial(filtered_lrelu, X, impl="gpu"), "`impl`"),
        (partial(filtered_lrelu, X, up=0), "`up`"),
        (partial(filtered_lrelu, X, padding=[1, 2, 3]), "`padding` must be"),
        (partial(filtered_lrelu, X, padding=None), "`padding` must be"),
        (partial(filtered_lrelu, X, torch.tensor(1.0), FILTER, up=2, down=2), "`fu`"),
        (partial(filtered_lrelu, X, FILTER, FILTER, up=2, down=2), "Increase `padding`"),
        (partial(upfirdn2d, X[0], None), "`x` must be"),
        (partial(upfirdn2d, X, FILTER), "Increase `padding`"),
        (partial(upfirdn2d, X, torch.ones(2, requires_grad=True)), "requires_grad=True"),
        (partial(activate, X[0]), "`x` must be"),
        (partial(activate, X, bias=torch.ones(2)), "`bias` must have shape [3]"),
        (partial(activate, X, noise=torch.ones(4, 4)), "`noise` must have shape [2, 1, 4, 4]"),
        (partial(conv2d, X[0, 0], WEIGHT), "`x` must be"),
        (partial(conv2d, X, WEIGHT[:, :2]), "`weight` must have shape [outputs, 3, height, width]"),
        (partial(conv2d, X, WEIGHT, torch.ones(3)), "`bias` must have shape [5]"),
        (partial(conv2d, X, WEIGHT, stride=0), "`stride`"),
        (partial(upsample_conv2d, X, WEIGHT[:, :2]), "not [5, 2, 3, 3]"),
        (partial(warp_images, X, torch.zeros(1, 2, 3)), "`matrices` must have shape [2, 2, 3]"),
    ],
)
def test_invalid_argument_raises_user_error_that_names_the_parameter(call, message):
    with pytest.raises(UserError, match=re.escape(message)):
        call()


@pytest.mark.parametrize(("op", "function_name"), [(conv2d, "conv2d"), (upsample_conv2d, "conv_transpose2d")])
def test_out_of_memory_error_of_a_valid_convolution_propagates(op, function_name):
    with (
        mock.patch(f"torch.nn.functional.{function_name}", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        op(X, WEIGHT)
