"""The examples of docs/python.md, and the argument checks of the public functions."""

import inspect
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import aliasfree
import metrics
from aliasfree import projection
from aliasfree.equivariance import compute_equivariance_error
from aliasfree.extractors import lpips
from dnnlib import UserError
from torch_utils.ops import warps

from support import DATA, ROOT, TINY, write_images

MODEL = aliasfree.Model(
    aliasfree.Generator(aliasfree.GeneratorConfig(img_size=(16, 16), **TINY)).eval().requires_grad_(False),
    aliasfree.checkpoints.Provenance(),
)
GAN = {"network": MODEL}
PROJECTION = projection.Projection(MODEL.latents(0), *MODEL.images([0, 1]), 0, 0, "image")
# Each public function, with arguments that are valid.
CALLS = {
    aliasfree.load: {"source": DATA / "stylegan2-64.pkl"},
    aliasfree.get_model_info: {"source": DATA / "stylegan2-64.pkl"},
    aliasfree.describe_model: {"source": DATA / "stylegan2-64.pkl"},
    MODEL.images: {"sources": 0},
    MODEL.latents: {"sources": 0},
    aliasfree.generate_images: {"G": MODEL, "seeds": [0]},
    aliasfree.save_images: GAN | {"sources": 0},
    aliasfree.save_video: GAN | {"sources": 0, "output": "a.mp4", "w_frames": 1},
    aliasfree.save_latents: {"ws": torch.zeros(1, 2, 3), "path": "a.npz"},
    aliasfree.save_contact_sheet: {"pixels": Image.new("RGB", (2, 2)), "path": "a.png"},
    aliasfree.mix_styles: GAN | {"rows": 0, "cols": 1},
    aliasfree.project_image: GAN | {"target": "photos/000.png", "steps": 1},
    aliasfree.project_images: GAN | {"target": "photos", "steps": 1},
    aliasfree.tune_model: GAN | {"projections": PROJECTION, "steps": 1},
    aliasfree.blend_models: {"first": MODEL, "second": MODEL},
    aliasfree.find_directions: GAN | {"count": 1},
    aliasfree.draw_directions: GAN | {"directions": torch.ones(16)},
    aliasfree.compare_models: {"sources": [DATA / "stylegan2-64.pkl"] * 2},
    aliasfree.export_hub_directory: {"network": DATA / "stylegan2-ada-32-cond.pkl", "output": "hub"},
    MODEL.save: {"path": "a.safetensors"},
    metrics.evaluate: {"name": "eqr50k", "G": MODEL, "num": 1},
    metrics.evaluate_many: {"names": ["fd_pixels"], "G": MODEL, "data": "photos", "num": 1},
    metrics.save_image_batch: {"source": "photos", "output": "a.npz"},
    metrics.save_statistics: {"source": "photos", "output": "a.npz", "features": "pixels"},
    metrics.find_neighbors: GAN | {"seeds": 0, "data": "photos", "features": "pixels"},
    metrics.compute_pixel_stats: {"source": "photos"},
    metrics.compute_spectrum: {"source": "photos"},
    metrics.save_spectrum: {"spectrum": metrics.spectra.Spectrum(np.ones((8, 8)), (8, 8), 0, 1), "output": "a.npz"},
    metrics.plot_heatmap: {"file": "spectrum.npz", "output": "a.png"},
    metrics.plot_slices: {"files": ["spectrum.npz"], "output": "a.png"},
    metrics.draw_sticking: {"num": 2},
}
# Invalid for every parameter. The last is a path that can be neither read nor written.
INVALID_VALUES = [
    object(),
    -(10**9),
    float("nan"),
    "",
    "a\0b",
    [[None]],
    {"a": None},
    torch.zeros(2, 5, 7, 9),
    "spectrum.npz/a",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Has the inputs that the examples name. A stub replaces LPIPS, whose weights take seconds to load."""
    monkeypatch.chdir(tmp_path)
    write_images(Path("photos"), 6)
    np.savez("spectrum.npz", spectrum=np.ones((8, 8)), image_size=8)
    monkeypatch.setattr(projection, "Extractors", lambda weights, device: {"lpips": lambda rgb: [rgb / 255]})
    monkeypatch.setattr(
        lpips, "compute_distance", lambda first, second: (first[0] - second[0]).square().mean((1, 2, 3))
    )


def test_examples_in_the_manual_run():
    Path("training-runs/00000-demo").mkdir(parents=True)
    aliasfree.save_snapshot(aliasfree.Snapshot(MODEL.G), "training-runs/00000-demo/network-snapshot-000000.safetensors")
    shutil.copy(DATA / "stylegan3-t-64.pkl", "network-snapshot-000200.pkl")
    shutil.copy("photos/000.png", "face.png")
    examples, namespace = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL), {}
    for example in examples:
        exec(re.sub(r"\b(num|steps|w_frames)=\d+", r"\1=4", example), namespace)
    assert len(examples) >= 6 and namespace["record"]["num_samples"] == 4 and Path("out/walk.mp4").is_file()


def test_every_public_function_is_documented_and_swept():
    manual = (ROOT / "docs/python.md").read_text()
    for package in (aliasfree, metrics):
        for name in set(package.__all__) - {"check_metric_names"}:
            function = getattr(package, name)
            if inspect.isfunction(function) and not re.search("checkpoints|families", function.__module__):
                assert function in CALLS and f"`{name}(" in manual, name


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_invalid_argument_raises_user_error(function):
    call = partial(function, *[MODEL] * (function is metrics.draw_sticking), **CALLS[function])
    for name, parameter in inspect.signature(function).parameters.items():
        for value in INVALID_VALUES if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) else ():
            if (name, value) != ("vgg16", INVALID_VALUES[-1]):  # The stub reads no weights.
                with pytest.raises(UserError) as error:
                    call(**{name: value})
                    pytest.fail(f"{name}={value!r} was accepted")
                assert not re.search(r"(^|\s)--\w", str(error.value))
    assert sorted(path.name for path in Path().iterdir()) == ["photos", "spectrum.npz"]
    call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.images([]), "from 1 to"),
        (lambda: MODEL.images(1 << 32), "not a seed"),
        (lambda: MODEL.images(1.5), "not a seed"),
        (lambda: MODEL.images(0, truncation=1), "no parameter `truncation`"),
        (lambda: MODEL.images(0, steps=5), "for diffusion models"),
        (lambda: MODEL.images(0, translate=(1, 2, 3)), "`translate`"),
        (lambda: metrics.evaluate("fd_pixels", MODEL, num=2), "real images with `data`"),
        (lambda: metrics.evaluate("fd_pixels", MODEL, data="absent.npz"), "does not exist"),
        (lambda: metrics.evaluate("fd_pixels", MODEL, images="photos"), "either"),
        (lambda: metrics.evaluate_many("fd_pixels", MODEL), "`names`"),
        (lambda: metrics.save_image_batch([np.zeros((8, side), np.uint8) for side in (8, 9)], "a.npz"), "differ in"),
        (lambda: metrics.save_statistics("photos", "a.npz", features="pixels", num=1), "at least 2"),
        (metrics.draw_sticking, "at least one network"),
    ],
)
def test_invalid_call_error_names_the_cause(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_equivariance_error_of_a_rotation_and_a_shift():
    x, y = torch.arange(48) - 23.5, torch.arange(48)[:, None] - 23.5
    original, angles, shifts = torch.sin(0.3 * x + 0.2 * y)[None, None], torch.tensor([0.6]), torch.tensor([[2.5, -4]])
    generated = warps.shift_fractional(warps.rotate(original, angles)[0], shifts)[0]
    for sign, is_close in ((1, True), (-1, False)):
        error = compute_equivariance_error(original, generated, angles=angles, shifts=sign * shifts)
        squared_error, pixel_count = error.sum_squares()[0]
        assert pixel_count > 500 and (squared_error / pixel_count < 1e-3) == is_close
