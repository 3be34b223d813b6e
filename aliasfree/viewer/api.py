"""The viewer from Python. `aliasfree view` is a thin layer over it."""

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

import torch
from pydantic import Field

from aliasfree.defaults import DEFAULT_VIEWER_PORT, MAX_PORT
from aliasfree.parameters import DIRECTION_METHODS, UNCHECKED, Location, parse_path
from aliasfree.viewer.source import SnapshotSource
from dnnlib.errors import UserError, require_extra
from dnnlib.urls import PathSource
from dnnlib.validation import validate_arguments, validate_value
from torch_utils.devices import select_device

HOST = "127.0.0.1"
MAX_SOURCES = 8
SHUTDOWN_TIMEOUT = 5  # Seconds, for the requests in progress.


@validate_arguments
def serve_viewer(
    source: Annotated[PathSource | Sequence[PathSource], UNCHECKED],
    *,
    directions: Location | None = None,
    port: Annotated[int, Field(ge=0, le=MAX_PORT)] | None = None,
    device: str | torch.device | None = None,
) -> None:
    """Print the viewer's URL, and serve it on loopback until `KeyboardInterrupt`. It also works in a notebook.

    Args:
        source: A GAN's checkpoint, or a run or its directory, whose new snapshots and curves are shown as they appear.
            A list of them is shown side by side.
        directions: A file of directions, `"pca"` or `"sefa"`. If None, `"pca"`.
        port: 0 is any free port. If None, it is `DEFAULT_VIEWER_PORT`, or any free port if that is in use.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. If None, a GPU if there is one.
    """
    require_extra("viewer", "starlette", "uvicorn")
    import uvicorn

    from aliasfree.viewer.access import load_port_key
    from aliasfree.viewer.server import Viewer

    locations = source if isinstance(source, list | tuple) else [source]
    if not 1 <= len(locations) <= MAX_SOURCES:
        raise UserError(f"`source` names {len(locations)} checkpoints or runs. Give from 1 to {MAX_SOURCES}.")
    direction_source = directions and str(
        directions if directions in DIRECTION_METHODS else parse_path(directions).absolute()
    )
    with _open_listener(port) as listener:
        sources = [SnapshotSource(validate_value("source", location, PathSource)) for location in locations]
        target, port = select_device(None if device is None else str(device)), listener.getsockname()[1]
        viewer = Viewer(sources, target, direction_source or None, load_port_key(port))
        config = uvicorn.Config(
            viewer.create_application(),
            log_level="warning",
            access_log=False,  # URLs contain the token.
            server_header=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
        )
        server = uvicorn.Server(config)
        # A notebook's main thread already runs an event loop, so the server has its own thread.
        with ThreadPoolExecutor(1) as executor, suppress(KeyboardInterrupt):
            try:
                # Printed and not logged, so that no log file receives the token.
                print(f"Open http://{HOST}:{port}/?token={viewer.token} and stop with Ctrl-C.")
                print(f"From another machine, first run: ssh -N -L {port}:{HOST}:{port} THIS_MACHINE", flush=True)
                executor.submit(server.run, [listener]).result()
            finally:
                server.should_exit = True


def _open_listener(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server((HOST, DEFAULT_VIEWER_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _open_listener(0)
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Choose another `port`.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise a small response waits 40 ms for an ACK.
    return listener
