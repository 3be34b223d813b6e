import base64
import io
import json
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import torch
from starlette.testclient import TestClient

from aliasfree import load_snapshot, save_snapshot
from aliasfree.checkpoints import Provenance
from aliasfree.synthesizer import Synthesizer
from aliasfree.viewer.access import load_port_key
from aliasfree.viewer.renderer import Renderer
from aliasfree.viewer.server import STATIC_DIRECTORY, Viewer
from aliasfree.viewer.source import SnapshotSource

from support import DATA, get_error_line, read_pixels
from viewer_support import FIRST, MARKUP, SECOND, run_copied_command, write_viewer_run


@pytest.fixture
def run(tmp_path):
    return write_viewer_run(tmp_path / MARKUP)


def create_client(viewer, url="http://localhost:1234"):
    """A client that adds the token to each request."""

    def add_token(request):
        request.url = request.url.copy_add_param("token", viewer.token)
        return request

    client = TestClient(viewer.create_application(), url)
    client.auth = add_token
    return client


def open_client(*sources, **options):
    return create_client(Viewer([SnapshotSource(str(source)) for source in sources], torch.device("cpu"), **options))


def decode_image(url):
    return read_pixels(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"latent": {"x": -0.3, "y": 1.6, "label": 1}},
        {"latent": {"mixed_styles": [0, 5], "edits": [[2, 1.5, None], [0, -1, [1, 2]]], "anchor": True, "label": 2}},
        {"canvas": [2.25, 0.5], "blend": {"source": 1, "snapshot": "tuned.safetensors", "weight": 0.8, "depth": 3}},
    ],
)
@pytest.mark.parametrize("class_names", [("2", MARKUP, "0"), ("1", "1", " ")])
def test_printed_command_reproduces_the_image(run, tmp_path, changes, class_names):
    snapshot = load_snapshot(run)
    snapshot.provenance = Provenance(class_names=class_names)
    save_snapshot(snapshot, run / FIRST)
    snapshot.G_ema.synthesis.layers[4].weight.mul_(-1)
    save_snapshot(snapshot, tuned := tmp_path / "tuned.safetensors")
    view = {"snapshot": FIRST, "transform": {"x": -0.1, "angle": 20}} | changes
    view["latent"] = {"seed": 7, "trunc": 0.6} | changes.get("latent", {})
    frame = (client := open_client(run, tuned)).post("/api/frame", json=view).json()
    assert abs(run_copied_command(frame["command"], tmp_path) - decode_image(frame["image"])).max() <= 1
    for key in view.keys() - {"snapshot"}:
        other = client.post("/api/frame", json={name: view[name] for name in view if name != key}).json()
        assert other["image"] != frame["image"] and other["stem"] != frame["stem"]


def test_directions_come_from_a_file(run, tmp_path):
    np.save(path := tmp_path / "d.npy", np.ones((2, load_snapshot(run).G_ema.w_dim)))
    client, view = open_client(run, directions=str(path)), {"snapshot": FIRST, "latent": {"edits": [[1, 1, None]]}}
    assert client.post("/api/model", json=view).json()["directions"] == 2
    frame = client.post("/api/frame", json=view).json()
    assert abs(run_copied_command(frame["command"], tmp_path) - decode_image(frame["image"])).max() <= 1


def test_video_passes_through_the_keyframes(run):
    client, view = open_client(run), {"snapshot": FIRST, "canvas": [2, 1], "keyframe_seconds": 0.1}
    poses = [{"latent": {"seed": 1}}, {"latent": {"seed": 2, "label": 1}, "transform": {"angle": 30}}]
    with av.open(io.BytesIO(client.post("/api/video", json=view | {"keyframes": poses}).content)) as container:
        frames = [frame.to_ndarray(format="rgb24")[..., 0] for frame in container.decode()]
    for frame, pose in zip(frames[::3], poses, strict=True):
        assert abs(frame - decode_image(client.post("/api/frame", json=view | pose).json()["image"])).mean() < 3
    assert "two keyframes" in client.post("/api/video", json=view).json()["error"]


