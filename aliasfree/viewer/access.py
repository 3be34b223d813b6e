"""Access control: a request needs the secret token, a loopback host name and the viewer's own origin.

The token is a query parameter of every request. A cookie is unsuitable: browsers send it to every port of a host,
and so to the servers of other accounts.

The token is an HMAC of a public nonce that changes at each start. A page keeps the key in memory, so it reconnects
after a restart, and never sends the key: another account's server on the same port gets only tokens that are useless.
"""

import hmac
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

NONCE_PATH = "/api/nonce"
KEY_BYTES = 32
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")  # A tunnel may have another port.
_RESPONSE_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


def load_port_key(port: int) -> bytes | None:
    """The user's key for this port, from a private file that is created on first use. None if that fails."""
    with suppress(OSError, RuntimeError):
        path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "aliasfree", "viewer-key").expanduser()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            status = os.fstat(file.fileno())
            if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
                return None
            if len(secret := file.read(KEY_BYTES)) < KEY_BYTES:
                file.seek(0)
                file.write(secret := secrets.token_bytes(KEY_BYTES))
        return hmac.digest(secret, str(port).encode(), "sha256")
    return None


def derive_token(key: bytes, nonce: str) -> str:
    return hmac.digest(key, nonce.encode(), "sha256").hex()[:48]


class AccessControl:
    """ASGI middleware that responds with 403 to an unauthorized request, and adds the security headers."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if "headers" in message:
                message = {**message, "headers": [*message["headers"], *_RESPONSE_HEADERS]}
            await send(message)

        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        reason = self._get_denial_reason(HTTPConnection(scope))
        await (PlainTextResponse(reason, 403) if reason else self.app)(scope, receive, send_with_headers)

    def _get_denial_reason(self, request: HTTPConnection) -> str | None:
        host = request.headers.get("host", "")
        origin = f"http://{host}"
        is_cross_site = request.scope["path"] != "/" and request.headers.get("sec-fetch-site") in (
            "cross-site",
            "same-site",
        )
        if not _LOOPBACK_HOST.fullmatch(host) or request.headers.get("origin", origin) != origin or is_cross_site:
            return "The viewer accepts only same-origin requests on localhost. From another machine, use an SSH tunnel."
        has_token = secrets.compare_digest(request.query_params.get("token", "").encode(), self._token)
        if not has_token and request.scope["path"] != NONCE_PATH:
            return (
                "The token is missing or wrong. Open the whole URL that `aliasfree view` printed, including "
                "?token=. The token changes at each start."
            )
        return None
