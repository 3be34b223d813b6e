import io
import json
import os
import pickle
import random
import shutil

import pytest
import safetensors.torch
import torch

import dnnlib
import legacy
from aliasfree import load_generator, load_snapshot, save_snapshot
from aliasfree.checkpoints import Provenance, container, loading, locate_checkpoint
from aliasfree.checkpoints.naming import format_snapshot_name, list_snapshots
from aliasfree.checkpoints.unpickle import unpickle
from aliasfree.generation import draw_latents
from dnnlib import UserError

from support import CHECKPOINTS, DATA, STYLEGAN2, compute_error, load_reference, run_python

PICKLE = DATA / "stylegan3-t-64.pkl"


def has_same_tensors(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(a[key].equal(b[key]) for key in a)


@pytest.fixture
def snapshot_path(tmp_path):
    save_snapshot(load_snapshot(PICKLE), tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


def rewrite_snapshot(path, change):
    header, tensors = container.read_container(path, "snapshot", 2)
    change(header, tensors)
    path.write_bytes(safetensors.torch.save(tensors, {container.KEY: json.dumps(header)}))


@pytest.mark.parametrize("name", CHECKPOINTS + STYLEGAN2)
def test_snapshot_round_trips(name, tmp_path):
    original = load_snapshot(DATA / f"{name}.pkl")
    save_snapshot(original, tmp_path / "a.safetensors")
    loaded = load_snapshot(tmp_path / "a.safetensors")
    for key, network in original.get_networks().items():
        assert loaded.get_networks()[key].config == network.config and has_same_tensors(
            loaded.get_networks()[key], network
        )
    assert loaded.provenance == original.provenance and loaded.augment_pipe.keys() == original.augment_pipe.keys()
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]


def test_loaded_networks_outlive_their_file(snapshot_path):
    G, snapshot = load_generator(snapshot_path), load_snapshot(snapshot_path)
    snapshot_path.write_bytes(bytes(snapshot_path.stat().st_size))
    assert has_same_tensors(G, load_generator(PICKLE)) and has_same_tensors(snapshot.G_ema, G)


def test_failed_save_keeps_the_existing_file(snapshot_path, monkeypatch):
    before, snapshot = snapshot_path.read_bytes(), load_snapshot(snapshot_path)
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        save_snapshot(snapshot, snapshot_path)
    assert snapshot_path.read_bytes() == before and list(snapshot_path.parent.iterdir()) == [snapshot_path]


@pytest.mark.parametrize("native", [False, True])
def test_legacy_interface_reproduces_reference_images(native, snapshot_path):
    with dnnlib.util.open_url(str(snapshot_path if native else PICKLE)) as file:
        data = legacy.load_network_pkl(file)
    assert set(data) == {"G", "D", "G_ema", "augment_pipe", "training_set_kwargs"}
    G = data["G_ema"]
    assert (G.img_resolution, G.img_channels, G.c_dim, G.num_ws) == (64, 3, 0, len(G.synthesis.layer_names) + 1)
    images = G(draw_latents([0, 1, 85], G.z_dim).double(), None, truncation_psi=1, noise_mode="const", force_fp32=True)
    assert compute_error(images, load_reference("stylegan3-t-64")["images"]) < 1e-4 and images.is_contiguous()


def test_loading_imports_neither_training_nor_metrics_nor_the_compiler():
    code = "import sys, legacy, aliasfree; legacy.load_network_pkl(sys.argv[1]); print(*sys.modules)"
    assert not {"training", "metrics", "torch._dynamo"} & set(run_python(code, PICKLE).stdout.split())


def test_numpy_1_scalar_is_unpickled():
    old = b"\x80\x03cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\x02i1\x85RC\x01\x07\x86R."
    assert unpickle(io.BytesIO(old)) == 7


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("nested", [False, True])
def test_no_code_from_a_file_runs(nested, tmp_path):
    payload = Payload(os.mkdir, str(tmp_path / "ran"))
    if nested:
        inner = io.BytesIO()
        torch.save(payload, inner, _use_new_zipfile_serialization=False)
        payload = Payload(torch.storage._load_from_bytes, inner.getvalue())
    (tmp_path / "bad.pkl").write_bytes(pickle.dumps({"G_ema": payload}))
    with pytest.raises(UserError, match="damaged" if nested else "asks to run 'posix.mkdir'"):
        load_snapshot(tmp_path / "bad.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, tensors: tensors.update({"G.extra": torch.ones(1)}), "G.extra is not part"),
        (lambda header, tensors: tensors.update({"E.weight": torch.ones(1)}), "E.weight belongs to none"),
        (lambda header, tensors: tensors.pop("D.b4.out.bias"), "lacks the tensor D.b4.out.bias"),
        (lambda header, tensors: header["G_ema"].update(w_dim=4096), "and should be"),
        (lambda header, tensors: header["G_ema"].update(colour=1), "unknown key"),
        (lambda header, tensors: header.update(version=3), "version 3.*Upgrade"),
    ],
)
def test_inconsistent_snapshot_is_rejected(snapshot_path, change, message):
    rewrite_snapshot(snapshot_path, change)
    with pytest.raises(UserError, match=message):
        load_generator(snapshot_path)