def test_key_is_private_and_belongs_to_one_port(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert load_port_key(1) == load_port_key(1) != load_port_key(2)
    path = tmp_path / "aliasfree/viewer-key"
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    assert load_port_key(1) is None


def test_label_vector_gives_the_image_of_gen_images(run, tmp_path):
    snapshot = load_snapshot(run)
    snapshot.provenance = Provenance(vector_labels=True)
    save_snapshot(snapshot, run / SECOND)
    client = open_client(run)

    def get_frame(vector):
        return client.post("/api/frame", json={"snapshot": SECOND, "latent": {"label_vector": vector}}).json()

    assert client.post("/api/model", json={"snapshot": SECOND}).json()["vector_length"] == 3
    frame = get_frame("-0.5, 2, 0.25")
    assert "--class=-0.5,2.0,0.25" in frame["command"] and frame["image"] != get_frame(None)["image"]
    assert abs(run_copied_command(frame["command"], tmp_path) - decode_image(frame["image"])).max() <= 1
    assert "has length 2" in get_frame("1,2")["error"] and "out of range" in get_frame("1,2,nan")["error"]


def test_r_has_higher_rotation_psnr_than_t():
    def measure_psnr(name, **transform):
        view = {"snapshot": f"{name}.pkl", "transform": transform}
        return open_client(DATA / f"{name}.pkl").post("/api/error", json=view).json()["psnr"]

    assert (
        measure_psnr("stylegan3-r-64", angle=30, x=0.1, y=-0.05)
        > measure_psnr("stylegan3-t-64", angle=30, x=0.1, y=-0.05) + 10
    )
    assert measure_psnr("stylegan3-t-64", x=0.107) > 40 and measure_psnr("stylegan3-t-64", x=1) is None


def test_stylegan2_feature_maps_are_rendered():
    client, view = open_client(DATA / "stylegan2-64.pkl"), {"snapshot": "stylegan2-64.pkl"}
    assert client.post("/api/model", json=view).json()["layers"]["b16.conv0"] == 12
    panels = client.post("/api/layer", json=view | {"layer": "b16.conv0", "channel": 8}).json()
    maps, spectrum = decode_image(panels["maps"]), decode_image(panels["spectrum"])
    assert maps.shape == (48, 48) and maps[16:32, :16].std() > 9 and not maps[32:].any()
    assert spectrum[6:11, 6:11].mean() > spectrum[0].mean()


def test_run_is_listed_with_its_curves(run):
    client = open_client(run)
    shutil.copy(run / FIRST, run / SECOND)
    listing = client.get("/api/sources").json()["sources"][0]
    assert [snapshot["kimg"] for snapshot in listing["snapshots"]] == [4, 8.5]
    assert listing["curves"] == {
        "Loss/D/loss": [[1, 1], [2, 0.5], [4, 0.25]],
        "fid50k (non-standard, 8 samples)": [[4, 9.5]],
    }


def test_only_the_source_snapshots_are_opened(run):
    shutil.copy(run / FIRST, run / SECOND)
    client = open_client(run / FIRST)
    for name in (SECOND, f"../{MARKUP}/{FIRST}", str(run / SECOND), "stats.jsonl"):
        assert client.post("/api/frame", json={"snapshot": name}).status_code == 400
    assert (
        client.get("/%2e%2e/server.py").status_code == 404
        and client.get("/api/sources").json()["sources"][0]["curves"] == {}
    )
    for body in ("[", "[]", json.dumps({"snapshot": FIRST, "latent": {"label": 3}}), '{"snapshot": 1e999}'):
        assert "error" in client.post("/api/frame", content=body).json()
    assert client.post("/api/frame", content=" " * 300_000).status_code == 413


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example"},
        {"host": "localhost.evil.example:1234"},
        {"origin": "http://localhost:9"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_cross_origin_request_is_denied(run, headers):
    client = open_client(run)
    assert client.get("/api/sources", headers=headers).status_code == 403
    assert client.post("/api/frame", headers=headers, json={"snapshot": FIRST}).status_code == 403
    assert (
        "default-src 'self'"
        in client.get("/", headers={"origin": "http://localhost:1234"}).headers["content-security-policy"]
    )


def test_every_route_needs_the_token(run):
    viewer, other = (Viewer([SnapshotSource(str(run))], torch.device("cpu")) for _ in range(2))
    client = TestClient(viewer.create_application(), "http://localhost:1234")
    files = ["/", "/api/sources", *(f"/{path.name}" for path in STATIC_DIRECTORY.iterdir())]
    routes = [f"/api/{name}" for name in ("model", "frame", "error", "layer", "latent", "video")]
    view = {"snapshot": FIRST, "layer": load_snapshot(run).G_ema.synthesis.layer_names[0]}
    view |= {"keyframes": [{}, {}], "keyframe_seconds": 0.1}
    for method, path in [*(("GET", path) for path in files), *(("POST", path) for path in routes)]:
        for query in ({}, *({"token": token} for token in ("", "é", viewer.token[:-1], other.token))):
            response = client.request(method, path, params=query, json=view)
            assert response.status_code == 403 and "Open the whole URL" in response.text
            assert viewer.token not in f"{response.text}{response.headers}"
        response = client.request(method, path, params={"token": viewer.token}, json=view)
        assert response.status_code == 200 and response.headers["referrer-policy"] == "no-referrer"
    assert client.get("/absent").status_code == 403 and len(viewer.token) == 48


def test_identical_images_have_the_maximum_psnr(run, monkeypatch):
    monkeypatch.setattr(Renderer, "_render_tensor", lambda *_: torch.zeros(1, 1, 32, 32))
    assert open_client(run).post("/api/error", json={"snapshot": FIRST}).json()["psnr"] == 200


def test_non_finite_images_are_an_error(run, monkeypatch):
    client = open_client(run)
    monkeypatch.setattr(Synthesizer, "__call__", lambda *_: torch.full((1, 1, 32, 32), torch.nan))
    for route in ("frame", "error"):
        response = client.post(f"/api/{route}", json={"snapshot": FIRST, "latent": {"seed": 1}})
        assert response.status_code == 400 and "NaN or infinite" in response.json()["error"]


def test_curves_hold_only_finite_and_comparable_results(run):
    values = [(9, {}), (float("inf"), {}), (float("nan"), {}), (10**400, {}), (7, {"preprocessing": 2})]
    records = [{"results": {"fid50k": value}, "snapshot_pkl": FIRST} | setting for value, setting in values]
    (run / "metric-fid50k.jsonl").write_text("\n".join(map(json.dumps, records)))
    curves = open_client(run).get("/api/sources").json()["sources"][0]["curves"]
    assert (curves["fid50k"], curves["fid50k, setting 2"]) == ([[4, 9]], [[4, 7]])


def test_stale_requests_are_dropped(run, monkeypatch):
    viewer, release, rendered = Viewer([SnapshotSource(str(run))], torch.device("cpu")), threading.Event(), []
    monkeypatch.setattr(
        Renderer, "render_image", lambda *call, render=Renderer.render_image: rendered.append(call[1]) or render(*call)
    )
    viewer._worker.submit(release.wait, 60)
    with create_client(viewer) as client, ThreadPoolExecutor(4) as pool:
        responses = []
        for seed, page in enumerate("aaba"):
            responses.append(
                pool.submit(client.post, f"/api/frame?page={page}", json={"snapshot": FIRST, "latent": {"seed": seed}})
            )
            while viewer._worker._work_queue.qsize() <= seed and not responses[-1].done():
                time.sleep(0.01)
        release.set()
        assert [response.result().status_code for response in responses] == [204, 204, 200, 200]
    assert [view.latent.seed for view in rendered] == [2, 3]


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs the viewer extra. To get it, run: pip install uvicorn" in get_error_line(
        "view", DATA / "stylegan2-64.pkl"
    )


def test_missing_checkpoint_is_rejected():
    assert "does not exist" in get_error_line("view", "absent.pkl", "--port=0")
