"""`metrics.evaluate` on plain modules, models, torch data sets and `.npz` files."""

import copy
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import aliasfree
import metrics
from aliasfree.images import to_pixels
from dnnlib import UserError
from metrics import npz_reading

from support import DATA, get_error_line, read_pixels, run_command, write_images

NETWORK = DATA / "stylegan2-64.pkl"
PIXELS = np.random.default_rng(0).integers(0, 256, (9, 16, 16, 3), np.uint8)
STATISTICS = {"mu": np.zeros(768), "sigma": np.eye(768)}


class Unconditional(nn.Module):
    """30x18 is a size that our own networks do not support."""

    z_dim, c_dim = 4, 0

    def __init__(self, size=(18, 30)):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3 * size[0] * size[1]), nn.Unflatten(1, (3, *size)), nn.BatchNorm2d(3))

    def forward(self, z):
        images = self.layers(z)
        return (images + 0.1 * torch.randn_like(images)).tanh()


class Constant(nn.Module):
    """Has no parameters, and records its labels."""

    z_dim = 4

    def __init__(self, c_dim=0, create_output=lambda count: torch.zeros(count, 3, 16, 16)):
        super().__init__()
        self.c_dim, self.create_output, self.labels = c_dim, create_output, []

    def forward(self, z, c):
        self.labels.append(c)
        return self.create_output(len(z))


def compute_distance(G=None, **options):
    return metrics.evaluate("fd_pixels", G, **options)["results"]["fd_pixels"]


def compute_pixel_features(pixels):
    """Those of `fd_pixels`, for 16x16 images."""
    return pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1) / (255 * 3**0.5)


def write_pngs(directory, images):
    directory.mkdir()
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index:03d}.png")
    return directory


def test_plain_module_is_scored_by_its_images():
    G, outputs = Unconditional((16, 16)), []
    G.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    actual = compute_distance(G, data=PIXELS, num=20)
    fake, real = compute_pixel_features(to_pixels(outputs[-1])), compute_pixel_features(PIXELS)
    x, y = ((rows - rows.mean(0)) / len(rows) ** 0.5 for rows in (fake, real))
    expected = np.square(fake.mean(0) - real.mean(0)).sum() + np.square(x).sum() + np.square(y).sum()
    assert len(fake) == 20 and actual == pytest.approx(expected - 2 * np.linalg.svdvals(x @ y.T).sum(), rel=1e-4)


def test_plain_module_keeps_its_mode_and_state():
    G = Unconditional()
    G.layers[0].eval()
    state, random_state = copy.deepcopy(G.state_dict()), torch.get_rng_state()
    first = compute_distance(G, data=PIXELS, num=5)
    assert [module.training for module in G.modules()] == [True, True, False, True, True]
    torch.testing.assert_close(G.state_dict(), state, rtol=0, atol=0)
    assert torch.get_rng_state().equal(random_state) and all(tensor.requires_grad for tensor in G.parameters())
    torch.manual_seed(1)
    assert first == compute_distance(G, data=PIXELS, num=5) != compute_distance(G, data=PIXELS, num=5, seed=1)


def test_labels_follow_the_data(tmp_path):
    classes = np.array([0, 2, 2] * 3)
    np.savez(tmp_path / "a.npz", PIXELS, classes)
    for data in (TensorDataset(torch.tensor(PIXELS).permute(0, 3, 1, 2), torch.tensor(classes)), tmp_path / "a.npz"):
        compute_distance(G := Constant(3), data=data, num=60)
        assert G.labels[-1].sum(0).tolist() == pytest.approx([20, 0, 40], abs=8) and not G.labels[-1][:, 1].any()
    assert "equally likely classes" in metrics.evaluate("fd_pixels", Constant(3), data=PIXELS, num=2)["caveats"]
    with pytest.raises(UserError, match="do not match"):
        compute_distance(Constant(5), data=tmp_path / "a.npz", num=2)
    compute_distance(G := Constant(), data=PIXELS, num=2)
    assert G.labels[-1].shape == (2, 0)


