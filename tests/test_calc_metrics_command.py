import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from aliasfree.extractors import networks
from aliasfree.networks.synthesis import Synthesis
from aliasfree.synthesizer import Synthesizer
from metrics import equivariance, feature_stats, sampling

from support import DATA, get_error_line, read_json_lines, read_pixels, run_command, write_images

CONDITIONAL = DATA / "stylegan3-t-32-gray-cond-freezed.pkl"
NETWORK = f"--network={DATA / 'stylegan3-t-64.pkl'}"


def compute_records(*flags):
    """The records, by metric."""
    lines = [
        json.loads(line) for line in run_command("calc-metrics", *flags).stdout.splitlines() if line.startswith("{")
    ]
    return {line["metric"]: line for line in lines}


def compute_pixel_distance(*flags):
    return compute_records("--metrics=fd_pixels", *flags)["fd_pixels"]["results"]["fd_pixels"]


@pytest.fixture
def image_counts(monkeypatch):
    """Counts the images that pass through the generator and the extractors."""
    counts = Counter()
    for kind in (Synthesis, networks.Inception, networks.Thumbnail):

        def count_images(self, x, *others, kind=kind, forward=kind.forward, **options):
            counts[kind.__name__] += len(x)
            return forward(self, x, *others, **options)

        monkeypatch.setattr(kind, "forward", count_images)
    return counts


def test_results_are_printed_and_added_to_a_run_directory(tmp_path):
    shutil.copy(CONDITIONAL, tmp_path / "network-snapshot-000004.pkl")
    command = ["calc-metrics", f"--network={tmp_path}", "--metrics=eqt50k_frac,eqr50k", "--num=3", "--mirror=1"]
    run_command(*command)
    assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / "training_options.json").write_text("{}")
    shift, rotation = map(json.loads, run_command(*command, "--verbose=0", "--gpus=1").stdout.splitlines())
    assert read_json_lines(tmp_path / "metric-eqr50k.jsonl") == [rotation]
    assert shift["results"]["eqt50k_frac"] > rotation["results"]["eqr50k"] > 0
    assert (rotation["snapshot_pkl"], rotation["num_samples"], rotation["standard"]) == (
        "network-snapshot-000004.pkl",
        3,
        False,
    )


def test_labels_come_from_the_data(tmp_path):
    command = ["calc-metrics", f"--network={CONDITIONAL}", "--metrics=eqr50k", "--num=2"]
    assert "equally likely" in run_command(*command).stderr
    assert not run_command(*command, f"--data={write_images(tmp_path / 'three', classes='abc')}").stderr
    assert "has 2 classes and the network 3" in get_error_line(
        *command, f"--data={write_images(tmp_path / 'two', classes='ab')}"
    )


def test_an_unknown_metric_is_refused_first():
    assert "Choose from fid50k_full" in get_error_line("calc-metrics", "--network=missing.pkl", "--metrics=eqr50k,eq")


def test_metrics_share_their_samples_and_features(tmp_path, inception, image_counts):
    data = write_images(tmp_path / "real", 3, (64, 64))
    names = "fid50k_full,fid50k,kid50k_full,is50k,fd_pixels,eqt50k_int,eqt50k_frac,eqr50k"
    actual = compute_records(
        NETWORK, f"--data={data}", f"--metrics={names}", "--num=10", "--mirror", f"--inception={inception}"
    )
    assert (image_counts["Synthesis"], image_counts["Inception"]) == (4 * 10, 10 + 2 * 3)
    assert [record["num_real"] for record in actual.values()] == [3, 6, 3, None, 3, None, None, None]
    assert actual["kid50k_full"]["caveats"] == ["10 samples instead of 50000", "other weights of inception"]
    assert list(actual["is50k"]["results"]) == ["is50k_mean", "is50k_std"]
    alone = compute_records(NETWORK, "--metrics=eqr50k", "--num=10")
    assert alone["eqr50k"]["results"] == actual["eqr50k"]["results"]


def test_real_statistics_are_cached_by_content(tmp_path, image_counts, caches):
    directory = write_images(tmp_path / "real", 6, (64, 64))

    def measure_and_count(data):
        image_counts.clear()
        return compute_pixel_distance(NETWORK, f"--data={data}", "--num=2"), image_counts["Thumbnail"] - 2

    first, extracted = measure_and_count(directory)
    assert extracted == 6
    assert measure_and_count(shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copy)) == (first, 0)
    assert measure_and_count(shutil.make_archive(tmp_path / "zipped", "zip", directory)) == (first, 0)
    (cached,) = caches.glob("*.safetensors")
    cached.write_bytes(cached.read_bytes()[:-9])
    assert measure_and_count(directory) == (first, 6)
    Image.new("RGB", (64, 64)).save(directory / "000.png")
    changed, extracted = measure_and_count(directory)
    assert extracted == 6 and changed != first


