"""The resize of each published protocol. Inputs are float `[batch, 3, height, width]` with integer values in 0..255."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dnnlib.parallel import map_in_threads
from torch_utils.devices import copy_to_device


def resize_bilinear_tf1(rgb: Tensor, side: int) -> Tensor:
    """TensorFlow 1's bilinear resize, without antialiasing or rounding, which torch-fidelity uses."""
    from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

    return interpolate_bilinear_2d_like_tensorflow1x(rgb, (side, side), align_corners=False)


def resize_bicubic_pillow(rgb: Tensor, side: int) -> Tensor:
    """Pillow's 8-bit bicubic resize, which dgm-eval uses.

    It runs on the host for every device: Pillow rounds and clamps between its two passes, and `F.interpolate` does not.
    """

    def resize_image(pixels: np.ndarray) -> np.ndarray:
        # Width first, as in the Pillow 9.2 that dgm-eval pins. Pillow 13 chooses the order by the image's shape.
        image = Image.fromarray(pixels).resize((side, len(pixels)), Image.Resampling.BICUBIC)
        return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))

    images = rgb.to(torch.uint8).permute(0, 2, 3, 1).contiguous().numpy(force=True)
    resized = torch.from_numpy(np.stack(list(map_in_threads(resize_image, images))))
    return copy_to_device(resized, rgb.device).permute(0, 3, 1, 2).float()
