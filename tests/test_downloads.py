import base64
import gzip
import hashlib
import io
import pickle
import socket
import subprocess
import sys
import traceback

import pytest
import safetensors.torch
import torch

import dnnlib
import legacy
from aliasfree import load_generator
from aliasfree.checkpoints import locate_checkpoint
from aliasfree.extractors import files
from dnnlib import UserError
from dnnlib.files import get_cache_directory
from dnnlib.urls import redact_url

from support import DATA, build_environment, get_error_line

MODEL = (DATA / "stylegan3-t-64.pkl").read_bytes()
VALID = (200, {}, MODEL)
PAGE = b"\n<!-- portal -->\n<!DOCTYPE html><html>Sign in</html>"
BINARY = {"Content-Type": "application/octet-stream"}


@pytest.fixture
def serve_responses(scripted_server):
    """Serve these responses in order, repeating the last, and return the URL."""

    def set_responses(*responses):
        scripted_server.requests.clear()
        scripted_server.respond = lambda _: responses[min(len(scripted_server.requests), len(responses)) - 1]
        return f"{scripted_server.url}/model.pkl"

    return set_responses


def read_url(url):
    with dnnlib.util.open_url(url) as file:
        return file.read()


def load_through_legacy(url):
    with dnnlib.util.open_url(url) as file:
        return legacy.load_network_pkl(file)["G_ema"]


def load_through_locate(url):
    return load_generator(locate_checkpoint(url))


def serialize_torch(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


LOADERS = [load_generator, load_through_legacy, load_through_locate]


@pytest.mark.parametrize(
    "failure",
    [
        (503, {}, b""),
        (429, {"Retry-After": "not a date"}, b""),
        (200, {"Content-Length": len(MODEL)}, MODEL[:1000]),
        (200, {"Content-Length": None}, MODEL[:1000]),
        (200, {"Content-Length": None, "Transfer-Encoding": "chunked"}, b"ff\r\n\x80"),
    ],
    ids=["503", "429", "short body", "short body without length", "short chunk"],
)
def test_transient_failure_is_retried_with_backoff(failure, serve_responses, retry_delays):
    assert locate_checkpoint(serve_responses(*[failure] * 4, VALID)).read_bytes() == MODEL
    assert retry_delays == [2, 4, 8]


def test_retry_after_sets_the_delay(serve_responses, retry_delays):
    assert read_url(serve_responses((429, {"Retry-After": 37}, b""), VALID)) == MODEL and retry_delays == [37]


@pytest.mark.parametrize(
    ("response", "message", "request_count"),
    [
        ((404, {}, b""), "no such file", 1),
        ((403, {}, b""), "access is denied", 1),
        ((502, {}, b""), "unavailable.*502", 5),
        ((503, {"Retry-After": 86400}, b""), "unavailable.*503", 1),
        ((302, {"Location": "/model.pkl"}, b""), "302", 5),
    ],
)
def test_error_distinguishes_outage_from_missing_file(
    response, message, request_count, serve_responses, scripted_server
):
    with pytest.raises(UserError, match=message):
        locate_checkpoint(serve_responses(response))
    assert len(scripted_server.requests) == request_count and not list(get_cache_directory("downloads").iterdir())


def test_refused_connection_is_an_outage(scripted_server, retry_delays):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"unreachable \(Connection refused"):
            locate_checkpoint(f"http://127.0.0.1:{unlistening.getsockname()[1]}/model.pkl")
    assert retry_delays == [2, 4, 8]


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize(
    "response",
    [
        (200, BINARY, PAGE),
        (200, {"Content-Type": "text/html"}, b"<p>Quota exceeded"),
        (200, {}, b'{"error": "quota"}'),
        (200, {}, b""),
        (200, {"Content-Length": None}, MODEL[:1000]),
    ],
    ids=["page", "fragment", "json", "empty", "truncated"],
)
def test_invalid_response_is_not_cached(response, load, serve_responses):
    with pytest.raises(UserError, match=r"web page|not a checkpoint|empty|truncated"):
        load(serve_responses(response))
    assert not list(get_cache_directory("downloads").glob("[!.]*"))


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("contents", [PAGE, MODEL[:1000], MODEL], ids=["page", "truncated", "valid"])
def test_entry_of_version_0_1_is_replaced_only_if_damaged(contents, load, serve_responses, scripted_server):
    url = serve_responses(VALID)
    path = get_cache_directory("downloads") / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-model.pkl"
    path.write_bytes(contents)
    assert load(url).img_resolution == 64 and path.read_bytes() == MODEL
    assert len(scripted_server.requests) == (contents != MODEL)


