"""The viewer's web application. One thread runs the generator, and skips requests that a newer one supersedes."""

import asyncio
import base64
import io
import secrets
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from aliasfree.blending import blend_models
from aliasfree.images import to_pil
from aliasfree.latents import encode_latents
from aliasfree.model import Model, load, resolve_gan
from aliasfree.video import create_video_format, write_video
from aliasfree.viewer.access import NONCE_PATH, AccessControl, derive_token
from aliasfree.viewer.commands import format_command
from aliasfree.viewer.renderer import VIDEO_FPS, Renderer
from aliasfree.viewer.requests import RenderRequest, SnapshotReference
from aliasfree.viewer.source import SnapshotSource, escape_surrogates
from dnnlib.errors import UserError

MAX_BODY_BYTES = 1 << 18
DISCONNECT_POLL_SECONDS = 0.2
STATIC_DIRECTORY = Path(__file__).with_name("static")

Handler = Callable[[Renderer, RenderRequest], Response]
Responder = Callable[[Request, RenderRequest], Awaitable[Response]]


class Viewer:
    def __init__(
        self,
        sources: Sequence[SnapshotSource],
        device: torch.device,
        directions: str | None = None,
        key: bytes | None = None,
    ) -> None:
        """A page that holds `key` can derive the token of a later viewer with the same key."""
        self.sources, self._device, self._directions, self._worker = sources, device, directions, ThreadPoolExecutor(1)
        self._key, self._nonce = key or secrets.token_bytes(32), secrets.token_hex(16)
        self.token = derive_token(self._key, self._nonce)
        self._get_model = lru_cache(len(sources) + 1)(self._load_model)
        self._get_renderer = lru_cache(len(sources) + 1)(self._create_renderer)
        self._latest_requests: dict[tuple[str, str], object] = {}  # By page and route, while requests wait.
        self._worker.submit(self._render_first_frames).result()

    def create_application(self) -> Starlette:
        handlers = {
            "model": _get_model_info,
            "frame": _get_frame,
            "error": _get_equivariance_error,
            "layer": _get_layer,
            "latent": _get_latent,
        }
        responders: dict[str, Responder] = {
            name: partial(self._run_latest, handler) for name, handler in handlers.items()
        }
        routes = [
            Route(f"/api/{name}", _create_endpoint(responder), methods=["POST"])
            for name, responder in (responders | {"video": self._export_video}).items()
        ]
        routes += [
            Route("/", self._get_page),
            Route("/api/sources", self._get_sources),
            Route(NONCE_PATH, self._get_nonce),
        ]
        static = Mount("/", StaticFiles(directory=STATIC_DIRECTORY))
        return Starlette(routes=[*routes, static], middleware=[Middleware(AccessControl, self.token)])

    def _get_page(self, _: Request) -> Response:
        return HTMLResponse((STATIC_DIRECTORY / "index.html").read_text("utf-8").replace("{token}", self.token))

    def _get_nonce(self, _: Request) -> Response:
        return JSONResponse({"nonce": self._nonce})

    def _get_sources(self, _: Request) -> Response:
        return JSONResponse({"key": self._key.hex(), "sources": [source.get_listing() for source in self.sources]})

    def _render_first_frames(self) -> None:
        """Reports an unusable checkpoint or directions file at the start."""
        for index, source in enumerate(self.sources):
            for name in list(source.list_snapshots())[-1:]:
                renderer = self._find_renderer(request := RenderRequest(source=index, snapshot=name))
                renderer.get_model_info()
                renderer.render_image(request)

    def _load_model(self, path: Path) -> Model:
        return resolve_gan(load(path, self._device))

    def _create_renderer(self, paths: tuple[Path, ...], weight: float | None, depth: float | None) -> Renderer:
        first, *others = map(self._get_model, paths)
        return Renderer(
            blend_models(first, others[0], weight=weight, depth=depth) if others else first, paths, self._directions
        )

    def _find_renderer(self, request: RenderRequest) -> Renderer:
        if blend := request.blend:
            return self._get_renderer((self._find_path(request), self._find_path(blend)), blend.weight, blend.depth)
        return self._get_renderer((self._find_path(request),), None, None)

    def _find_path(self, reference: SnapshotReference) -> Path:
        if reference.source >= len(self.sources):
            raise UserError(f"There is no model {reference.source}. Reload the page.")
        return self.sources[reference.source].get_path(reference.snapshot)

    async def _run_latest(self, handler: Handler, request: Request, render_request: RenderRequest) -> Response:
        key, request_id = (request.query_params.get("page", ""), request.url.path), object()

        def run_handler() -> Response:
            if self._latest_requests.get(key) is not request_id:
                return Response(status_code=204)
            return handler(self._find_renderer(render_request), render_request)

        self._latest_requests[key] = request_id
        try:
            return await asyncio.wrap_future(self._worker.submit(run_handler))
        finally:
            if self._latest_requests.get(key) is request_id:
                del self._latest_requests[key]

    async def _export_video(self, request: Request, render_request: RenderRequest) -> Response:
        """Stops when the page is closed, or the server is."""
        is_cancelled = threading.Event()
        task = asyncio.create_task(asyncio.to_thread(self._encode_video, render_request, is_cancelled))
        try:
            while not (await asyncio.wait([task], timeout=DISCONNECT_POLL_SECONDS))[0]:
                if await request.is_disconnected():
                    is_cancelled.set()
            return Response(task.result(), media_type="video/mp4")
        finally:
            is_cancelled.set()

    def _encode_video(self, request: RenderRequest, is_cancelled: threading.Event) -> bytes:
        """Each frame is a task of its own for the generator's thread, so that the page stays responsive."""
        animation = self._worker.submit(lambda: self._find_renderer(request).create_animation(request)).result()
        frames = animation.render_frames()

        def iterate_frames() -> Iterator[np.ndarray]:
            for _ in range(animation.frame_count):
                if is_cancelled.is_set():
                    raise UserError("The export was cancelled.")
                yield self._worker.submit(frames.__next__).result()

        with tempfile.TemporaryDirectory() as directory:
            video_format = create_video_format(Path(directory, "video.mp4"), VIDEO_FPS)
            write_video(iterate_frames(), video_format, (*animation.size, animation.G.img_channels))
            return video_format.path.read_bytes()


