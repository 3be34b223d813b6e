import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import metrics
from aliasfree import load_generator
from metrics import sampling
from torch_utils.ops import warps

from support import DATA, compute_error, load_reference

OPERATORS = load_reference("equivariance-operators")
# The sample count, and EQ-T, EQ-T frac and EQ-R from the networks and the metric of NVlabs/stylegan3 (commit c233a91),
# whose `torch.randn` and `torch.rand` rerotated the latents and the transforms that we draw for seed 0.
SCORES = {"stylegan3-t-64": (16, [72.541, 72.415, 27.265]), "stylegan3-r-64": (4, [87.063, 80.713, 75.109])}


@pytest.mark.parametrize(
    ("name", "operator", "amount"),
    [
        ("integer", warps.shift_integer, [5.0, -3.0]),
        ("fractional", warps.shift_fractional, [0.071 * 48, -0.043 * 48]),
        ("rotation", warps.rotate, 0.6),
        ("pseudo_rotation", warps.pseudo_rotate, 0.6),
    ],
)
def test_operators_match_the_reference(name, operator, amount):
    """The reference is the second of two samples, so each must get its own transform."""
    x, amount, expected_mask = OPERATORS["x"], torch.tensor([amount]), OPERATORS[f"{name}_mask"].bool()
    y, mask = operator(torch.cat([-x, x]), torch.cat([amount / 3, amount]))
    assert mask[1:].expand_as(expected_mask).equal(expected_mask)
    assert compute_error(y[1:] * expected_mask, OPERATORS[name] * expected_mask) < 1e-5


@given(st.floats(-3.2, 3.2), st.floats(-4, 4), st.floats(-4, 4))
def test_warps_of_a_low_frequency_wave_match_the_analytic_result(angle, dx, dy):
    x, y = torch.arange(40) - 19.5, torch.arange(24)[:, None] - 11.5
    cos, sin = torch.tensor(angle).cos(), torch.tensor(angle).sin()

    def compute_wave(x, y):
        return torch.sin(0.3 * x + 0.2 * y + 1)[None, None]

    shifted, mask = warps.shift_fractional(compute_wave(x, y), torch.tensor([[dx, dy]]))
    assert (shifted - compute_wave(x - dx, y - dy))[mask].abs().max() < 0.02
    rotated, mask = warps.rotate(compute_wave(x, y), torch.tensor([angle]))
    assert (rotated - compute_wave(cos * x - sin * y, sin * x + cos * y))[mask].abs().max() < 0.02


@pytest.mark.parametrize("checkpoint", SCORES)
def test_scores_match_the_reference(checkpoint):
    G = load_generator(DATA / f"{checkpoint}.pkl")
    count, expected = SCORES[checkpoint]
    records = metrics.evaluate_many(["eqt50k_int", "eqt50k_frac", "eqr50k"], G, num=count)
    assert [record["results"][record["metric"]] for record in records] == pytest.approx(expected, abs=0.02)


def test_a_score_does_not_depend_on_the_batch(monkeypatch):
    G = load_generator(DATA / "stylegan3-t-32-gray-cond-freezed.pkl")
    expected = metrics.evaluate("eqr50k", G, num=7)["results"]
    monkeypatch.setattr(sampling, "choose_batch_size", lambda G: 3)
    assert metrics.evaluate("eqr50k", G, num=7)["results"] == pytest.approx(expected, abs=1e-3)
