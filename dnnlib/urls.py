"""Recognize URLs, and remove their secrets before they are printed or stored."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from dnnlib.errors import UserError

PathSource = str | os.PathLike[str]  # A path, or a URL or model name where a function accepts one.


def is_http_url(source: PathSource) -> bool:
    return os.fspath(source).lower().startswith(("http://", "https://"))


def redact_url(source: PathSource) -> str:
    """Remove the credentials, query and fragment of a URL. Any other `source` is returned unchanged."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+://)(.*)", os.fspath(source), re.DOTALL)
    if not match:
        return os.fspath(source)
    scheme, rest = match.groups()
    host_and_port = re.split(r"[/?#]", rest)[0].rpartition("@")[2]
    is_valid = re.fullmatch(r"(\[.*\]|[^:]*)(:[0-9]*)?", host_and_port)
    # An invalid port means that the password contains an unescaped `/`, `?` or `#`.
    rest = re.sub(r"^[^/?#]*@", "", rest) if is_valid else rest.rpartition("@")[2]
    return scheme + re.split(r"[?#]", rest)[0]


def parse_local_path(source: PathSource) -> Path:
    """Convert a path, which may start with `~`, or a `file://` URL."""
    text = os.fspath(source)
    try:
        return Path(url2pathname(urlsplit(text).path)) if text.startswith("file://") else Path(text).expanduser()
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Cannot resolve {redact_url(text)}: {str(error).rstrip('.')}. Give a full path.") from error
