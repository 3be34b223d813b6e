"""A generator family from outside the project, in snapshots, exports and the viewer."""

import sys
from importlib.util import find_spec
from typing import ClassVar

import pytest
import torch
from starlette.testclient import TestClient
from torch import nn

from aliasfree import ModuleConfig, Snapshot, load_generator, load_snapshot, register_family, save_snapshot
from aliasfree.checkpoints import container, export_checkpoint, native
from aliasfree.families import FAMILIES
from aliasfree.viewer.server import Viewer
from aliasfree.viewer.source import SnapshotSource
from dnnlib import UserError

from support import compute_error

SETTINGS = {"img_size": (8, 12), "z_dim": 4, "c_dim": 2, "backbone": "owner/name", "gains": {"a/b": 1.0, "c\\b": 2.0}}


class TiedModule(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.second.weight = self.first.weight
        self.project, self.to_rgb = nn.Linear(6, 2 * 8 * 12), nn.Conv2d(2, 3, 1)
        self.register_buffer("permutation", torch.randperm(6))
        self.register_buffer("mask", torch.rand(6) > 0.2)
        self.register_buffer("gain", torch.tensor(config.gains["c\\b"]), persistent=config.supports_meta_device)

    def forward(self, z, c):
        x = self.norm(self.second(self.first(torch.cat([z, c], 1))))[:, self.permutation] * self.mask
        return self.to_rgb(self.project(x * self.gain).unflatten(1, (2, 8, 12))).tanh()


@pytest.fixture(params=[False])
def G(request, monkeypatch):
    monkeypatch.setattr(FAMILIES, "_classes", dict(FAMILIES._classes))

    @register_family("tied")
    class TiedConfig(ModuleConfig):
        supports_meta_device: ClassVar[bool] = request.param
        backbone: str
        gains: dict[str, float]

        def build_module(self):
            return TiedModule(self)

    G = TiedConfig(**SETTINGS).build()
    G(torch.randn(4, 4), torch.eye(4, 2))  # Updates the running statistics.
    return G.eval()


@pytest.fixture
def snapshot_path(G, tmp_path):
    save_snapshot(Snapshot(G, G), path := tmp_path / "G.safetensors")
    return path


@pytest.mark.parametrize("G", [False, True], indirect=True, ids=["cpu", "meta"])
def test_snapshot_round_trip_keeps_settings_tensors_and_ties(G, snapshot_path):
    z, c = torch.randn(2, 4), torch.eye(2)
    for loaded in (load_generator(snapshot_path), load_snapshot(snapshot_path).G):
        assert loaded.config == G.config
        torch.testing.assert_close(loaded.state_dict(), G.state_dict(), rtol=0, atol=0)
        assert loaded.synthesis.module.first.weight is loaded.synthesis.module.second.weight
        assert torch.equal(loaded(z, c), G(z, c))


def test_float_values_for_an_integer_tensor_are_rejected(snapshot_path):
    header, tensors = container.read_container(snapshot_path, native.FORMAT, native.VERSION)
    tensors["G_ema.synthesis.module.permutation"] = torch.rand(6)
    container.write_container(snapshot_path, native.FORMAT, native.VERSION, header, tensors)
    with pytest.raises(UserError, match=r"permutation has the dtype torch\.float32, expected torch\.int64"):
        load_generator(snapshot_path)


def test_missing_family_is_named_and_not_imported(snapshot_path, tmp_path, monkeypatch):
    (tmp_path / "tied.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    del FAMILIES._classes["tied"]
    with pytest.raises(UserError, match=r"G\.safetensors: There is no generator family 'tied'\. Install"):
        load_generator(snapshot_path)
    assert "tied" not in sys.modules


def test_pickle_export_is_refused(snapshot_path, tmp_path):
    with pytest.raises(UserError, match="NVlabs/stylegan3 has no tied generator"):
        export_checkpoint(snapshot_path, tmp_path / "G.pkl")
    assert list(tmp_path.iterdir()) == [snapshot_path]


@pytest.mark.skipif(find_spec("onnxruntime") is None, reason="onnxruntime has no build for this Python version")
def test_onnx_graph_truncates_z_and_not_the_label(G, snapshot_path, tmp_path):
    import onnxruntime

    z, c = torch.randn(3, 4), torch.eye(2)[[0, 1, 1]]
    session = onnxruntime.InferenceSession(export_checkpoint(snapshot_path, tmp_path / "G.onnx", trunc=0.5))
    (images,) = session.run(None, {"z": z.numpy(), "c": c.numpy()})
    assert compute_error(torch.from_numpy(images), G(z / 2, c)) < 1e-5


def test_viewer_renders_images_and_feature_maps(snapshot_path):
    viewer = Viewer([SnapshotSource(snapshot_path)], torch.device("cpu"))
    client = TestClient(viewer.create_application(), "http://localhost")
    view = {"snapshot": snapshot_path.name, "latent": {"label": 1, "x": 0.5, "trunc": 0.7}, "layer": "to_rgb"}
    responses = {
        route: client.post(f"/api/{route}?token={viewer.token}", json=view)
        for route in ("model", "frame", "layer", "latent")
    }
    assert {response.status_code for response in responses.values()} == {200}
    assert responses["model"].json()["layers"] == {"to_rgb": 3}