def _create_endpoint(respond: Responder) -> Callable[[Request], Awaitable[Response]]:
    async def handle_request(request: Request) -> Response:
        if int(request.headers.get("content-length", MAX_BODY_BYTES + 1)) > MAX_BODY_BYTES:
            return JSONResponse({"error": "The request is too long."}, 413)
        try:
            return await respond(request, RenderRequest.parse(await request.json(), "Invalid request"))
        except (ValueError, RecursionError, OSError, torch.OutOfMemoryError) as error:
            return JSONResponse({"error": escape_surrogates(str(error))}, 400)

    return handle_request


def _get_model_info(renderer: Renderer, _: RenderRequest) -> Response:
    return JSONResponse(renderer.get_model_info())


def _get_frame(renderer: Renderer, request: RenderRequest) -> Response:
    start_time, image = time.perf_counter(), renderer.render_image(request)
    metadata = {
        "seconds": time.perf_counter() - start_time,
        "size": image.shape[:2],
        "stem": request.format_file_stem(),
        "command": escape_surrogates(format_command(renderer, request)),
    }
    return JSONResponse({"image": _encode_data_url(image)} | metadata)


def _get_equivariance_error(renderer: Renderer, request: RenderRequest) -> Response:
    difference, psnr = renderer.measure_equivariance(request)
    return JSONResponse({"image": _encode_data_url(difference), "psnr": psnr})


def _get_layer(renderer: Renderer, request: RenderRequest) -> Response:
    maps, spectrum, channels = renderer.render_feature_maps(request)
    return JSONResponse({"maps": _encode_data_url(maps), "spectrum": _encode_data_url(spectrum), "channels": channels})


def _get_latent(renderer: Renderer, request: RenderRequest) -> Response:
    return Response(encode_latents(renderer.compute_ws(request.latent)), media_type="application/octet-stream")


def _encode_data_url(pixels: np.ndarray) -> str:
    to_pil(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