@pytest.mark.parametrize("header", ["[" * 10**5, "[" * 900 + "]" * 900, "9" * 10**4], ids=["unclosed", "deep", "long"])
def test_header_beyond_json_limits_is_refused(header, tmp_path):
    (tmp_path / "file").write_bytes(safetensors.torch.save({}, {container.KEY: header}))
    with pytest.raises(UserError, match="damaged"):
        load_generator(tmp_path / "file")


def test_opcode_count_is_limited(monkeypatch):
    monkeypatch.setattr("aliasfree.checkpoints.pickle_interpreter.MAX_OPCODES", 100)
    with pytest.raises(UserError, match="over 100 opcodes"):
        unpickle(io.BytesIO(b"\x80\x04" + pickle.EMPTY_SET * 100 + b"."))


def test_unexpected_pickled_tensor_is_an_error(monkeypatch):
    with PICKLE.open("rb") as file:
        contents = unpickle(file)
    contents["G"].state["_modules"]["mapping"].state["_buffers"]["extra"] = torch.ones(2)
    monkeypatch.setattr(loading, "read_contents", lambda file: contents)
    with pytest.raises(UserError, match=r"G\.mapping\.extra is not part"):
        load_snapshot(PICKLE)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"<html>Sign in</html>", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({"a": 1}), "without a G_ema"),
        (b"\x80\x03cdnnlib.tflib.network\nNetwork\n)\x81.", "TensorFlow"),
        (safetensors.torch.save({"a": torch.ones(1)}), "another program"),
        (b"PK\x03\x04", "truncated"),
        (b"PK\x05\x06" + bytes(18), "torch.save"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_its_format(contents, message, tmp_path):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(UserError, match=message):
        load_snapshot(tmp_path / "file")


def test_truncation_anywhere_is_reported(snapshot_path, tmp_path):
    rng = random.Random(0)
    for contents in (snapshot_path.read_bytes(), PICKLE.read_bytes()):
        for length in [9, len(contents) - 1, *(rng.randrange(9, len(contents)) for _ in range(10))]:
            (tmp_path / "cut").write_bytes(contents[:length])
            with pytest.raises(UserError, match="truncated"):
                load_snapshot(tmp_path / "cut")


def test_run_directory_resolves_to_newest_snapshot(tmp_path):
    with pytest.raises(UserError, match="holds no network-snapshot"):
        locate_checkpoint(tmp_path)
    for name in ("000009.pkl", "000010.safetensors", "000010_500.safetensors", "000011.txt"):
        (tmp_path / f"network-snapshot-{name}").touch()
    assert locate_checkpoint(tmp_path).name == "network-snapshot-000010_500.safetensors"


def test_snapshots_are_listed_in_numeric_order_without_other_files(tmp_path):
    stamps = ["000009", "000010", "000010_500", "999999", "1000000"]
    expected = [tmp_path / "network-snapshot-000008.pkl", *(tmp_path / format_snapshot_name(s) for s in stamps)]
    others = [tmp_path / format_snapshot_name(s) for s in ("nice", "2000000-best", "2000000_1", "2000000 copy", "")]
    for path in expected + others:
        path.touch()
    (tmp_path / format_snapshot_name("3000000")).mkdir()
    assert list_snapshots(tmp_path) == expected and locate_checkpoint(tmp_path) == expected[-1]


@pytest.mark.parametrize("vector_labels", [False, True])
def test_vector_labels_is_written_only_when_true(vector_labels, tmp_path):
    snapshot = load_snapshot(PICKLE)
    snapshot.provenance = Provenance(vector_labels=vector_labels)
    save_snapshot(snapshot, tmp_path / "model.safetensors")
    assert (b"vector_labels" in (tmp_path / "model.safetensors").read_bytes()) == vector_labels
    assert load_snapshot(tmp_path / "model.safetensors").provenance.vector_labels == vector_labels


def test_url_is_downloaded_once(server):
    shutil.copy(PICKLE, server.directory / "model.pkl")
    assert has_same_tensors(load_generator(f"{server.url}/model.pkl"), load_generator(f"{server.url}/model.pkl"))
    assert server.requests == ["/model.pkl"]


def test_published_model_loads_by_name(server, monkeypatch):
    monkeypatch.setenv("ALIASFREE_MODEL_URL", server.url)
    shutil.copy(PICKLE, server.directory / "stylegan3-r-afhqv2-512x512.pkl")
    assert has_same_tensors(load_generator("stylegan3-r-afhqv2-512x512"), load_generator(PICKLE))
    with pytest.raises(UserError, match="Did you mean the published model stylegan3-r-afhqv2-512x512"):
        locate_checkpoint("stylegan3-r-afhq-512x512")
