"""The functions behind dataset-tool, export, view and cache, and the errors of the public loaders."""

import ast
import asyncio
import io
import re
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import aliasfree_cli
import legacy
from aliasfree import Snapshot, load_generator, load_snapshot, save_snapshot
from aliasfree.checkpoints import export_checkpoint
from aliasfree.data import conversion, convert_dataset, open_dataset
from aliasfree.viewer import api, serve_viewer
from dnnlib import UserError, cache
from dnnlib.files import get_cache_directory
from dnnlib.util import open_url

from support import DATA, ROOT, write_images

PICKLE = DATA / "stylegan2-64.pkl"
FLAG_FREE_SOURCES = ("aliasfree", "dnnlib", "metrics", "torch_utils", "training")


@dataclass
class CustomPath:
    """Only `__fspath__` gives the path; `str` does not."""

    path: Path

    def __fspath__(self):
        return str(self.path)


@pytest.fixture(scope="module")
def snapshot():
    return load_snapshot(PICKLE)


@pytest.mark.parametrize("name", ["set.zip", "set"])
def test_convert_dataset_replaces_only_with_overwrite(name, tmp_path):
    source, dest = CustomPath(write_images(tmp_path / "images", 4)), CustomPath(tmp_path / "new" / name)
    assert convert_dataset(source, dest, resolution=8) == dest.path
    with pytest.raises(UserError, match="`overwrite=True`"):
        convert_dataset(source, dest)
    assert open_dataset(dest).size == (8, 8)
    convert_dataset(source, dest, resolution="24x16", transform="center-crop", max_images=2, overwrite=True)
    assert (open_dataset(dest).size, len(open_dataset(dest))) == ((16, 24), 2)


def test_convert_dataset_keeps_a_file_created_during_conversion(tmp_path, monkeypatch):
    dest = tmp_path / "set.zip"
    monkeypatch.setattr(conversion, "_build_manifest", lambda *_: dest.write_text("user") and {})
    with pytest.raises(UserError, match="exists"):
        convert_dataset(write_images(tmp_path / "images", 1), dest)
    assert dest.read_text() == "user"


def test_export_checkpoint_replaces_only_with_overwrite(tmp_path):
    output = CustomPath(tmp_path / "run/network-snapshot-000001.safetensors")
    assert export_checkpoint(CustomPath(PICKLE), output) == output.path
    with pytest.raises(UserError, match="`overwrite=True`"):
        export_checkpoint(PICKLE, output, generator_only=True)
    with pytest.raises(UserError, match="is the checkpoint that is read"):
        export_checkpoint(CustomPath(tmp_path / "run"), output, generator_only=True, overwrite=True)
    assert load_snapshot(output).D is not None
    export_checkpoint(PICKLE, output, generator_only=True, overwrite=True)
    assert legacy.load_network_pkl(output).D is None and list(output.path.parent.iterdir()) == [output.path]


def test_serve_viewer_runs_inside_an_event_loop_until_interrupted(monkeypatch):
    lines, has_printed = [], threading.Event()
    monkeypatch.setattr(api, "print", lambda line, **_: (lines.append(line), has_printed.set()), raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def fetch_page():
        assert has_printed.wait(60)
        try:
            with urllib.request.urlopen(re.search(r"http\S+", lines[0])[0], timeout=60) as response:
                return response.read()
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def run_cell():
        serve_viewer(CustomPath(PICKLE), port=0, device=torch.device("cpu"))

    previous_handler, loop = signal.signal(signal.SIGINT, signal.default_int_handler), asyncio.new_event_loop()
    try:
        with ThreadPoolExecutor(1) as executor:
            page = executor.submit(fetch_page)
            loop.run_until_complete(run_cell())
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        loop.close()
    assert b"<title>aliasfree</title>" in page.result()


def test_serve_viewer_error_names_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UserError, match="another `port`"):
        serve_viewer(PICKLE, port=listener.getsockname()[1])


