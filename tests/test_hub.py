"""The Hub's own client, against a loopback server."""

import hashlib
import json
import selectors
import socket
import time
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from aliasfree import load
from aliasfree.checkpoints import locate_checkpoint
from aliasfree.extractors import files
from dnnlib import UserError, hub

from support import DATA

COMMIT = "c" * 40
WEIGHTS = safetensors.torch.save({"weight": torch.ones(1)})
INDEX = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}


@pytest.fixture
def fake_hub(scripted_server, tmp_path, monkeypatch):
    """Serves `files` for any repository. A name in `corrupted` is served with other bytes than its ETag states."""
    state = SimpleNamespace(corrupted={}, failure=None, requests=scripted_server.requests)
    state.files = {
        "model_index.json": json.dumps(INDEX).encode(),
        "scheduler_config.json": b"{}",
        "config.json": b"{ }",
    }
    state.files |= {"diffusion_pytorch_model.safetensors": WEIGHTS, files.HUB_FILE: WEIGHTS}

    def respond(request):
        if state.failure or "/resolve/" not in request.path:
            return state.failure or (404, {}, b"")
        revision, _, name = request.path.partition("/resolve/")[2].partition("/")
        headers = {"X-Repo-Commit": revision if len(revision) == 40 else COMMIT}
        if name not in state.files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        etag = hashlib.new("sha1" if name.endswith(".json") else "sha256", state.files[name]).hexdigest()
        return 200, headers | {"ETag": etag}, state.corrupted.get(name, state.files[name])

    scripted_server.respond = respond
    template = scripted_server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", scripted_server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.chdir(tmp_path)
    return state


def list_revisions(fake_hub):
    """The revision in each request for a file other than the index."""
    paths = [request.path for request in fake_hub.requests if not request.path.endswith("model_index.json")]
    return {path.split("/")[4] for path in paths if "/resolve/" in path}


def test_download_clamps_timeouts_to_selector_range(fake_hub, tmp_path, monkeypatch):
    def download_with_selector(repository, filename, **_):
        with selectors.DefaultSelector() as selector, socket.socket(type=socket.SOCK_DGRAM) as writable:
            selector.register(writable, selectors.EVENT_WRITE)
            assert selector.select(constants.HF_HUB_ETAG_TIMEOUT) and selector.select(constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return str(tmp_path / filename)

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 10**9)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_with_selector)
    assert hub.load_file(hub.Repository("owner/model", "main"), "weights", str) == str(tmp_path / "weights")


@pytest.mark.parametrize("source", ["runs/00000-typo", "out/model", "timm/private-weights"])
def test_mistyped_path_is_not_sent_to_the_hub(source, fake_hub):
    for resolve in (locate_checkpoint, lambda source: files.find_weights("vgg16", source)):
        with pytest.raises(UserError, match=f"does not exist.*write hf://{source}"):
            resolve(source)
    assert fake_hub.requests == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("hf://owner/model", COMMIT),
        (f"hf://owner/model@{'d' * 40}", "d" * 40),
        ("google/ddpm-cifar10-32", hub.PINNED_COMMITS["google/ddpm-cifar10-32"]),
        ("hf://google/ddpm-cifar10-32", hub.PINNED_COMMITS["google/ddpm-cifar10-32"]),
        ("hf://google/ddpm-cifar10-32@main", COMMIT),
    ],
)
def test_all_files_come_from_one_commit(source, expected, fake_hub):
    assert locate_checkpoint(source).name == expected and list_revisions(fake_hub) == {expected}


@pytest.mark.parametrize(
    ("kind", "source"), [("vgg16", None), ("dinov2", None), ("dinov2", "small"), ("dinov2", "base")]
)
def test_named_extractor_is_pinned_and_hash_checked(kind, source, fake_hub, tmp_path):
    with pytest.raises(UserError, match="wrong SHA-256"):
        files.find_weights(kind, source)
    (revision,) = list_revisions(fake_hub)
    assert revision in hub.PINNED_COMMITS.values() and not list(tmp_path.glob("hub/*/blobs/*"))


def test_cached_model_loads_by_bare_name_without_requests_and_during_outage(fake_hub):
    directory = locate_checkpoint("hf://owner/model")
    fake_hub.requests.clear()
    fake_hub.failure = (503, {}, b"")
    assert locate_checkpoint("owner/model") == directory and fake_hub.requests == []
    assert locate_checkpoint("hf://owner/model") == directory


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((503, {}, b""), r"unavailable or unreachable \(HTTP 503"),
        ((401, {"X-Error-Code": "RepoNotFound"}, b""), "does not exist, or is private"),
        ((404, {"X-Error-Code": "RevisionNotFound"}, b""), "no revision main"),
        ((404, {}, b""), "has no model owner/model"),
    ],
)
def test_error_distinguishes_outage_from_missing_model(response, message, fake_hub):
    fake_hub.failure = response
    for resolve in (locate_checkpoint, lambda source: files.find_weights("vgg16", source)):
        with pytest.raises(UserError, match=message):
            resolve("hf://owner/model")


def test_offline_error_names_the_variable(fake_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        locate_checkpoint("hf://owner/model")


@pytest.mark.parametrize(
    ("name", "message"),
    [("diffusion_pytorch_model.safetensors", "wrong SHA-256"), ("config.json", "not a JSON object")],
)
def test_corrupted_response_is_not_cached(name, message, fake_hub):
    fake_hub.corrupted[name] = fake_hub.files[name][:-1] + b"!"
    with pytest.raises(UserError, match=message):
        locate_checkpoint("hf://owner/model")
    fake_hub.corrupted.clear()
    assert (locate_checkpoint("hf://owner/model") / name).read_bytes() == fake_hub.files[name]


def test_truncated_cached_file_is_downloaded_again(fake_hub):
    path = locate_checkpoint("hf://owner/model") / "diffusion_pytorch_model.safetensors"
    path.write_bytes(WEIGHTS[:-1])
    assert locate_checkpoint("hf://owner/model") == path.parent and path.read_bytes() == WEIGHTS


def test_unsupported_pipeline_error_names_component_before_weights_are_downloaded(fake_hub):
    fake_hub.files["model_index.json"] = b'{"vqvae": ["diffusers", "VQModel"]}'
    with pytest.raises(UserError, match="VQModel"):
        locate_checkpoint("hf://owner/model")
    assert list_revisions(fake_hub) == set()


@pytest.mark.parametrize("source", ["hf://model", "hf://a/b/c", "hf://a/b@", "hf://a/b@../../x", "hf://a/b--c"])
def test_invalid_name_error_shows_the_form(source, fake_hub):
    with pytest.raises(UserError, match="hf://owner/name"):
        locate_checkpoint(source)
    assert fake_hub.requests == []


def test_snapshot_is_loaded_from_a_repository_and_then_offline(fake_hub, monkeypatch):
    fake_hub.files = {"network.safetensors": next((DATA / "format-2/runs").glob("*/network-*")).read_bytes()}
    assert load("hf://owner/model", "cpu").derive_provenance().ancestors == ("hf://owner/model",)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_checkpoint("hf://owner/model").read_bytes() == fake_hub.files["network.safetensors"]