@pytest.mark.parametrize(
    ("name", "G", "message"),
    [
        ("eqr50k", Constant(), "Constant model, which has no input transform"),
        ("ppl2_wend", Constant(), "no mapping"),
        ("fd_pixels", nn.Linear(2, 2), "z_dim = None"),
        ("fd_pixels", Constant(0, lambda count: [1]), "returned a list"),
        ("fd_pixels", Constant(0, lambda count: torch.zeros(count, 16, 16, 3)), "returned the shape"),
        ("fd_pixels", Constant(0, lambda count: torch.zeros(count, 3, 8, 8).byte()), "floating-point"),
        ("fd_pixels", Constant(0, lambda count: torch.zeros(2) + torch.zeros(3)), "Cannot call Constant.*size"),
        ("fd_pixels", Constant(0, lambda count: torch.full((count, 3, 8, 8), torch.nan)), "NaN"),
    ],
)
def test_unsupported_module_error_names_the_cause(name, G, message):
    with pytest.raises(UserError, match=message):
        metrics.evaluate(name, G, data=PIXELS, num=2)


def test_path_model_generator_and_saved_samples_agree(tmp_path):
    data, model = write_images(tmp_path / "real", 4, (64, 64)), aliasfree.load(NETWORK, "cpu")
    distances = [compute_distance(G, data=data, num=3, device="cpu") for G in (NETWORK, model, model.G)]
    for name, flags in (("images", []), ("statistics", ["--statistics", "--features=pixels"])):
        run_command("save-npz", f"--source={NETWORK}", "--num=3", f"--output={tmp_path}/{name}.npz", *flags)
        flags = ["--metrics=fd_pixels", f"--images={tmp_path}/{name}.npz", f"--data={data}"]
        record = json.loads(run_command("calc-metrics", *flags).stdout)
        distances.append(record["results"]["fd_pixels"])
        assert (record["num_samples"], record["num_real"]) == (3, 4)
    assert distances == pytest.approx(distances[:1] * 5, rel=1e-5)