def test_list_and_prune_cache():
    for name in ("a", "b"):
        with cache.write_entry(get_cache_directory("downloads") / name) as temporary:
            temporary.write_bytes(bytes(1000))
    assert [(entry.kind, entry.byte_count) for entry in cache.list_cache("downloads")] == [("downloads", 1000)] * 2
    assert [cache.prune_cache(size, "downloads") for size in (None, 1500, "1kB", 0)] == [0, 1000, 0, 1000]
    assert cache.list_cache("downloads") == []


@pytest.mark.parametrize(
    "path", [None, 3, b"a.pkl", ["a.pkl"], "", "a\0.pkl", "~no-such-user/a.pkl", "x" * 300 + ".pkl", "file/a.pkl"]
)
def test_invalid_path_raises_user_error(path, snapshot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    images = write_images(tmp_path / "images", 1)
    for call in (
        load_snapshot,
        load_generator,
        open_url,
        open_dataset,
        legacy.load_network_pkl,
        lambda path: serve_viewer(path, port=0),
        lambda path: save_snapshot(snapshot, path),
        lambda path: convert_dataset(path, "set.zip"),
        lambda path: convert_dataset(images, path),
        lambda path: export_checkpoint(path, "G.pkl"),
        lambda path: export_checkpoint(PICKLE, path, generator_only=True),
    ):
        with pytest.raises(UserError):
            call(path)
    assert sorted(child.name for child in tmp_path.iterdir()) == ["file", "images"]


@pytest.mark.parametrize("name", ["missing/a.safetensors", "."])
def test_missing_file_or_directory_raises_user_error(name, snapshot, tmp_path):
    for call in (load_snapshot, open_url, legacy.load_network_pkl, lambda path: save_snapshot(snapshot, path)):
        with pytest.raises(UserError, match=re.escape(str(tmp_path))):
            call(tmp_path / name)


@pytest.mark.parametrize(
    ("function", "arguments", "invalid_values"),
    [
        (
            convert_dataset,
            ("images", "set.zip"),
            {"resolution": (8, 8), "transform": "crop", "alpha": True, "max_images": 0, "zip_encoding": 932},
        ),
        (export_checkpoint, (PICKLE, "G.pkl"), {"input": "ws", "trunc": 0.5, "overwrite": "maybe"}),
        (export_checkpoint, (PICKLE, "G.onnx"), {"input": "w", "trunc": float("nan"), "generator_only": None}),
        (export_checkpoint, (PICKLE,), {"output": "G.pt"}),
        (serve_viewer, (PICKLE,), {"port": 70_000, "device": 1.5}),
        (load_generator, (PICKLE,), {"device": None}),
        (cache.list_cache, (), {"kind": ".."}),
        (cache.prune_cache, (), {"max_size": -1, "kind": "download"}),
        (Snapshot, (), {"G_ema": torch.nn.Identity()}),
        (lambda snapshot: save_snapshot(snapshot, "G.safetensors"), (), {"snapshot": {"G_ema": None}}),
        (legacy.load_network_pkl, (), {"f": io.StringIO("text")}),
    ],
)
def test_invalid_argument_error_names_the_parameter(function, arguments, invalid_values, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in invalid_values.items():
        with pytest.raises(UserError, match=f"`{name}`"):
            function(*arguments, **{name: value})
    assert not list(tmp_path.iterdir())


def test_library_strings_name_no_flag():
    commands = aliasfree_cli.main.commands.values()
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts} | {"--"}
    paths = [ROOT / "legacy.py", *(path for source in FLAG_FREE_SOURCES for path in (ROOT / source).rglob("*.py"))]
    violations = []
    command_writers = {ROOT / "aliasfree/viewer/commands.py", ROOT / "aliasfree/sharing.py"}
    for path in set(paths) - command_writers:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                # A trailing "--" precedes an interpolated name. The trainer prints a command line.
                names = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*|(?<= )--$", node.value)) & flags
                if names and not re.fullmatch(r"--[a-z]+=", node.value):
                    violations.append(f"{path.relative_to(ROOT)}:{node.lineno}: {sorted(names)}")
    assert not violations
