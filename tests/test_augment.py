import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_utils.ops.affine_warp import warp_images
from training.components.augment import (
    AdaController,
    AugmentSampler,
    apply_augmentation,
    draw_augmentation,
    parse_transforms,
    transforms,
)
from training.components.augment.transforms import NAMES

from support import compute_error, load_reference

EXPECTED = load_reference("augment")


class ReferenceDice(AugmentSampler):
    """The reference takes erfinv(2q - 1) for the normal quantile, without the factor of root 2."""

    def draw_normal(self, std):
        return scipy.special.erfinv(2 * self.quantiles(self.count) - 1) * std


def augment(images, p, names, sampler):
    return apply_augmentation(images, draw_augmentation(sampler, images.shape[1:], p, names))


def sampler(count, seed=0):
    return AugmentSampler(np.random.default_rng(seed).random, count)


@pytest.mark.parametrize("name", [*NAMES, "all"])
def test_transforms_match_the_reference(name, path, monkeypatch):
    monkeypatch.setattr(transforms, "GEOMETRY", transforms.GEOMETRY[:6] + transforms.GEOMETRY[7:])  # One rotation.
    found = augment(EXPECTED["x"], 1, parse_transforms([name]), ReferenceDice(lambda count: np.full(count, 0.8), 1))
    assert compute_error(found, EXPECTED[name]) < 1e-5


def test_draws_have_the_papers_distributions():
    geometry, color = transforms.draw_matrices(sampler(4000), (32, 32), 1, ["scale", "brightness"])
    assert scipy.stats.kstest(np.log2(geometry[:, 0, 0]) / 0.2, "norm").pvalue > 0.01
    assert scipy.stats.kstest(color[:, 0, 3] / 0.2, "norm").pvalue > 0.01


@pytest.mark.parametrize("name", ["rotate", "aniso", "hue"])
def test_transform_happens_with_probability_p(name):
    matrices = transforms.draw_matrices(sampler(4000), (32, 32), 0.3, [name])[name == "hue"]
    assert (matrices != np.eye(matrices.shape[1])).any((1, 2)).mean() == pytest.approx(0.3, abs=0.02)


@given(st.integers(0, 1000), st.sampled_from([(8, 8), (12, 20), (28, 8)]))
def test_image_does_not_depend_on_its_batch(seed, size):
    """Although the padding does."""
    x = torch.randn(6, 3, *size)
    inverse = draw_augmentation(sampler(6, seed), (3, *size), 0.4, NAMES)["warp"]
    alone = torch.cat([warp_images(x[index : index + 1], inverse[index : index + 1]) for index in range(6)])
    assert compute_error(warp_images(x, inverse), alone) < 1e-4
    assert compute_error(augment(x, 0.4, NAMES[:7], sampler(6, seed)), alone) < 1e-4


def test_wide_image_flips_and_shifts_by_whole_pixels():
    x, fixed = torch.randn(1, 1, 16, 40), AugmentSampler(lambda count: np.full(count, 0.9), 1)
    assert compute_error(augment(x, 1, ["xint"], fixed)[..., 2:, 4:], x[..., :-2, :-4]) < 1e-5
    wave = torch.sin(torch.arange(40) / 5).expand_as(
        x
    )  # The wavelet is not symmetric, so noise would not flip exactly.
    assert compute_error(augment(wave, 1, ["xflip"], fixed), wave.flip(3)) < 3e-2


def test_gray_is_the_mean_of_color_and_alpha_only_moves():
    gray, alpha = torch.randn(2, 8, 1, 16, 16)
    rgba = augment(torch.cat([gray, gray, gray, alpha], 1), 1, NAMES, sampler(8))
    assert compute_error(augment(gray, 1, NAMES, sampler(8)), rgba[:, :3].mean(1, keepdim=True)) < 1e-5
    assert compute_error(augment(alpha, 1, NAMES[:7], sampler(8)), rgba[:, 3:]) < 1e-5


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_second_derivatives(channels):
    x = torch.randn(3, channels, 8, 12, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: augment(x, 0.3, NAMES, sampler(3)).square(), x, fast_mode=True)


@pytest.mark.parametrize(("logit", "start", "end"), [(1, 0, 0.36), (1, 0.9, 1), (-1, 0.5, 0.14), (-1, 0.1, 0)])
def test_p_follows_the_signs_and_stays_a_probability(logit, start, end):
    controller = AdaController(start, target=0.6, batch=10, ada_kimg=1, device=torch.device("cpu"))
    for iteration in range(40):
        controller.record_logits(torch.full([4, 1], logit * 0.1))
        controller.update_probability(iteration)
    assert controller.p == pytest.approx(end)
