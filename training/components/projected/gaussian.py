"""A discriminator in closed form: the log ratio of two Gaussians, fitted to real and to generated features.

A trained discriminator soon separates pretrained features perfectly, and its gradient then points at one flaw after
another. This one has the generator descend the KL divergence between the two fits, in all directions at once.
"""

import torch
from torch import Tensor, nn

RIDGE = 0.1  # Is added to both covariances, relative to the real features' mean variance.
REAL_RATE, FAKE_RATE = 0.005, 0.1  # The weight of one iteration in the running moments.


class RunningGaussian(nn.Module):
    """Takes each position of a feature map as a sample."""

    constant_buffers = ("moments", "precision")  # The phases only read these, and all processes have the same.
    pending: Tensor
    moments: Tensor
    precision: Tensor

    def __init__(self, channels: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        # The second moments of a sample with a 1 appended, which therefore include the mean and the count.
        self.register_buffer("pending", torch.zeros(channels + 1, channels + 1))
        self.register_buffer("moments", torch.zeros(channels + 1, channels + 1))
        self.register_buffer("precision", torch.zeros(channels, channels))

    def record_samples(self, samples: Tensor) -> None:
        extended = nn.functional.pad(samples.detach(), (0, 1), value=1)
        self.pending.addmm_(extended.T, extended, alpha=1 / len(samples))

    def update_covariance(self, iteration: int) -> Tensor:
        """Fold in the recorded samples, unless float16 has overflowed, and return the covariance."""
        moments = self.pending / self.pending[-1, -1]
        self.moments.lerp_(moments.where(moments.isfinite().all(), self.moments), max(1 / (iteration + 1), self.rate))
        self.pending.zero_()
        return self.moments[:-1, :-1] - self.moments[-1, :-1].outer(self.moments[-1, :-1])

    def compute_distances(self, samples: Tensor) -> Tensor:
        """The squared Mahalanobis distances, per channel."""
        deviations = samples - self.moments[-1, :-1]
        return ((deviations @ self.precision) * deviations).mean(1)


class GaussianDiscriminator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.real, self.fake = RunningGaussian(channels, REAL_RATE), RunningGaussian(channels, FAKE_RATE)

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        """Record both feature maps, and return the generator's loss under the fits of the earlier iterations."""
        real, fake = (x.movedim(1, -1).flatten(0, 2) for x in (real, fake))
        self.real.record_samples(real)
        self.fake.record_samples(fake)
        return (self.real.compute_distances(fake) - self.fake.compute_distances(fake)).mean()

    def update_fits(self, iteration: int) -> None:
        covariances = torch.stack([fit.update_covariance(iteration) for fit in (self.real, self.fake)])
        variances = covariances.diagonal(dim1=1, dim2=2)
        variances += RIDGE * variances[0].mean() + 1e-6
        precisions = torch.linalg.inv_ex(covariances).inverse  # Unlike `inv`, this does not wait for the device.
        self.real.precision.copy_(precisions[0])
        self.fake.precision.copy_(precisions[1])