def test_each_readable_image_counts_once_at_any_batch_size(tmp_path, monkeypatch):
    clean = write_images(tmp_path / "clean", 11, (64, 64))
    expected = compute_pixel_distance(NETWORK, f"--data={clean}", "--num=7")
    (clean / "003b.png").write_bytes((clean / "003.png").read_bytes()[:500])
    monkeypatch.setattr(sampling, "choose_batch_size", lambda G: 3)
    monkeypatch.setitem(feature_stats.EXTRACTOR_BATCH, "cpu", 1)
    record = compute_records(NETWORK, f"--data={clean}", "--num=7", "--metrics=fd_pixels")["fd_pixels"]
    assert (record["num_real"], record["results"]["fd_pixels"]) == (11, pytest.approx(expected, rel=1e-4))
    assert compute_pixel_distance(NETWORK, f"--data={clean}", "--num=7", "--seed=1") != pytest.approx(
        expected, rel=1e-4
    )


def test_distance_rises_with_blur(tmp_path):
    real, distances = write_images(tmp_path / "real", 40), []
    for radius in (0, 0.5, 1, 2):
        (blurred := tmp_path / f"blur{radius}").mkdir()
        for path in real.iterdir():
            Image.open(path).filter(ImageFilter.GaussianBlur(radius)).save(blurred / path.name)
        distances.append(compute_pixel_distance(f"--images={blurred}", f"--data={real}"))
    assert distances == sorted(set(distances)) and distances[0] < 1e-6


def test_gray_and_transparent_images_score_as_their_rgb_composites(tmp_path):
    for mode in ("L", "RGBA"):
        directory, flat = write_images(tmp_path / mode, mode=mode), tmp_path / f"flat-{mode}"
        flat.mkdir()
        for path in directory.iterdir():
            white = Image.new("RGBA", (16, 16), "white")
            Image.alpha_composite(white, Image.open(path).convert("RGBA")).convert("RGB").save(flat / path.name)
        assert compute_pixel_distance(f"--images={directory}", f"--data={flat}") < 1e-6


def test_the_pretrained_metrics_run_on_a_gray_conditional_model(tmp_path):
    data = write_images(tmp_path / "real", 4, (40, 50), classes="abc")
    flags = ["--metrics=pr50k3_full,ppl2_wend,fd_dinov2", "--dinov2=small", "--num=4", f"--data={data}"]
    actual = compute_records(f"--network={CONDITIONAL}", *flags)
    assert list(actual["pr50k3_full"]["results"]) == ["pr50k3_full_precision", "pr50k3_full_recall"]
    assert actual["ppl2_wend"]["results"]["ppl2_wend"] > 0 and actual["fd_dinov2"]["results"]["fd_dinov2"] > 0
    assert actual["ppl2_wend"]["extractor"] == "vgg16.tv_in1k" and len(actual["ppl2_wend"]["caveats"]) == 1
    assert "other weights of dinov2" in actual["fd_dinov2"]["caveats"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either --network"),
        ([NETWORK, "--images=."], "either --network"),
        ([NETWORK], "Give the real images with --data"),
        (["--images={}"], "Give them with --data"),
        (["--images={}", "--metrics=eqr50k"], "needs a generator"),
        ([NETWORK, "--data={}", "--metrics=pr50k3", "--num=3"], "at least 4 images, and has 3 samples"),
        ([NETWORK, "--data={}", "--inception=absent.pth"], "absent.pth does not exist"),
        ([NETWORK, "--data={}", "--inception={}/000.png"], "other than the tensors of inception"),
        (["--images={}", "--metrics=is50k", "--data={}"], "--data has no effect"),
        (["--images={}", "--data={}", "--mirror=0"], "--mirror has no effect"),
        (["--images={}", "--data={}", "--precision=fp32"], "--precision has no effect"),
        (["--images={}", "--data={}", "--metrics=fd_pixels", "--seed=0"], "--seed has no effect"),
        (["--images={}", "--data={}", "--steps=3"], "--steps is for diffusion models"),
        (["--images={}", "--data={}", "--num=13"], "has 12 images"),
        ([NETWORK, "--metrics=eqr50k", "--num-real=5"], "--num-real has no effect"),
        ([NETWORK, "--metrics=ppl2_wend", "--precision=bf16"], "--precision has no effect"),
        ([NETWORK, "--metrics=ppl2_wend", "--inception=a.pth"], "--inception has no effect"),
        ([NETWORK, "--vgg16=a.pth"], "--vgg16 has no effect"),
        ([NETWORK, "--dinov2=small"], "--dinov2 has no effect"),
        ([NETWORK, "--metrics=none", "--num=3"], "--num has no effect"),
        ([NETWORK, "--metrics=,"], "or give none"),
        ([NETWORK, "--metrics=none,eqr50k"], "or give none"),
        ([NETWORK, "--metrics=pr50k3", "--num=1000001"], "1 to 1,000,000 samples"),
        ([NETWORK, "--num=10000001"], "<=10000000"),
        ([NETWORK, f"--num-real={10**30}"], "<=10000000"),
        ([NETWORK, f"--seed={1 << 32}"], "<=4294967295"),
        ([NETWORK, "--gpus=4096", "--device=cpu"], "the limit on this CPU"),
    ],
)
def test_invalid_flag_error_names_the_cause(tmp_path, flags, message):
    directory = write_images(tmp_path / "pics")
    assert message in get_error_line("calc-metrics", *(flag.format(directory) for flag in flags))


