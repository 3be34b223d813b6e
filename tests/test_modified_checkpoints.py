"""NVIDIA's pickles as forks and other machines write them."""

import json
import sys
import types

import pytest
import torch
from fuzzing import Repickler

import legacy
from aliasfree import Generator, GeneratorConfig, Snapshot, StyleGAN2Config, load_generator, load_snapshot
from aliasfree.checkpoints import exporting
from aliasfree.checkpoints.unpickle import PickledModule, unpickle
from dnnlib import UserError

from support import DATA, TINY, compute_error, get_error_line, run_command, write_images

T, S2 = "stylegan3-t-64", "stylegan2-64"


@pytest.fixture
def write_modified(tmp_path):
    def write_pickle(name, change):
        with (DATA / f"{name}.pkl").open("rb") as file:
            contents = unpickle(file)
        change(contents)
        with (tmp_path / "changed.pkl").open("wb") as file:
            Repickler(file, protocol=3).dump(contents)
        return tmp_path / "changed.pkl"

    return write_pickle


@pytest.fixture
def create_unknown_object(monkeypatch):
    """An object of another project's class."""

    def create_object(module, name, **state):
        for depth in range(module.count(".") + 1):
            monkeypatch.setitem(sys.modules, part := module.rsplit(".", depth)[0], types.ModuleType(part))
        setattr(sys.modules[module], name, kind := type(name, (), {"__module__": module}))
        vars(instance := kind()).update(state)
        return instance

    return create_object


def get_state(contents, path=""):
    return contents["G_ema"].get_modules()[path].state


def has_same_images(path, name):
    G, original = load_generator(path), load_generator(DATA / f"{name}.pkl")
    z = torch.randn(2, G.z_dim)
    return compute_error(G(z, noise_mode="const"), original(z, noise_mode="const")) == 0


def freeze_mapping(contents):
    layer = get_state(contents, "mapping.fc0")
    layer["_buffers"], layer["_parameters"] = layer["_parameters"], {}
    get_state(contents)["_init_kwargs"]["mapping_kwargs"] |= {"freeze_layers": 1, "freeze_embed": False}


@pytest.mark.parametrize("name", [T, S2])
@pytest.mark.parametrize(
    "change",
    [
        freeze_mapping,
        lambda contents: [contents.pop(key) for key in list(contents) if key != "G_ema"],
        lambda contents: contents.update(G=None, D=None, progress={"cur_nimg": torch.tensor(5)}),
        lambda contents: get_state(contents)["_init_kwargs"]["mapping_kwargs"].update(layer_features=32),
    ],
)
def test_compatible_modification_loads(write_modified, name, change):
    assert has_same_images(path := write_modified(name, change), name) and not load_snapshot(path).omitted


def test_tensors_saved_on_a_gpu_load(write_modified, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = write_modified(S2, lambda contents: None)
    assert b"cuda:3" in path.read_bytes() and has_same_images(path, S2)


@pytest.mark.parametrize("depth", [0, 1, 100])
@pytest.mark.parametrize("kind", [GeneratorConfig, StyleGAN2Config])
def test_any_mapping_depth_round_trips(tmp_path, kind, depth):
    G = Generator(
        kind(img_size=(16, 16), map_depth=depth, **{key: TINY[key] for key in TINY if key in kind.model_fields})
    )
    exporting.save_pickle(Snapshot(G), tmp_path / "G.pkl")
    z = torch.randn(2, G.z_dim)
    assert compute_error(load_generator(tmp_path / "G.pkl")(z, noise_mode="const"), G(z, noise_mode="const")) < 1e-5


def test_generator_loads_despite_unknown_discriminator(write_modified, create_unknown_object, tmp_path):
    D = create_unknown_object(
        "pg_modules.discriminator", "ProjectedDiscriminator", layers=torch.nn.Sequential(torch.nn.Linear(2, 2))
    )
    path = write_modified(S2, lambda contents: contents.update(D=D))
    assert has_same_images(path, S2) and "ProjectedDiscriminator" in run_command("info", path).stdout
    with pytest.warns(match="D is omitted"):
        assert legacy.load_network_pkl(path).D is None
    export = ["export", f"--network={path}", f"--output={tmp_path}/a.safetensors"]
    assert "--generator-only" in get_error_line(*export)
    run_command(*export, "--generator-only")
    flags = [f"--data={write_images(tmp_path / 'pics', size=(64, 64))}", f"--outdir={tmp_path}", "--batch=4"]
    assert "D: all new, as D is a" in run_command("train", f"--resume={path}", *flags, "--kimg=0.004").stdout


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (S2, lambda c: get_state(c)["_init_kwargs"].update(architecture="resnet"), "architecture 'resnet'"),
        (S2, lambda c: get_state(c)["_init_kwargs"].update(resample_filter=[1, 2, 1]), "resample_filter"),
        (T, lambda c: get_state(c)["_init_kwargs"].update(use_attention=True), "use_attention"),
        (T, lambda c: get_state(c, "mapping.fc1").update(activation="swish"), "fc1 has activation = 'swish'"),
        (S2, lambda c: get_state(c, "synthesis.b8.conv0").update(act_gain=1), "act_gain"),
        (
            T,
            lambda c: get_state(c, "mapping")["_modules"].update(embed_proj=torch.nn.Linear(1, 1)),
            "mapping.embed_proj",
        ),
        (T, lambda c: c.update(G_ema=PickledModule("SuperresGenerator", get_state(c))), "no valid 'channel_base'"),
        (T, lambda c: c.update(G_ema=PickledModule("TriPlaneGenerator", get_state(c))), "TriPlaneGenerator"),
        (T, lambda c: get_state(c, "synthesis")["_modules"].update(extra=torch.nn.Tanh()), "Tanh"),
    ],
)
def test_unsupported_network_error_names_the_setting(write_modified, name, change, message):
    with pytest.raises(UserError, match=message):
        load_generator(write_modified(name, change))


def test_r3gan_is_refused_by_name(write_modified, create_unknown_object):
    G = create_unknown_object("their_networks", "Generator", Model=create_unknown_object("R3GAN.Networks", "Generator"))
    assert "R3GAN" in get_error_line("info", write_modified(T, lambda contents: contents.update(G_ema=G)))


def test_info_describes_a_pickle(write_modified):
    text = run_command("info", DATA / "stylegan2-ada-32-cond.pkl").stdout
    assert all(expected in text for expected in ("stylegan2", "32x32 RGB", "w 8 x 32, 2 mapping layers", "b32.conv1"))
    path = write_modified("stylegan3-r-64", lambda contents: contents["training_set_kwargs"].update(path="a\x1b[2Jb"))
    assert r"a\x1b[2Jb" in run_command("info", f"--network={path}").stdout
    info, snapshot = json.loads(run_command("info", path, "--json").stdout), load_snapshot(path)
    assert (info["model"], info["parameters"]["D"]) == (
        "stylegan3-r",
        sum(p.numel() for p in snapshot.D.parameters()),
    )
