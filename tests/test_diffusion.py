import json
import math
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DModel
from hypothesis import given
from hypothesis import strategies as st

import aliasfree
from aliasfree import diffusion
from aliasfree.diffusion import Sampler
from aliasfree.families import DiffusionConfig
from aliasfree.networks import Denoiser
from aliasfree.networks.denoiser import compute_betas, design_unet
from dnnlib import UserError

from support import (
    DATA,
    assert_same_run,
    get_error_line,
    get_only_run,
    read_json_lines,
    read_pixels,
    run_command,
    write_images,
)

ALPHA_BARS = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))


def create_noise_source(shape, seed=0):
    stream = torch.Generator().manual_seed(seed)
    return lambda: torch.randn(shape, generator=stream)


def create_gaussian_denoiser(mean, std):
    """The exact expectation of the noise, for normally distributed data."""

    def predict(x, t):
        a = ALPHA_BARS[t]
        return math.sqrt(1 - a) * (x - math.sqrt(a) * mean) / (a * std**2 + 1 - a)

    return predict


@pytest.fixture(scope="module")
def pipeline_directory(tmp_path_factory):
    torch.manual_seed(0)
    unet = UNet2DModel(sample_size=16, **design_unet((16, 16), 1024, 32))
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(directory := tmp_path_factory.mktemp("pipeline"))
    return directory


@pytest.fixture
def ddpm_command(tmp_path):
    data = write_images(tmp_path / "pics", size=(8, 16), classes="ab")
    flags = ["--cmax=16", "--batch=4", "--batch-gpu=2", "--tick=0.008", "--device=cpu", f"--outdir={tmp_path}/runs"]
    return ["train", "--cfg=ddpm", f"--data={data}", "--metrics=none", *flags]


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "ddpm", "steps": 1000, "variance": "small"},
        {"sampler": "ddpm", "steps": 1000, "variance": "large"},
        {"sampler": "ddpm", "steps": 37, "variance": "small"},
        *({"steps": steps, "eta": eta} for steps, eta in ((50, 0.0), (20, 0.3), (250, 1.0))),
    ],
    ids=str,
)
def test_samplers_match_diffusers(options, clip):
    sampler, shape, exact = Sampler(**options), (2, 3, 4, 4), create_gaussian_denoiser(0.2, 0.7)

    def predict(x, t):
        return exact(x, t) + 0.1 * math.sqrt(ALPHA_BARS[t]) * x.roll(1, 3).sin()

    if sampler.sampler == "ddpm":
        scheduler, extra = DDPMScheduler(variance_type=f"fixed_{sampler.variance}", clip_sample=bool(clip)), {}
        scheduler.set_timesteps(timesteps=diffusion.list_timesteps(sampler.steps, 1000, "even"))
    else:
        scheduler, extra = DDIMScheduler(clip_sample=bool(clip)), {"eta": sampler.eta}
        scheduler.set_timesteps(sampler.steps)
    x = torch.randn(shape, generator=(stream := torch.Generator().manual_seed(0)))
    for t in scheduler.timesteps:
        x = scheduler.step(predict(x, int(t)), t, x, generator=stream, **extra).prev_sample
    assert (
        diffusion.run_sampler(predict, create_noise_source(shape), ALPHA_BARS, sampler, clip) - x
    ).abs().max() < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "ddpm", "steps": 1000, "variance": "small"},
        {"sampler": "ddpm", "steps": 1000, "variance": "large"},
        {"steps": 333, "eta": 0},
        {"steps": 777, "eta": 0.5},
        {"steps": 301, "eta": 1, "spacing": "quadratic"},
    ],
    ids=str,
)
def test_samplers_recover_a_gaussian(options):
    x = diffusion.run_sampler(
        create_gaussian_denoiser(1.5, 0.6), create_noise_source([40_000]), ALPHA_BARS, Sampler(**options), None
    )
    assert x.mean().item() == pytest.approx(1.5, abs=0.015) and x.std().item() == pytest.approx(0.6, rel=0.025)


