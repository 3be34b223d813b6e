"""The generator's input: Fourier features under a learned rotation and translation (Karras et al. 2021, F.1)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aliasfree.networks.mapping import Dense, draw_normal
from aliasfree.networks.schedule import Signal
from aliasfree.networks.script_support import DescribedModule
from aliasfree.networks.sizes import Size, get_nominal_resolution
from aliasfree.networks.tensors import check_shape, copy_features
from dnnlib.errors import UserError
from torch_utils.constants import get_constant
from torch_utils.frozen import get_cached_transform
from torch_utils.ops.conv2d import conv2d


class FourierInput(DescribedModule):
    """Users may set `transform`: the inverse of the image's 3x3 transform, in image widths."""

    constant_buffers = ("transform", "freqs", "phases")
    transform: Tensor
    freqs: Tensor
    phases: Tensor

    def __init__(self, w_dim: int, signal: Signal, img_size: Size, *, use_affine: bool) -> None:
        """Without `use_affine`, the features do not depend on w."""
        super().__init__()
        self.w_dim, self.signal = w_dim, signal
        self.fade_width = max(signal.rate / 2 - signal.cutoff, 1e-8)
        self.image_width = img_size[1] / get_nominal_resolution(img_size)  # In units of the canvas.
        self.weight = nn.Parameter(draw_normal(signal.channels, signal.channels))
        self.affine = Dense(w_dim, 4) if use_affine else None
        for name, shape in (("transform", (3, 3)), ("freqs", (signal.channels, 2)), ("phases", (signal.channels,))):
            self.register_buffer(name, torch.empty(shape))
        if not self.weight.is_meta:
            self._initialize()

    @torch.no_grad()
    def _initialize(self) -> None:
        if self.affine is not None:
            self.affine.weight.zero_()  # No rotation and no translation.
            self.affine.bias[0] = 1
        self.transform = torch.eye(3)
        self.freqs = self.signal.cutoff * _draw_points_in_disc(self.signal.channels)
        self.phases = torch.rand(self.signal.channels) - 0.5

    def forward(self, w: Tensor, transform: Tensor | None = None) -> Tensor:
        """`w` is `[batch, w_dim]`. `transform`, `[3, 3]` or `[batch, 3, 3]`, overrides the stored one."""
        x = self.compute_features(check_shape("w", w, self.w_dim).float(), transform, self.signal.channels)
        return copy_features(x, self.signal.channels)

    def compute_features(self, w: Tensor, transform: Tensor | None, channels: int) -> Tensor:
        """As `forward`, but channels-last and zero-padded to `channels`."""
        signal = self.signal
        grid = get_constant(_build_grid, w.device, signal.size, signal.rate).expand(w.shape[0], -1, -1)
        return self.mix_waves(self.compute_waves(w, transform, grid).unflatten(1, signal.size), channels)

    def compute_waves(self, w: Tensor, transform: Tensor | None, points: Tensor) -> Tensor:
        """`[batch, count, channels]`, at `points`: the `[batch, count, 3]` values of (x, y, 1)."""
        signal, transform = self.signal, self.transform if transform is None else transform
        if transform.shape not in ((3, 3), (1, 3, 3), (w.shape[0], 3, 3)):
            raise UserError(f"`transform` must have the shape [3, 3] or [{len(w)}, 3, 3], not {list(transform.shape)}")
        pose = self.affine(w) if self.affine else get_constant(torch.eye, w.device, 4)[:1].expand(w.shape[0], -1)
        pose = pose / torch.linalg.vector_norm(pose[:, :2], dim=1, keepdim=True)
        rotation, shift = (pose @ get_constant(_build_pose_basis, w.device)).unflatten(1, (2, 5)).split([2, 3], dim=2)
        units = get_constant(torch.tensor, w.device, (1.0, 1.0, self.image_width))
        # A wave's phase is a linear function of (x, y, 1), with these coefficients: [batch, channels, 3].
        coefficients = self.freqs @ (rotation @ torch.addcmul(shift, transform[..., :2, :], units))
        waves = torch.baddbmm(self.phases, points, coefficients.mT, beta=2 * math.pi, alpha=2 * math.pi).sin()

        # A transform that zooms out raises frequencies, so amplitudes fall to zero at the Nyquist frequency.
        frequencies = torch.linalg.vector_norm(coefficients[..., :2], dim=2)
        return waves * F.hardtanh(signal.rate / 2 - frequencies, 0, self.fade_width)[:, None]

    def mix_waves(self, waves: Tensor, channels: int = 0) -> Tensor:
        """The features of `[batch, height, width, channels]` waves, zero-padded to at least `channels`."""
        gain = 1 / (self.fade_width * math.sqrt(self.signal.channels))
        return conv2d(waves.permute(0, 3, 1, 2), get_cached_transform(_prepare_weight, self.weight, gain, channels))


def _prepare_weight(weight: Tensor, gain: float, out_channels: int) -> Tensor:
    weight = weight[..., None, None] * gain
    return F.pad(weight, (0, 0, 0, 0, 0, 0, 0, out_channels - len(weight))) if out_channels > len(weight) else weight


def _build_pose_basis() -> Tensor:
    """Maps (cos, sin, x, y) to the flattened rows (cos, -sin, 0, 0, -x) and (sin, cos, 0, 0, -y)."""
    cos, sin, x, y = torch.eye(4).unbind()
    return torch.stack([cos, -sin, 0 * x, 0 * x, -x, sin, cos, 0 * y, 0 * y, -y], dim=1)


def _build_grid(size: tuple[int, int], rate: int) -> Tensor:
    """(x, y, 1) of each pixel's center, row by row, in units of the canvas."""
    y, x = torch.cartesian_prod(*((torch.arange(side) - (side - 1) / 2) / rate for side in size)).unbind(1)
    return torch.stack([x, y, torch.ones_like(x)], dim=1)


def _draw_points_in_disc(count: int) -> Tensor:
    radius, angle = torch.rand(count, 1).sqrt(), 2 * math.pi * torch.rand(count, 1)
    return radius * torch.cat([angle.cos(), angle.sin()], dim=1)
