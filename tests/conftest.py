import os
import time
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import Phase, settings

from dnnlib import hub
from dnnlib.files import get_cache_directory
from torch_utils import devices

from support import write_images, write_preset

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, phases=[Phase.generate]
)
settings.load_profile("seeded")

hub.clamp_timeouts()  # timm and diffusers, as references, download without dnnlib.hub.

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has about one core, for itself and for what it starts.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def shrink_grids(request, monkeypatch):
    """Grids of 12 images instead of 384, which would take a third of a tiny run's time."""
    if "default_grids" not in request.keywords:
        monkeypatch.setattr("aliasfree.families.base.PREVIEW_SIZE", (1, 1))


def create_cache(tmp_path_factory, monkeypatch):
    """Point ALIASFREE_CACHE, which subprocesses inherit, to a new directory that shares only the built kernels."""
    directory = tmp_path_factory.mktemp("cache")
    (directory / "kernels").symlink_to(get_cache_directory("kernels").resolve())
    monkeypatch.setenv("ALIASFREE_CACHE", str(directory))
    monkeypatch.setenv("XDG_STATE_HOME", str(directory.with_name("state")))  # Has the viewer's key.
    return directory


@pytest.fixture(scope="session", autouse=True)
def session_cache_directory(tmp_path_factory):
    """The cache of module- and session-scoped fixtures."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield create_cache(tmp_path_factory, monkeypatch)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """The root of this test's cache, which is empty except for built kernels."""
    return create_cache(tmp_path_factory, monkeypatch)


@pytest.fixture
def caches(cache_directory, tmp_path_factory):
    """One directory that receives this test's converted data sets and cached features."""
    directory = tmp_path_factory.mktemp("entries")
    for kind in ("datasets", "features"):
        (cache_directory / kind).symlink_to(directory)
    return directory


def set_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture
def two_threads():
    yield from set_thread_count(2)


@pytest.fixture(scope="session")
def inception(tmp_path_factory):
    """A file of random weights for the FID network, whose real ones are not on the Hub."""
    from torch_fidelity import FeatureExtractorInceptionV3

    with mock.patch("torch.load"), mock.patch.object(torch.nn.Module, "load_state_dict"):
        tensors = FeatureExtractorInceptionV3("", ["2048"], feature_extractor_weights_path="").state_dict()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith(("conv.weight", "fc.weight")):
            torch.nn.init.kaiming_normal_(tensor, generator=generator)
        elif name.endswith(("bn.bias", "bn.running_mean")):
            tensor.normal_(0, 0.05, generator=generator)
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(tensors, path)
    return path


@pytest.fixture(params=["fused", "accelerator", "portable"])
def path(request, monkeypatch):
    """Runs a test on the kernels, again with a GPU's layouts and algorithms, and on the portable path."""
    monkeypatch.setattr(devices, "is_accelerator", lambda device: request.param == "accelerator")
    monkeypatch.setenv("ALIASFREE_PORTABLE", str(int(request.param == "portable")))
    return request.param


@pytest.fixture
def retry_delays(monkeypatch):
    """The delays between download attempts, which are recorded instead of slept."""
    delays = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=delays.append, time=time.time))
    return delays


@pytest.fixture
def scripted_server(monkeypatch, retry_delays):
    """A loopback server. `respond(request)` returns the status, headers and body, and `requests` records each one."""
    state = SimpleNamespace(requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self)
            status, headers, body = state.respond(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        Thread(target=httpd.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{httpd.server_port}"
        yield state
        httpd.shutdown()


@pytest.fixture
def server(tmp_path, monkeypatch, retry_delays):
    """Serves `server.directory` on loopback at `server.url`, and records the requested paths."""
    directory, requests = tmp_path / "served", []
    directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "downloads").symlink_to(get_cache_directory("downloads"))
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as httpd:
        Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield SimpleNamespace(directory=directory, url=f"http://127.0.0.1:{httpd.server_port}", requests=requests)
        httpd.shutdown()


@pytest.fixture
def train(tmp_path):
    """The start of a command line that trains on `tmp_path/pics`, into `tmp_path/runs`."""
    return ["train", write_preset(tmp_path), f"--data={write_images(tmp_path / 'pics')}", f"--outdir={tmp_path}/runs"]


@pytest.fixture
def one_thread():
    """As in the processes that `launch` starts, since rounding depends on the number of threads."""
    yield from set_thread_count(1)
