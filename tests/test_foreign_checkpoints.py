"""Other programs' checkpoints, against the images and logits that their own code computed."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aliasfree import Generator, GeneratorConfig, StyleGAN2Config, load, load_snapshot, save_snapshot
from aliasfree.checkpoints import open_snapshot
from aliasfree.checkpoints.foreign.dispatch import build_snapshot
from aliasfree.checkpoints.unpickle import read_contents
from dnnlib import UserError

from support import (
    CHECKPOINTS,
    DATA,
    STYLEGAN2,
    compute_error,
    get_error_line,
    load_reference,
    run_command,
    write_images,
)

FILES = ["rosinality.pt", "tensorflow-stylegan2.pkl", "tensorflow-stylegan2-ada.pkl", "stylegan-xl-32.pkl"]
CONDITIONAL_FILE = "tensorflow-stylegan2-cond.pkl"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_file(name):
    with (DATA / name).open("rb") as file:
        return read_contents(file)


def assert_same_images(actual, expected):
    z, c = torch.randn(2, expected.z_dim), torch.eye(2, expected.c_dim)
    assert compute_error(*(G(z, c, 0.7, noise_mode="const") for G in (actual, expected))) < 1e-5


@pytest.mark.parametrize("name", FILES)
def test_results_match_the_writer_and_survive_a_snapshot(name):
    save_snapshot(load_snapshot(DATA / name), "copy.safetensors")
    snapshot, expected = load_snapshot("copy.safetensors"), load_reference(Path(name).stem)
    assert (
        compute_error(snapshot.G_ema(expected["z"], expected["c"], 0.7, noise_mode="const"), expected["images"]) < 1e-4
    )
    if "logits" in expected:
        assert compute_error(snapshot.D(expected["images"], expected["c"]), expected["logits"]) < 1e-4


def test_conditional_tensorflow_generator_loads_without_its_discriminator():
    run_command("export", f"--network={DATA / CONDITIONAL_FILE}", "--generator-only", "--output=copy.safetensors")
    G, expected = load_snapshot("copy.safetensors").G_ema, load_reference(Path(CONDITIONAL_FILE).stem)
    assert compute_error(G(expected["z"], expected["c"], 0.7, noise_mode="const"), expected["images"]) < 1e-4
    with pytest.raises(UserError, match="a logit for each class"):
        load_snapshot(DATA / CONDITIONAL_FILE)


@pytest.mark.parametrize("name", [FILES[0], *FILES[2:], CONDITIONAL_FILE])
def test_fine_tuning_starts_from_the_file(name):
    G = load(DATA / name, "cpu").G
    data = write_images(Path("photos"), size=G.img_size, classes="abc"[: G.c_dim])
    flags = ["--kimg=0.008", "--batch=4", "--metrics=none", f"--cond={bool(G.c_dim)}"]
    assert (
        "G: kept 100% of the weights\n"
        in run_command("train", f"--resume={DATA / name}", f"--data={data}", *flags).output
    )
    tuned = load_snapshot(next(Path("training-runs").glob("0*"))).G
    assert 0 < compute_error(tuned.mapping.fc0.weight, G.mapping.fc0.weight) < 0.01
    assert not tuned.mapping.w_avg.equal(G.mapping.w_avg)
    assert tuned.mapping.normalize_jointly == (name == CONDITIONAL_FILE)


def test_stylegan_xl_truncates_by_class_in_every_path():
    model = load(DATA / FILES[3], "cpu")
    mean = model.G.mapping.w_avg[2].expand(1, model.G.num_ws, -1)
    torch.testing.assert_close(model.latents([1, 2], label=2, trunc=0)[:1], mean)
    torch.testing.assert_close(model.latents(mean + 0.01, trunc=0), mean)
    (average,), (canvas,) = model.images([1, 2], label=2, trunc=0, weights=[1, 1]), model.images(mean, canvas=(32, 32))
    assert abs(np.asarray(average).astype(int) - canvas).max() <= 1
    data = write_images(Path("photos"))
    assert "makes only 32x32" in get_error_line(
        "train", f"--resume={DATA / FILES[3]}", f"--data={data}", "--resolution=16"
    )


@pytest.mark.parametrize("name", [*CHECKPOINTS, *STYLEGAN2])
def test_state_dict_gives_the_same_generator(name):
    G = load(DATA / f"{name}.pkl", "cpu").G
    tensors = {key: value for key, value in G.state_dict().items() if not key.endswith("input.transform")}
    encoder = {f"decoder.{key}": value for key, value in tensors.items()} | {"encoder.body.0.weight": torch.ones(2)}
    torch.save(G.state_dict(), "bare.pt", _use_new_zipfile_serialization=False)
    torch.save({"state_dict": encoder, "latent_avg": G.mapping.w_avg, "opts": {"a": 1}}, "encoder.pt")
    safetensors.torch.save_file(tensors, "bare.safetensors")
    for path in ("bare.pt", "encoder.pt", "bare.safetensors"):
        assert_same_images(load(path, "cpu").G, G)
    assert "1 tensors of its state_dict belong to another network" in run_command("info", "encoder.pt").stdout


@settings(max_examples=25)
@given(
    st.sampled_from([16, 32, 256]),
    st.integers(40, 3000),
    st.integers(1, 16),
    st.sampled_from([None, {}, {"conv_kernel": 1, "use_radial_filters": True}, {"num_critical": 1, "filter_size": 4}]),
    st.integers(3, 8),
)
def test_inferred_settings_rebuild_the_tensors(side, base, maximum, design, count):
    common = {"img_size": (side, side), "z_dim": 3, "w_dim": 4, "channel_base": base, "channel_max": maximum}
    config = (
        StyleGAN2Config(**common)
        if design is None
        else GeneratorConfig(**common, **design, num_layers=count, margin_size=count)
    )
    expected = Generator(config).state_dict()
    torch.testing.assert_close(build_snapshot(expected).G_ema.state_dict(), expected)


def test_rosinality_decoder_without_a_mean_or_noise_loads():
    tensors = {f"decoder.{key}": value for key, value in read_file(FILES[0])["g_ema"].items() if "noises" not in key}
    G = build_snapshot({"state_dict": tensors}).G_ema
    ws = G.mapping(torch.randn(5000, G.z_dim))[:, 0]
    assert (G.mapping.w_avg - ws.mean(0)).abs().max() < 0.1 * ws.std(0).max()


@pytest.mark.parametrize("save", [torch.save, lambda value, path: Path(path).write_bytes(pickle.dumps(value))])
@pytest.mark.parametrize("name", ["stylegan3-r-64.pkl", "stylegan2-ada-32-cond.pkl", FILES[3]])
def test_network_that_a_script_saves_loads(name, save):
    snapshot = load_snapshot(DATA / name)
    save(snapshot.G_ema, "bare")
    save({"G": None, "D": snapshot.D, "G_ema": snapshot.G_ema, "augment_pipe": {"p": torch.tensor(0.5)}}, "all")
    assert_same_images(load("bare", "cpu").G, snapshot.G_ema)
    reopened = load_snapshot("all")
    torch.testing.assert_close(reopened.D and reopened.D.state_dict(), snapshot.D and snapshot.D.state_dict())
    assert reopened.G_ema.config == snapshot.G_ema.config and reopened.augment_pipe["p"] == 0.5
    snapshot.G_ema.synthesis.register_forward_hook(print)
    save(snapshot.G_ema, "hooked")
    assert "has a hook" in get_error_line("info", "hooked")


def get_synthesis_state(contents):
    return contents[2].state["components"]["synthesis"].state


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (FILES[0], lambda c: c["g_ema"].update(extra=torch.ones(1)), "g_ema.extra is not part"),
        (FILES[0], lambda c: c["g_ema"]["convs.0.conv.blur.kernel"].fill_(0.25), "is not StyleGAN2's"),
        (FILES[0], lambda c: c["g_ema"].pop("conv1.activate.bias"), "lacks the tensor"),
        (
            FILES[1],
            lambda c: get_synthesis_state(c)["static_kwargs"].update(nonlinearity="relu"),
            "nonlinearity = 'relu'",
        ),
        (
            FILES[1],
            lambda c: get_synthesis_state(c)["static_kwargs"].update(architecture="resnet"),
            "only StyleGAN2's 'skip'",
        ),
        (
            FILES[1],
            lambda c: get_synthesis_state(c)["variables"].append(("4x4/Conv/StyleMod/bias", 1.0)),
            "StyleGAN of 2018",
        ),
        (
            FILES[1],
            lambda c: get_synthesis_state(c)["variables"].append(("Attention/gamma", 1.0)),
            "Attention/gamma is unknown",
        ),
        (
            FILES[3],
            lambda c: c["G_ema"].get_child("synthesis").get_child("L1_36_6").state.update(padding=[0] * 4),
            "padding",
        ),
    ],
)
def test_inexact_conversion_is_refused(name, change, message):
    change(contents := read_file(name))
    with pytest.raises(UserError, match=message):
        build_snapshot(contents)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"down_blocks.0.weight": torch.ones(1)}, "diffusion model"),
        ({"g_running": {"g_synthesis.x": torch.ones(1)}}, "StyleGAN of 2018"),
        ({"D": read_file(FILES[0])["d"]}, "a discriminator alone"),
        ({"ckpt": "a", "eigvec": torch.ones(2, 2)}, "latents or directions"),
        ({"g_ema": {"a": 1}, "g": read_file(FILES[0])["g"]}, "without a G_ema network"),
        ({"a": 1, "b": 2}, "has the keys a, b"),
        (read_file(FILES[3])["G_ema"].get_tensors(), "state dict of StyleGAN-XL"),
        (
            Generator(GeneratorConfig(img_size=(8, 8), channel_max=2, first_cutoff=1.7)).state_dict(),
            "no usual StyleGAN3 design",
        ),
    ],
)
def test_other_file_is_named(contents, message):
    torch.save(contents, "file.pt")
    assert message in get_error_line("info", "file.pt")


@given(st.sampled_from(FILES[:3]), st.integers(0, 999), st.sampled_from([(), (0,), (3,), (2, 2), (1, 1, 1, 1, 1)]))
def test_tensor_of_another_shape_is_a_user_error(name, index, shape):
    contents = read_file(name)
    if name == FILES[0]:
        contents["g_ema"][list(contents["g_ema"])[index % len(contents["g_ema"])]] = torch.ones(shape)
    else:
        variables = get_synthesis_state(contents)["variables"]
        variables[index % len(variables)] = variables[index % len(variables)][0], copy.copy(variables[index % 5][1])
    try:
        G = build_snapshot(contents).G_ema
    except UserError as error:
        assert str(error)
    else:
        assert G(torch.randn(1, G.z_dim), torch.ones(1, G.c_dim)).isfinite().all()


def test_unsupported_discriminator_leaves_the_generator():
    contents = read_file(FILES[0])
    contents["d"]["extra"] = torch.ones(2)
    torch.save({key: contents[key] for key in ("g_ema", "d")}, "file.pt")
    assert "d.extra is not part" in open_snapshot("file.pt").omitted["D"]