def test_stylegan3_flags_without_effect_get_a_notice(tmp_path):
    result = run_command("calc-metrics", NETWORK, "--metrics=eqt50k_int", "--num=1", "--mirror=1", f"--data={tmp_path}")
    assert "--mirror is ignored" in result.stderr and "--data is ignored" in result.stderr
    assert json.loads(result.stdout)["metric"] == "eqt50k_int"
    assert "nothing is measured" in run_command("calc-metrics", NETWORK, "--metrics=none").stderr


def test_repeated_metric_is_measured_once():
    assert len(run_command("calc-metrics", NETWORK, "--metrics=eqr50k, eqr50k", "--num=1").stdout.splitlines()) == 1


def test_seed_chooses_the_subset_of_images(tmp_path):
    flags = [f"--images={write_images(tmp_path)}", f"--data={tmp_path}", "--num=4"]
    assert (
        compute_pixel_distance(*flags)
        == compute_pixel_distance(*flags, "--seed=0")
        != compute_pixel_distance(*flags, "--seed=1")
    )


def test_perfect_equivariance_scores_the_maximum_psnr(monkeypatch):
    monkeypatch.setattr(Synthesizer, "__call__", lambda self, ws, *_, **__: torch.zeros(len(ws), 3, 64, 64))
    assert compute_records(NETWORK, "--metrics=eqt50k_int", "--num=2")["eqt50k_int"]["results"] == {"eqt50k_int": 200}
    assert equivariance.compute_pooled_psnr(torch.tensor([[0.04, 100]])) == pytest.approx(40)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["fd_pixels", "eqt50k_int"])
def test_non_finite_images_are_an_error(name, value, tmp_path, monkeypatch):
    monkeypatch.setattr(Synthesizer, "__call__", lambda self, ws, *_, **__: torch.full((len(ws), 3, 64, 64), value))
    data = write_images(tmp_path, 2, (64, 64))
    assert "NaN or infinite" in get_error_line(
        "calc-metrics", NETWORK, f"--metrics={name}", "--num=2", f"--data={data}"
    )


def test_nearest_finds_a_memorized_image(tmp_path):
    data = write_images(tmp_path / "real", 5, (64, 64))
    Image.new("RGB", (80, 70)).save(data / "another size.png")
    (data / "broken.png").touch()
    run_command("gen-images", NETWORK, "--seeds=3", f"--outdir={tmp_path}")
    sample = read_pixels(tmp_path / "seed0003.png")
    Image.fromarray(sample[:, ::-1].astype(np.uint8)).save(data / "copy.png")
    flags = [f"--data={data}", "--seeds=2,3", "--features=pixels", "--neighbours=3", f"--output={tmp_path}/near.png"]
    lines = run_command("nearest", NETWORK, *flags, "--mirror").stdout.splitlines()[-4:]
    assert lines[1].endswith("copy.png, mirrored") and float(lines[1].split()[3]) < 0.01 < float(lines[0].split()[3])
    sheet = read_pixels(tmp_path / "near.png")
    assert sheet.shape == (128, 256, 3) and abs(sheet[64:, :128] - np.tile(sample, (1, 2, 1))).max() <= 1
