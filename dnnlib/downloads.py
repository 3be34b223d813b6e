"""Cached downloads, with retries. A response is kept only if it loads."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dnnlib import cache
from dnnlib.errors import FormatError, UserError
from dnnlib.files import get_cache_directory
from dnnlib.urls import redact_url

if TYPE_CHECKING:
    from urllib3.util import Retry, Url

RETRY_COUNT, BACKOFF_FACTOR = 4, 1.0  # Delays of 0, 2, 4 and 8 seconds.
MAX_RETRY_AFTER = 300  # Seconds. A server that requests a longer delay is reported as unavailable.

_WEB_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(?><\?xml.*?>\s*|<!--.*?-->\s*)*"
    rb"<(!doctype html|html|head|body|meta|title|script|div|h1|error)\b",
    re.IGNORECASE | re.DOTALL,
)


def load_url[Result](url: str, load: Callable[[Path], Result], directory: Path | None = None) -> Result:
    """Return `load(path)` for the cached copy of `url`, which stays in the cache until this process ends.

    If `load` raises `FormatError`, an earlier copy is downloaded again and a new one is deleted. `directory` replaces
    the cache's own.
    """
    from urllib3.util import Retry

    from dnnlib.transfer import MANUAL_REMEDY, PermanentError, TransientError, transfer_file

    parsed_url = _parse_url(url)
    name = re.sub(r"[^\w.-]", "_", (parsed_url.path or "").rpartition("/")[2])[-80:]
    path = (
        directory or get_cache_directory("downloads")
    ) / f"{hashlib.sha256(parsed_url.url.encode()).hexdigest()[:16]}-{name}"
    retry: Retry | None = Retry(RETRY_COUNT, backoff_factor=BACKOFF_FACTOR)
    is_complete = True

    def download_file(temporary: Path) -> None:
        nonlocal is_complete
        is_complete = transfer_file(parsed_url, temporary, f"Downloading {name}")

    def load_file(path: Path) -> Result:
        _reject_web_page(path)
        result = load(path)
        cache.retain_entry(path)
        return result

    while retry:
        try:
            return cache.load_entry(path, load_file, download_file)
        except PermanentError as error:
            reason, retry = str(error), None
        except FormatError as error:
            reason = f"the response was discarded because {error}. Check the URL, {MANUAL_REMEDY}"
            retry = None if is_complete else _wait_for_retry(retry, None)
        except TransientError as error:
            reason = f"the server is unavailable or unreachable ({error}). Check the network and retry later, "
            reason, retry = reason + MANUAL_REMEDY, _wait_for_retry(retry, error.retry_after)
    raise UserError(f"Cannot download {redact_url(url)}: {reason}.")


def _parse_url(url: str) -> "Url":
    """Percent-encode spaces and non-ASCII characters, and leave existing escapes unchanged."""
    from urllib3.util import parse_url

    with suppress(ValueError):
        if (parsed_url := parse_url(url)).host:
            return parsed_url
    raise UserError(f"{redact_url(url)} is not a valid URL. Check its host and port, and percent-encode any password.")


def _wait_for_retry(retry: "Retry", retry_after: str | None) -> "Retry | None":
    """Sleep until the next attempt and return its state, or return None if there is to be no attempt."""
    from urllib3 import HTTPResponse
    from urllib3.exceptions import InvalidHeader, MaxRetryError

    response = None
    with suppress(InvalidHeader):
        if retry_after:
            if retry.parse_retry_after(retry_after) > MAX_RETRY_AFTER:
                return None
            response = HTTPResponse(headers={"Retry-After": retry_after})
    try:
        retry = retry.increment()
    except MaxRetryError:
        return None
    retry.sleep(response)
    return retry


def _reject_web_page(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(1024)
    if not header or _WEB_PAGE.match(header):
        raise FormatError("it is a web page, not a file" if header else "it is empty")