@pytest.mark.parametrize(
    "contents",
    [
        b"\x80\x03cdnnlib.tflib.network\nNetwork\n.",
        b"\x80\x03K\x01Q.",
        pickle.dumps({"a": 1}),
        safetensors.torch.save({"a": torch.ones(1)}),
        serialize_torch({"a": torch.ones(1)}),
        serialize_torch({"a": torch.ones(1)}, _use_new_zipfile_serialization=False),
        gzip.compress(b"model"),
    ],
    ids=["tensorflow", "persistent id", "pickle", "safetensors", "zip", "sequential", "gzip"],
)
def test_intact_unsupported_file_is_downloaded_once(contents, serve_responses, scripted_server):
    url = serve_responses((200, {}, contents))
    for load in LOADERS:
        with pytest.raises(UserError, match="Cannot load"):
            load(url)
    assert len(scripted_server.requests) == 1


def test_valid_file_with_html_content_type_loads(serve_responses):
    assert read_url(serve_responses((200, {"Content-Type": "text/html"}, MODEL))) == MODEL


def test_truncated_extractor_weights_are_not_cached(serve_responses):
    weights = serialize_torch({"a": torch.ones(1)})
    with pytest.raises(UserError, match="truncated"):
        files.find_weights("vgg16", serve_responses((200, {}, weights[:-30])))
    assert files.find_weights("vgg16", serve_responses((200, {}, weights))).path.read_bytes() == weights


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/modèle 1.pkl?name=é b", "/mod%C3%A8le%201.pkl?name=%C3%A9%20b"),
        ("/mod%C3%A8le%201.pkl?key=a%2Fb%2B", "/mod%C3%A8le%201.pkl?key=a%2Fb%2B"),
        ("/my%20dir/modèle 1.pkl#top", "/my%20dir/mod%C3%A8le%201.pkl"),
        ("/100%.pkl", "/100%25.pkl"),
        ("/" + "模" * 200, "/" + "%E6%A8%A1" * 200),
    ],
    ids=["raw", "encoded", "mixed", "percent", "long"],
)
def test_url_is_percent_encoded_once(path, expected, serve_responses, scripted_server):
    serve_responses(VALID)
    assert read_url(scripted_server.url + path) == MODEL
    assert [request.path for request in scripted_server.requests] == [expected]


def test_proxy_and_redirect_work_and_credentials_stay_with_their_host(serve_responses, scripted_server, monkeypatch):
    monkeypatch.setenv("http_proxy", scripted_server.url)
    serve_responses((302, {"Location": "/moved"}, b""), (307, {"Location": "http://cdn.invalid/model"}, b""), VALID)
    assert read_url("http://user:p%40ss@models.invalid/model") == MODEL
    basic = f"Basic {base64.b64encode(b'user:p@ss').decode()}"
    assert [(request.path, request.headers["Authorization"]) for request in scripted_server.requests] == [
        ("http://models.invalid/model", basic),
        ("http://models.invalid/moved", basic),
        ("http://cdn.invalid/model", None),
    ]


@pytest.mark.parametrize(
    "response",
    [
        (401, {"WWW-Authenticate": 'Basic realm="x"'}, b""),
        (401, {"WWW-Authenticate": "Bearer"}, b""),
        (500, {}, b""),
        (302, {"Location": "other://host/?token=SECRET"}, b""),
        (200, {}, PAGE),
        (200, {}, pickle.dumps({})),
    ],
    ids=lambda response: str(response[0]),
)
def test_credentials_and_query_are_not_printed(response, serve_responses, caplog):
    url = serve_responses(response).replace("//", "//user:SECRET@") + "?token=SECRET"
    with pytest.raises(UserError, match=r"http://127\.0\.0\.1:\d+/model\.pkl") as raised:
        load_generator(url)
    printed = "".join(traceback.format_exception(raised.value)) + get_error_line("info", url) + caplog.text
    assert "SECRET" not in printed + str(list(get_cache_directory("downloads").iterdir()))


@pytest.mark.parametrize("url", ["http://user:SECRET/x@host.invalid/a", "s3://user:SECRET@bucket/a?SECRET", "http://"])
def test_invalid_url_error_has_no_secrets(url):
    assert "SECRET" not in get_error_line("info", url)


def test_redaction_keeps_host_port_and_path():
    assert redact_url("https://a:b@c@host:8/model@v1.pkl?key=a@b#c") == "https://host:8/model@v1.pkl"


def test_concurrent_processes_download_once(scripted_server):
    code = """if True:
        import sys, dnnlib
        from dnnlib import cache
        lock_entry = cache.lock_entry
        cache.lock_entry = lambda path: print(flush=True) or lock_entry(path)
        print(len(dnnlib.util.open_url(sys.argv[1]).read()))"""
    command = [sys.executable, "-c", code, f"{scripted_server.url}/model.pkl"]

    def respond_after_both_miss_the_cache(_):
        for process in processes:
            process.stdout.readline()
        return VALID

    scripted_server.respond = respond_after_both_miss_the_cache
    processes = [subprocess.Popen(command, env=build_environment(), stdout=subprocess.PIPE) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0] and len(scripted_server.requests) == 1
    assert [int(process.communicate()[0]) for process in processes] == [len(MODEL)] * 2