@given(st.integers(1, 1000), st.sampled_from(["even", "quadratic"]))
def test_any_step_count_covers_the_schedule(steps, spacing):
    """For a single data point, the exact denoiser follows one trajectory only if the steps are contiguous."""
    visited, implied = [], []

    def predict(x, t):
        visited.append(t), implied.append(create_gaussian_denoiser(0.5, 0)(x, t))
        return implied[-1]

    start = torch.tensor([1.3], dtype=torch.float64)
    x = diffusion.run_sampler(predict, lambda: start, ALPHA_BARS, Sampler(steps=steps, spacing=spacing), None)
    assert visited == sorted(set(visited), reverse=True) and len(visited) == steps and visited[0] < 1000
    assert x.item() == pytest.approx(0.5) and np.ptp(implied) < 1e-6


@pytest.mark.parametrize("kind", ["linear", "scaled_linear", "squaredcos_cap_v2"])
def test_schedules_match_diffusers(kind):
    actual = compute_betas(DiffusionConfig(img_size=(8, 8), unet={}, beta_schedule=kind))
    np.testing.assert_allclose(actual, DDPMScheduler(beta_schedule=kind).betas, rtol=1e-5)


def test_default_unet_has_the_papers_parameter_count():
    with torch.device("meta"):
        G = Denoiser(DiffusionConfig(img_size=(32, 32), unet=design_unet((32, 32), 32768, 256)))
    assert round(sum(p.numel() for p in G.parameters()) / 1e6, 1) == 35.7


def test_diffusers_directory_matches_its_pipeline_at_any_batch_size(pipeline_directory, tmp_path):
    pipeline = DDIMPipeline.from_pretrained(pipeline_directory)
    expected = pipeline(3, [torch.Generator().manual_seed(seed) for seed in range(3)], 0.5, 4).images
    run_command("export", f"--network={pipeline_directory}", f"--output={tmp_path}/G.safetensors")
    for network, batch in ((pipeline_directory, 3), (tmp_path / "G.safetensors", 1)):
        flags = ["--seeds=0-2", "--steps=4", "--eta=0.5", f"--batch={batch}", f"--outdir={tmp_path}", "--overwrite"]
        run_command("gen-images", f"--network={network}", *flags)
        assert abs(np.stack([read_pixels(tmp_path / f"seed000{seed}.png") for seed in range(3)]) - expected).max() <= 1
    assert "AttnDownBlock2D" in run_command("info", pipeline_directory).stdout


def test_hub_model_matches_its_pipeline():
    """Its files are in an older layout, with older names for the tensors."""
    (image,) = aliasfree.load("google/ddpm-cifar10-32", "cpu").images(0, steps=4)
    pipeline = DDIMPipeline(UNet2DModel.from_pretrained("google/ddpm-cifar10-32"), DDIMScheduler())
    (expected,) = pipeline(1, torch.Generator().manual_seed(0), num_inference_steps=4).images
    assert abs(np.asarray(image).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}, "v_prediction"),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "VQModel"),
        ("unet/config.json", {"layers_per_block": 1}, "U-Net"),
        ("unet/config.json", {"down_block_types": [1, 1, 1]}, "U-Net"),
    ],
)
def test_other_diffusion_models_are_refused(pipeline_directory, tmp_path, file, change, message):
    path = shutil.copytree(pipeline_directory, tmp_path / "other") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in get_error_line("info", tmp_path / "other")


def test_truncated_weights_error_names_file(pipeline_directory, tmp_path):
    path = shutil.copytree(pipeline_directory, tmp_path / "copy") / "unet/diffusion_pytorch_model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert f"{path.name} is truncated or damaged" in get_error_line("info", tmp_path / "copy")


def test_non_finite_weight_is_refused(pipeline_directory, tmp_path):
    path = shutil.copytree(pipeline_directory, tmp_path / "copy") / "unet/diffusion_pytorch_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["conv_in.bias"][0] = math.inf
    safetensors.torch.save_file(tensors, path)
    assert "unet.conv_in.bias has an infinite or NaN" in get_error_line("info", tmp_path / "copy")


def test_invalid_block_type_in_snapshot_is_refused(pipeline_directory, tmp_path):
    aliasfree.save_snapshot(aliasfree.load_snapshot(pipeline_directory), path := tmp_path / "G.safetensors")
    path.write_bytes(path.read_bytes().replace(b'\\"UpBlock2D\\"', b"1" * 13, 1))
    assert "cannot build its U-Net" in get_error_line("info", path)


