"""One HTTP request whose body is written to a file, and the classification of its failures."""

import re
import ssl
from http.client import HTTPException, HTTPResponse, IncompleteRead, responses
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import unquote
from urllib.request import HTTPBasicAuthHandler, HTTPPasswordMgrWithPriorAuth, build_opener

from urllib3.util import Url

from dnnlib.console import show_progress

TIMEOUT = 60  # Seconds, for connecting and for each read.
MAX_BYTES = 32 << 30
TRANSIENT_STATUSES = frozenset({408, 425, 429, *range(500, 600)}) - {501, 505}
MANUAL_REMEDY = "or download the file yourself and give its path"


class PermanentError(Exception):
    """Repeating the request cannot succeed. The message is a cause and a remedy, without the URL."""


class TransientError(Exception):
    """Repeating the request may succeed. The message is a cause, without the URL."""

    def __init__(self, cause: str, retry_after: str | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def transfer_file(url: Url, path: Path, label: str) -> bool:
    """Write the body of `url` to `path`. Return whether the protocol confirmed that the body is complete."""
    with _open_response(url) as response, path.open("wb") as file:
        expected_bytes, is_html = response.length, response.headers.get_content_type() == "text/html"
        with show_progress(label, expected_bytes) as advance:
            while chunk := _read_chunk(response):
                if is_html and not file.tell() and re.fullmatch(rb"\s*<[^\0]*", chunk):
                    raise PermanentError(f"the URL leads to a web page, not a file. Use a direct link, {MANUAL_REMEDY}")
                advance(file.write(chunk))
                if max(file.tell(), expected_bytes or 0) > MAX_BYTES:
                    raise PermanentError(f"the file is larger than the limit of {MAX_BYTES >> 30} GiB. Check the URL")
        if expected_bytes is not None and file.tell() != expected_bytes:
            raise TransientError(f"the connection closed after {file.tell()} of {expected_bytes} bytes")
        return expected_bytes is not None or response.chunked


def _open_response(url: Url) -> HTTPResponse:
    """urllib follows redirects, and uses the system's proxies and certificates. Credentials stay with their host."""
    handlers = []
    if url.auth:
        user, _, password = url.auth.partition(":")
        passwords, origin = HTTPPasswordMgrWithPriorAuth(), f"{url.scheme}://{url.netloc}/"
        passwords.add_password(None, origin, unquote(user), unquote(password), is_authenticated=True)
        handlers.append(HTTPBasicAuthHandler(passwords))
    try:
        return build_opener(*handlers).open(url._replace(auth=None, fragment=None).url, timeout=TIMEOUT)
    except HTTPError as error:
        with error:
            raise _classify_status(error.code, error.headers.get("Retry-After")) from None
    except (OSError, HTTPException) as error:
        raise _classify_network_error(error) from None
    except ValueError:  # Its message may contain the query.
        raise PermanentError(
            f"the URL, a redirect or the authentication is invalid. Check it, {MANUAL_REMEDY}"
        ) from None


def _read_chunk(response: HTTPResponse) -> bytes:
    try:
        return response.read(1 << 20)
    except (OSError, HTTPException) as error:
        raise _classify_network_error(error) from None


def _classify_status(status: int, retry_after: str | None) -> Exception:
    description = f"HTTP {status} {responses.get(status, '')}".strip()
    if status in TRANSIENT_STATUSES:
        return TransientError(description, retry_after)
    if status in (404, 410):
        return PermanentError(f"the server has no such file ({description}). Check the URL")
    if status in (401, 403, 407):
        return PermanentError(f"access is denied ({description}). Check the credentials, {MANUAL_REMEDY}")
    return PermanentError(f"the server returned {description}. Check the URL, {MANUAL_REMEDY}")


def _classify_network_error(error: Exception) -> Exception:
    cause = error.reason if isinstance(error, URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return PermanentError(
            f"the certificate is invalid ({cause.verify_message}). Set SSL_CERT_FILE, {MANUAL_REMEDY}"
        )
    if isinstance(cause, IncompleteRead):
        return TransientError("the connection closed before the last chunk")
    # The message of an HTTPException may contain the query.
    return TransientError(
        re.sub(r"\[Errno -?\d+\] ", "", str(cause)) if isinstance(cause, OSError) else "invalid response"
    )
