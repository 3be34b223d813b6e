import fcntl
import os
import subprocess
import sys
from datetime import datetime

import pytest

from dnnlib import UserError, cache
from dnnlib.cache_entries import MARKER, Lease, get_sidecar_path
from dnnlib.files import get_cache_directory
from torch_utils.ops.runtime.cache import get_cached_build

from support import build_environment, get_error_line, run_command

HOLD_ENTRIES = """
import sys
from dnnlib import cache
from dnnlib.files import atomic_path, get_cache_directory
cache.retain_entry(get_cache_directory("datasets") / "training.zip")
cache.retain_entry(converted := get_cache_directory("datasets") / "converting.zip")
with atomic_path(converted) as first, cache.write_entry(get_cache_directory("features") / "partial") as second:
    for path in (first, second, second.with_name(".tmpOfALibrary")):
        path.write_bytes(bytes(1000))
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def root(cache_directory, tmp_path, monkeypatch):
    """A cache that does not share its kernels."""
    monkeypatch.setenv("ALIASFREE_CACHE", str(tmp_path))
    return tmp_path


def add_entry(kind, name, last_used=None):
    with cache.write_entry(path := get_cache_directory(kind) / name) as temporary:
        temporary.write_bytes(bytes(1000))
    if last_used is not None:
        os.utime(get_sidecar_path(path, MARKER), (last_used, last_used))
    return path


def list_names(root, pattern="*/[!.]*"):
    return sorted(path.name for path in root.glob(pattern))


def test_write_evicts_least_recently_used_entries_of_any_kind(root, monkeypatch):
    monkeypatch.setenv("ALIASFREE_CACHE_LIMIT", "3kB")
    reused = add_entry("datasets", "a", last_used=1)
    add_entry("features", "b", last_used=3)
    add_entry("downloads", "c", last_used=2)
    Lease(reused).release()
    add_entry("kernels", "d")
    assert list_names(root) == ["a", "b", "d"]


def test_new_entry_may_exceed_the_limit(root, monkeypatch):
    monkeypatch.setenv("ALIASFREE_CACHE_LIMIT", "0")
    add_entry("datasets", "a")
    add_entry("datasets", "b")
    assert list_names(root) == ["b"]


def test_prune_keeps_leased_entries_and_deletes_stale_temporaries(root):
    add_entry("datasets", "training.zip", last_used=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_ENTRIES], env=build_environment(), **pipes) as process:
        process.stdout.readline()
        before = list_names(root, "**/*")
        assert "in use" in run_command("cache", "--prune", "--max-size=0").stdout and list_names(root, "**/*") == before
        process.kill()
    assert "4.0 kB, with a limit of 50.0 GB" in run_command("cache").stdout
    assert "Freed 3.0 kB" in run_command("cache", "--prune").stdout
    assert list_names(root, "*/*") == [".training.zip.aliasfree", "training.zip"]
    assert cache.evict_entries(0) == 1000 and list_names(root, "*/*") == []


def test_prune_never_deletes_a_users_files(root):
    names = ["photo.png", f"datasets/{'a' * 32}.zip", "datasets/a.bak", "datasets/.b.0123abcd.tmp", "downloads/x/y.pkl"]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(bytes(100))
    add_entry("datasets", "a")
    assert "200 bytes of other files" in run_command("cache", "--prune", "--max-size=0").stdout
    assert {path for path in root.rglob("*") if path.is_file()} == {root / name for name in names}


def test_nothing_is_deleted_on_a_file_system_without_locks(monkeypatch):
    def raise_unsupported(*_):
        raise OSError("locks are unsupported")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    path = add_entry("datasets", "a")
    assert cache.evict_entries(0) == 0 and path.exists()


def test_command_lists_kinds_and_prunes_one(root):
    for name, day in (("a", 1), ("b", 2)):
        add_entry("downloads", name, datetime(2020, 3, day, 4, 5).timestamp())
    add_entry("features", "c")
    assert "downloads 2 2.0 kB 2020-03-02 04:05" in " ".join(run_command("cache").stdout.split())
    assert "a 1 1.0 kB 2020-03-01 04:05" in " ".join(run_command("cache", "--kind=downloads").stdout.split())
    run_command("cache", "--prune", "--kind=downloads", "--max-size=1kB")
    assert list_names(root) == ["b", "c"]
    assert "only with --prune" in get_error_line("cache", "--max-size=0")


@pytest.mark.parametrize(("text", "expected"), [("0", 0), ("20GB", 20 * 10**9), ("1.5 kib", 1536)])
def test_size_is_parsed(text, expected):
    assert cache.parse_size(text, "size") == expected


@pytest.mark.parametrize("text", ["50", "-1GB", "lots", "1.2.3GB", "1e999GB"])
def test_invalid_limit_error_names_the_variable(text, root, monkeypatch):
    monkeypatch.setenv("ALIASFREE_CACHE_LIMIT", text)
    with pytest.raises(UserError, match="ALIASFREE_CACHE_LIMIT"):
        add_entry("features", "a")
    assert list_names(root, "*/*") == []


@pytest.mark.parametrize("suffix", [".so", ".cubin"])
@pytest.mark.parametrize("contents", [b"", b"machine", b"machine c0de", b"machine code"])
def test_kernel_is_rebuilt_only_if_damaged(suffix, contents):
    directories = []

    def build_kernel(directory):
        directories.append(directory)
        return b"machine code"

    get_cached_build("recipe", suffix, build_kernel).write_bytes(contents)
    assert get_cached_build("recipe", suffix, build_kernel).read_bytes() == b"machine code"
    assert len(directories) == 1 + (contents != b"machine code") and not directories[0].exists()