def test_too_many_levels_are_refused_before_building():
    with pytest.raises(UserError, match="200 levels"):
        DiffusionConfig.parse({"img_size": (8, 8), "unet": {"block_out_channels": [8] * 200}}, "file")


def test_export_omits_name_or_path(pipeline_directory, tmp_path):
    path = shutil.copytree(pipeline_directory, tmp_path / "PRIVATE") / "unet/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"_name_or_path": "/home/PRIVATE/unet"}))
    run_command("export", f"--network={tmp_path / 'PRIVATE'}", f"--output={tmp_path}/G.safetensors")
    assert b"PRIVATE" not in (tmp_path / "G.safetensors").read_bytes()


def test_conditional_run_resumes_exactly_and_is_evaluated(ddpm_command, tmp_path, monkeypatch):
    monkeypatch.setattr("aliasfree.families.ddpm.PREVIEW_SAMPLER", Sampler(steps=1))
    run_command(*ddpm_command, "--cond", "--kimg=0.024", f"--outdir={tmp_path / 'uninterrupted'}")
    run_command(*ddpm_command, "--cond", "--kimg=0.012")
    run = get_only_run(tmp_path)
    assert "stylegan recipe" in get_error_line("train", f"--resume={run}", "--gamma=1")
    run_command(*ddpm_command, "--cond", "--kimg=0.024", "--auto-resume")
    assert_same_run(run, get_only_run(tmp_path, "uninterrupted"))
    model = aliasfree.load(run)
    assert model.images(0, label="a", steps=2) != model.images(0, label="b", steps=2)
    run_command("calc-metrics", f"--network={run}", "--metrics=fd_pixels", "--num=3", "--sampler=ddpm", "--steps=2")
    (record,) = read_json_lines(run / "metric-fd_pixels.jsonl")
    assert record["sampler"] == {"sampler": "ddpm", "steps": 2, "spacing": "even", "variance": "large"}


def test_fine_tuning_lowers_the_loss(pipeline_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("aliasfree.families.ddpm.PREVIEW_SAMPLER", Sampler(steps=1))
    flags = [
        "--batch=4",
        "--kimg=0.12",
        "--tick=0.04",
        "--glr=0.002",
        "--metric-samples=2",
        f"--outdir={tmp_path}/runs",
    ]
    command = ["train", f"--resume={pipeline_directory}", *flags]
    assert "tuned only on 16x16" in get_error_line(*command, f"--data={write_images(tmp_path / 'gray', mode='L')}")
    assert "kept 100% of the weights" in run_command(*command, f"--data={write_images(tmp_path / 'pics')}").stdout
    losses = [line["Loss/G/loss"]["mean"] for line in read_json_lines(get_only_run(tmp_path) / "stats.jsonl")]
    assert losses[-1] < 0.5 * losses[0] and len(read_json_lines(get_only_run(tmp_path) / "metric-fd_pixels.jsonl")) == 2


@pytest.mark.parametrize("flag", ["--gamma=2", "--aug=ada", "--freezed=1", "--precision=bf16"])
def test_training_refuses_the_flags_of_gans(ddpm_command, flag):
    assert flag[2:].partition("=")[0] in get_error_line(*ddpm_command, flag)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["gen-images", "--seeds=0", "--trunc=0.7"], "--trunc is for GANs"),
        (["gen-images", "--seeds=0", "--steps=1001"], "from 1 to 1000"),
        (["gen-images", "--seeds=0", "--eta=2"], "'eta' is 2"),
        (["gen-images", "--seeds=0", "--sampler=ddpm", "--eta=0"], "belongs to DDIM"),
        (["gen-images", "--seeds=0", "--variance=small"], "belongs to DDPM"),
        (["gen-images", "--seeds=0", "--steps=5", f"--network={DATA}/stylegan2-64.pkl"], "for diffusion models"),
        (["gen-video", "--seeds=0"], "needs a GAN"),
        (["calc-metrics", "--metrics=ppl2_wend"], "cannot measure a ddpm"),
        (["export", "--output=G.pkl"], "needs a GAN"),
    ],
)
def test_invalid_flags_are_rejected(pipeline_directory, command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in get_error_line(*command, *[f"--network={pipeline_directory}"] * ("--network" not in command[-1]))
    assert not list(tmp_path.iterdir())
