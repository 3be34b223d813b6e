"""The names of `dnnlib.util` that scripts written for StyleGAN3 use."""

import io
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dnnlib.downloads import load_url
from dnnlib.errors import UserError
from dnnlib.files import get_cache_root
from dnnlib.urls import PathSource, is_http_url, parse_local_path
from dnnlib.validation import validate_arguments


class EasyDict(dict[str, Any]):
    """A dictionary whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    __setattr__ = dict.__setitem__
    __delattr__ = dict.__delitem__


class DownloadedFile(io.BufferedReader):
    """The cached copy of `url`. A reader that finds it damaged can pass `url` to `load_url` to replace it."""

    def __init__(self, path: Path, url: str) -> None:
        super().__init__(io.FileIO(str(path)))
        self.url = url


@validate_arguments
def open_url(
    url: PathSource,
    cache_dir: str | Path | None = None,
    num_attempts: int = 10,
    verbose: bool = True,
    return_filename: bool = False,
    cache: bool = True,
) -> Any:
    """Open a path or URL for binary reading, or return its local name. A URL is downloaded once, if `cache` is set.

    `num_attempts` and `verbose` have no effect: all downloads share one retry policy and one progress display.
    """
    if not is_http_url(url):
        return str(parse_local_path(url)) if return_filename else parse_local_path(url).open("rb")
    if not cache:
        if return_filename:
            raise UserError("`return_filename` needs a cached file. Omit `cache=False`.")
        with tempfile.TemporaryDirectory() as temporary:
            return io.BytesIO(load_url(str(url), Path.read_bytes, Path(temporary)))
    if directory := parse_local_path(cache_dir) if cache_dir else None:
        directory.mkdir(parents=True, exist_ok=True)
    return load_url(str(url), lambda path: str(path) if return_filename else DownloadedFile(path, str(url)), directory)


def is_url(obj: Any, allow_file_urls: bool = False) -> bool:
    """Whether `obj` is a URL whose host name has a dot."""
    with suppress(ValueError):
        if isinstance(obj, str) and "://" in obj:
            parts = urlsplit(obj)
            return (allow_file_urls and parts.scheme == "file") or bool(parts.scheme and "." in parts.netloc)
    return False


def format_time(seconds: float) -> str:
    """Such as `5s`, `1m 05s` or `2d 03h 04m`: at most three units, from the largest that is not zero."""
    total = round(seconds)
    units = [(total // 86400, "d"), (total // 3600 % 24, "h"), (total // 60 % 60, "m"), (total % 60, "s")]
    first = next((index for index, (count, _) in enumerate(units) if count), 3)
    return " ".join(
        f"{count:0{2 if index else 1}d}{unit}" for index, (count, unit) in enumerate(units[first : first + 3])
    )


def make_cache_dir_path(*paths: str) -> str:
    """A path in the cache, which its size limit does not cover."""
    return str(get_cache_root().joinpath("scripts", *paths))