def test_every_kind_of_data_gives_the_same_score(tmp_path):
    directory = write_pngs(tmp_path / "real", PIXELS)
    np.savez(tmp_path / "stored.npz", PIXELS)
    np.savez_compressed(tmp_path / "deflated.npz", PIXELS)
    np.savez(tmp_path / "fortran.npz", np.asfortranarray(PIXELS))
    metrics.save_statistics(directory, tmp_path / "statistics.npz", features="pixels")
    sources = [directory, TensorDataset(torch.tensor(PIXELS).permute(0, 3, 1, 2) / 127.5 - 1), *tmp_path.glob("*.npz")]
    for options in ({"images": PIXELS[:4] // 2}, {"G": Unconditional((16, 16)), "num": 4}):
        distances = [compute_distance(data=data, **options) for data in sources]
        assert distances == pytest.approx(distances[:1] * 6, rel=1e-6)


def test_dataset_images_are_whole_unless_a_generator_sets_the_size(tmp_path):
    images = [PIXELS[0], np.hstack(PIXELS[1:4])]
    directory, G = write_pngs(tmp_path / "real", images), Constant()
    for options in ({"G": G, "num": 2}, {"images": PIXELS}):
        assert compute_distance(data=images, **options) == pytest.approx(compute_distance(data=directory, **options))


def test_written_files_hold_plain_arrays(tmp_path):
    directory = write_images(tmp_path / "gray", 5, mode="L")
    assert metrics.save_image_batch(directory, tmp_path / "a.npz") == 5
    metrics.save_statistics(tmp_path / "a.npz", tmp_path / "b.npz", features="pixels")
    with np.load(tmp_path / "a.npz") as images, np.load(tmp_path / "b.npz") as statistics:
        assert (images.files, images["arr_0"].dtype, images["arr_0"].shape) == (["arr_0"], np.uint8, (5, 16, 16, 3))
        assert sorted(images["arr_0"][..., 1].tolist()) == sorted(read_pixels(p).tolist() for p in directory.iterdir())
        rows = compute_pixel_features(images["arr_0"])
        np.testing.assert_allclose(statistics["mu"], rows.mean(0), atol=1e-6)
        np.testing.assert_allclose(statistics["sigma"], np.cov(rows, rowvar=False), atol=1e-6)


def test_reference_batch_gives_its_statistics_unless_images_are_needed(tmp_path):
    """The distance is 768 * (0.5^2 + (2 - 1)^2), with `sigma` as it is stored."""
    for name, mean, variance in (("fake", 0, 1), ("real", 0.5, 4)):
        statistics = {"mu": np.full(768, mean, np.float32), "sigma": variance * np.eye(768), "features": "pixels"}
        np.savez(tmp_path / f"{name}.npz", PIXELS, **statistics)
    paths = {"images": tmp_path / "fake.npz", "data": tmp_path / "real.npz"}
    record = metrics.evaluate("fd_pixels", **paths)
    assert (record["results"]["fd_pixels"], record["num_samples"], record["num_real"]) == (
        pytest.approx(960),
        None,
        None,
    )
    assert record["caveats"] == ["statistics from another program"]
    record = metrics.evaluate("fd_pixels", num=9, num_real=9, **paths)
    assert (record["results"]["fd_pixels"], record["num_real"]) == (pytest.approx(0, abs=1e-4), 9)


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        (STATISTICS, ["--metrics=kid50k_full"], "needs the features of each image"),
        (STATISTICS, ["--metrics=fid50k"], "fid50k selects a subset"),
        (STATISTICS, ["--metrics=fid50k_full", "--num-real=3"], "--num-real selects a subset"),
        (STATISTICS, [], "needs pixels features, not those of inception"),
        ({"mu": np.zeros(2), "sigma": np.eye(2), "features": "pixels"}, [], "have 2 features, and pixels has 768"),
        (STATISTICS | {"features": "pixels", "extractor": "other"}, [], "weights other, not pixels"),
        (STATISTICS | {"features": "pixels", "preprocessing": 1}, [], "preprocessing version 1"),
        (STATISTICS | {"count": 1}, [], "at least 2"),
        ({"mu": np.zeros(2)}, [], "only one of"),
        ({"mu": np.zeros(2), "sigma": np.eye(3)}, [], "[features, features]"),
        ({"mu": np.full(2, np.nan), "sigma": np.eye(2)}, [], "NaN"),
        ({"mu": np.zeros(2), "sigma": np.tri(2)}, [], "not a covariance"),
        ({"mu": np.array([{}]), "sigma": np.eye(1)}, [], "not an array of numbers"),
        ({"arr_0": np.array([{}])}, [], "Save uint8"),
        ({"arr_0": PIXELS / 255}, [], "is float64"),
        ({"arr_0": PIXELS.transpose(0, 3, 1, 2)}, [], "[9, 3, 16, 16]"),
        ({"arr_0": PIXELS[:0]}, [], "[0, 16, 16, 3]"),
        ({"w": PIXELS}, [], "holds w, and no images"),
    ],
)
def test_unusable_npz_error_names_the_cause(arrays, flags, message, tmp_path):
    np.savez(tmp_path / "fake.npz", PIXELS)
    np.savez(tmp_path / "real.npz", **arrays)
    paths = [f"--images={tmp_path}/fake.npz", f"--data={tmp_path}/real.npz"]
    assert message in get_error_line("calc-metrics", *paths, *(flags or ["--metrics=fd_pixels"]))


def test_damaged_npz_is_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", PIXELS)
    content = path.read_bytes()
    for damaged in (content[:-30], content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            compute_distance(images=path, data=PIXELS)
    for key in ("arr_0", "mu"):  # The header declares 3 GB that the member lacks.
        with zipfile.ZipFile(path, "w") as archive, archive.open(f"{key}.npy", "w") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (1000, 1000, 1000, 3)}
            np.lib.format.write_array_header_1_0(file, header)
        with pytest.raises(UserError, match="damaged"):
            compute_distance(images=path, data=PIXELS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_images_are_read_with_bounded_memory(save, tmp_path):
    save(tmp_path / "a.npz", np.broadcast_to(np.uint8(7), (200, 256, 256, 3)))  # 39 MB.
    tracemalloc.start()
    image, _ = npz_reading.open_array_images(tmp_path / "a.npz")[199]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (image == 7).all() and peak < 8e6
