"""Directions, and the edits of latents."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from aliasfree import find_directions, load
from aliasfree.editing import compute_centers
from aliasfree.generation import sample_ws

from support import DATA, get_error_line, read_pixels, run_command

NETWORK = f"--network={DATA}/stylegan3-t-64.pkl"
MODEL = load(DATA / "stylegan3-t-64.pkl", "cpu")
WS = sample_ws(MODEL.G, None, 20_000, seed=1).numpy()  # Independent of the samples that find the directions.


def test_pca_gives_the_singular_vectors_at_one_standard_deviation():
    directions = find_directions(MODEL, count=3)[:, 0].numpy()
    _, values, vectors = np.linalg.svd(WS - WS.mean(0), full_matrices=False)
    lengths = np.linalg.norm(directions, axis=1)
    np.testing.assert_allclose(lengths, values[:3] / len(WS) ** 0.5, rtol=0.05)
    assert abs(np.diag(vectors[:3] @ directions.T) / lengths).min() > 0.95


@pytest.mark.parametrize(
    ("name", "layers"), [("stylegan3-t-64", ["L0_", "L1_"]), ("stylegan2-64", ["b4.torgb", "b8.conv0", "b8.conv1"])]
)
def test_sefa_changes_the_styles_of_its_layers_most(name, layers):
    model = load(DATA / f"{name}.pkl", "cpu")
    affines = {key: value for key, value in model.G.synthesis.state_dict().items() if key.endswith("affine.weight")}
    rows = np.concatenate([value for key, value in affines.items() if key.startswith(tuple(layers))])
    expected = np.linalg.svd(rows / np.linalg.norm(rows, axis=1, keepdims=True))[2][0]
    (direction,) = find_directions(model, "sefa", count=1, styles=[1, 2]).numpy()
    assert abs(expected @ direction[1]) == pytest.approx(np.linalg.norm(direction[1]), rel=1e-4)
    assert np.flatnonzero(direction.any(1)).tolist() == [1, 2]


def test_difference_moves_one_mean_to_the_other():
    direction = find_directions(MODEL, positive=[1, 2], negative=MODEL.latents([3, 4, 5]))
    moved = MODEL.latents([3, 4, 5], directions=direction, edits=[(0, 1)])
    torch.testing.assert_close(moved.mean(0), MODEL.latents([1, 2]).mean(0))


def test_sheet_shows_the_images_of_edits(tmp_path):
    run_command("directions", NETWORK, "--count=2", "--seed=5", "--anchor", f"--output={tmp_path}/d.npz")
    sheet = read_pixels(tmp_path / "d.png")
    assert sheet.shape[0] == 128 and sheet[:, : -7 * 64].min() < 128  # The rows' numbers.
    for index, source in enumerate(([f"--directions={tmp_path}/d.npz"], [])):
        flags = ["--seeds=5", "--edit=1:1", "--edit=1:2:0-15", "--anchor", f"--outdir={tmp_path}/{index}"]
        run_command("gen-images", NETWORK, *flags, *source)
        assert abs(read_pixels(tmp_path / f"{index}/seed0005.png") - sheet[64:, -64:]).max() <= 1
    assert abs(sheet[64:, -64:] - sheet[64:, -4 * 64 : -3 * 64]).mean() > 3


def test_edits_change_only_their_styles():
    ws, direction = MODEL.latents([1, 2], trunc=0.5), np.ones((1, MODEL.G.w_dim))  # As InterFaceGAN saves it.
    expected = ws.clone()
    expected[:, 5] = MODEL.latents(9, trunc=0.5)[0, 5]
    expected[:, 2:4] -= 1.5
    options = {"mix_seed": 9, "mix_styles": [0, 5], "directions": direction, "edits": [(0, -1.5, [0, 2, 3])]}
    torch.testing.assert_close(MODEL.latents([1, 2], trunc=0.5, anchor=True, **options), expected)


def test_weights_average_the_latents():
    (expected,) = MODEL.images(MODEL.latents(1, trunc=0.7).lerp(MODEL.latents(2, trunc=0.7), 0.75))
    (image,) = MODEL.images([1, 2], trunc=0.7, weights=[1, 3])
    assert abs(np.asarray(image).astype(int) - expected).max() <= 1


def test_truncation_moves_toward_the_nearest_cluster_center():
    centers, ws = compute_centers(MODEL.G, None, 4).numpy(), MODEL.latents(range(20)).numpy()
    members = cdist(WS, centers).argmin(1)
    assert abs(np.stack([WS[members == index].mean(0) for index in range(4)]) - centers).max() < 0.2 * WS.std(0).max()
    nearest = cdist(ws[:, 0], centers).argmin(1)
    actual = MODEL.latents(range(20), trunc=0.25, trunc_centers=4)
    np.testing.assert_allclose(actual, 0.25 * ws + 0.75 * centers[nearest, None], atol=1e-5)
    assert len(set(nearest)) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gen-images", "--seeds=0", "--edit=3"], "DIRECTION:AMOUNT"),
        (["gen-images", "--seeds=0", "--edit=3:1,5"], "not a number"),
        (["gen-images", "--seeds=0", "--edit=99:1"], "Give --edit one from 0 to 31"),
        (["gen-images", "--seeds=0", "--edit=0:1:6-16"], "no style 16"),
        (["gen-images", "--seeds=0", "--edit=0:1", "--directions=absent.npz"], "does not exist"),
        (["gen-images", "--seeds=0", "--directions=sefa"], "Give --edit"),
        (["gen-images", "--seeds=0", "--trunc-centers=3"], "Give --trunc"),
        (["gen-images", "--seeds=0", "--mix-seed=3"], "--mix-styles"),
        (["gen-images", "--seeds=0,1", "--weights=1"], "each of the 2"),
        (["directions", "--positive=1"], "--negative"),
        (["directions", "--count=99"], "32 dimensions"),
    ],
)
def test_invalid_edit_error_names_the_cause(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in get_error_line(*arguments, NETWORK) and not list(tmp_path.iterdir())
