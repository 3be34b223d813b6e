"""From files to scores, against torch-fidelity and dgm-eval."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import torch_fidelity
from PIL import Image
from torch_fidelity import metric_prc

from aliasfree.extractors import networks
from benchmarks.metrics import write_torchvision_vgg16
from metrics import image_sets, scores
from metrics.feature_stats import ImageBatch
from metrics.image_files import open_whole_images

from support import DATA, run_command

# Height, width and mode: larger and smaller than the extractors' inputs, portrait and landscape.
IMAGE_FORMATS = [(600, 400, "RGB"), (21, 30, "RGB"), (21, 30, "L"), (310, 523, "P")]
FIDELITY_FLAGS = {"batch_size": 1, "cuda": False, "cache": False, "verbose": False, "save_cpu_ram": True}


def write_mixed_images(directory, seed):
    """Noise, whose features change most with the resampling filter."""
    directory.mkdir(parents=True)
    rng = np.random.RandomState(seed)
    for index, (height, width, mode) in enumerate(IMAGE_FORMATS):
        noise = rng.randint(0, 256 >> seed, (height, width, 3), np.uint8)
        image = Image.fromarray(noise if mode == "RGB" else noise[..., 0])
        if mode == "P":
            image.putpalette(rng.randint(0, 256, 768, np.uint8).tobytes())
        image.save(directory / f"{index}.png")
    return str(directory)


@pytest.fixture
def directories(tmp_path):
    return write_mixed_images(tmp_path / "fake", 1), write_mixed_images(tmp_path / "real", 0)


def compute_scores(fake, real, *flags):
    output = run_command("calc-metrics", f"--images={fake}", f"--data={real}", *flags).stdout
    return {key: value for line in output.splitlines() for key, value in json.loads(line)["results"].items()}


def test_fid_and_kid_of_mixed_sizes_match_torch_fidelity(directories, inception, monkeypatch):
    fake, real = directories
    # Our covariances divide by N, and those of torch-fidelity by N - 1.
    frechet = scores.compute_frechet_distance
    monkeypatch.setattr(
        scores, "compute_frechet_distance", lambda m1, c1, m2, c2: frechet(m1, c1 * 4 / 3, m2, c2 * 4 / 3)
    )
    actual = compute_scores(fake, real, "--metrics=fid50k_full,kid50k", f"--inception={inception}")
    expected = torch_fidelity.calculate_metrics(
        input1=fake,
        input2=real,
        feature_extractor_weights_path=inception,
        **{"fid": True, "kid": True, "kid_subsets": 1, "kid_subset_size": 4},
        **FIDELITY_FLAGS,
    )
    assert actual["fid50k_full"] == pytest.approx(expected["frechet_inception_distance"], rel=1e-3)
    assert actual["kid50k"] == pytest.approx(expected["kernel_inception_distance_mean"], rel=1e-3)


def test_precision_and_recall_of_mixed_sizes_match_torch_fidelity(directories, tmp_path):
    fake, real = directories
    weights = write_torchvision_vgg16(tmp_path / "vgg16.pth")
    with (
        mock.patch.object(scores, "compute_precision_recall", wraps=scores.compute_precision_recall) as ours,
        mock.patch.object(metric_prc, "prc_features_to_metric", wraps=metric_prc.prc_features_to_metric) as theirs,
    ):
        actual = compute_scores(fake, real, "--metrics=pr50k3_full")
        expected = torch_fidelity.calculate_metrics(
            input1=fake, input2=real, prc=True, feature_extractor_weights_path=str(weights), **FIDELITY_FLAGS
        )
    weights.unlink()
    assert list(actual.values()) == [expected["precision"], expected["recall"]]
    # Four images give coarse scores, so the features that each tool computed are compared too.
    for rows, expected_rows in zip(ours.call_args.args[:2], theirs.call_args.args[:2], strict=True):
        errors = (rows[:, None] - expected_rows).norm(dim=2).amin(0) / expected_rows.norm(dim=1)
        assert errors.max() < 1e-4


def test_fd_dinov2_of_mixed_sizes_matches_dgm_eval(directories):
    """The expected value is dgm-eval's, with Meta's ViT-S/14 and the resize of the Pillow 9.2 that it pins."""
    actual = compute_scores(*directories, "--metrics=fd_dinov2", "--dinov2=small")
    assert actual["fd_dinov2"] == pytest.approx(691.06264, rel=1e-4)


def test_fd_pixels_sees_the_whole_image(tmp_path):
    """A quarter of the width is white in one image and black in the other: 64 of 256 pixels differ by 1."""
    for name, color in (("fake", "white"), ("real", "black")):
        (tmp_path / name).mkdir()
        image = Image.new("RGB", (1600, 400))
        image.paste(color, (0, 0, 400, 400))
        image.save(tmp_path / name / "0.png")
    assert compute_scores(tmp_path / "fake", tmp_path / "real", "--metrics=fd_pixels") == pytest.approx(
        {"fd_pixels": 64}
    )


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_samples_get_the_same_input_as_their_png_files(channels, tmp_path, monkeypatch):
    """For RGBA, every pair of value and alpha."""
    value, alpha = np.indices((256, 256), np.uint8)
    pixels = np.stack([value, alpha, value ^ alpha, alpha][:channels], axis=2)
    Image.fromarray(pixels.squeeze()).save(tmp_path / "0.png")
    monkeypatch.setattr(networks.Thumbnail, "resize", lambda self, rgb: rgb)
    extractors = mock.MagicMock(device=torch.device("cpu"), **{"__getitem__.return_value": networks.Thumbnail()})
    sample = ImageBatch([0], [torch.from_numpy(pixels).permute(2, 0, 1)[None]])
    (file,) = image_sets.ImageSet(open_whole_images(tmp_path, "images")).iterate_batches(1, extractors.device)
    assert sample.compute_features(extractors, "pixels").equal(file.compute_features(extractors, "pixels"))


def test_large_images_are_read_in_smaller_batches(directories, monkeypatch):
    expected = compute_scores(*directories, "--metrics=fd_pixels")
    images = image_sets.ImageSet(open_whole_images(directories[0], "images"))
    assert [len(batch.indices) for batch in images.iterate_batches(4, torch.device("cpu"))] == [4]
    monkeypatch.setattr(image_sets, "MAX_MEAN_PIXELS", 600 * 400 // 4)
    monkeypatch.setattr(image_sets, "_load_stats", lambda name: {})
    assert [len(batch.indices) for batch in images.iterate_batches(4, torch.device("cpu"))] == [2, 2]
    assert compute_scores(*directories, "--metrics=fd_pixels") == pytest.approx(expected, rel=1e-5)


def test_contact_sheet_is_not_scored(tmp_path):
    network = f"--network={DATA / 'stylegan2-64.pkl'}"
    run_command("gen-images", network, "--seeds=0-2", f"--outdir={tmp_path}")
    run_command("mix", network, "--rows=0", "--cols=1", f"--output={tmp_path}/mix.png")
    output = run_command("calc-metrics", f"--images={tmp_path}", f"--data={tmp_path}", "--metrics=fd_pixels").stdout
    record = json.loads(output)
    assert (record["num_samples"], record["num_real"], record["preprocessing"]) == (3, 3, 2)
