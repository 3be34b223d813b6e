"""Renders the images, equivariance errors and feature maps of one snapshot."""

import math
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aliasfree.animation.keyframes import KeyframeTrack
from aliasfree.animation.rendering import Animation
from aliasfree.conditioning import format_class
from aliasfree.editing import Directions
from aliasfree.equivariance import compute_equivariance_error
from aliasfree.extractors.psnr import compute_psnr
from aliasfree.generation import build_fixed_transform, check_finite, resolve_canvas
from aliasfree.images import fill_grid, to_pixels
from aliasfree.model import Model
from aliasfree.networks.sizes import Size
from aliasfree.parameters import DIRECTION_METHODS
from aliasfree.synthesizer import Synthesizer
from aliasfree.viewer.requests import InputTransform, LatentSettings, RenderRequest
from dnnlib.errors import UserError

FEATURE_GRID_SIDE = 3
SPECTRUM_RANGE = 80  # Decibels.
COMPUTED_DIRECTION_COUNT = 30  # That the page offers, of PCA's or SeFa's.
VIDEO_FPS = 30


class Renderer:
    """Caches its most recent images, which `measure_equivariance` reuses."""

    def __init__(self, model: Model, paths: tuple[Path, ...], direction_source: str | None) -> None:
        """`paths` has the model's checkpoint, or the two of a blend."""
        self.model, self.G, self.paths, self.direction_source = model, model.G, paths, direction_source
        self.vector_length = self.G.c_dim if model.provenance.vector_labels else 0
        self._synthesizer, self._render_cached = Synthesizer(self.G), lru_cache(4)(self._render_tensor)
        self._get_directions = lru_cache(4)(partial(Directions, self.G, direction_source))

    def get_model_info(self) -> dict[str, Any]:
        G, is_computed = self.G, self.direction_source in (None, *DIRECTION_METHODS)
        return {
            "model": G.config.preset,
            "size": G.img_size,
            "styles": G.num_ws,
            "classes": []
            if self.vector_length
            else list(self.model.provenance.class_names or map(str, range(G.c_dim))),
            "vector_length": self.vector_length,
            "has_input_transform": G.config.has_input_transform,
            "has_canvas": G.config.has_canvas,
            "directions": min(COMPUTED_DIRECTION_COUNT, G.w_dim)
            if is_computed
            else len(self._get_directions(None).values),
            "layers": {layer.name: layer.channels for layer in G.synthesis.list_feature_maps()},
        }

    def format_label(self, latent: LatentSettings) -> str | None:
        """As a user would type it."""
        if self.vector_length:
            vector = self.model.resolve_label(latent.label_vector or (0,) * self.vector_length)
            assert isinstance(vector, tuple)
            return ",".join(map(str, vector))
        return format_class(latent.label, self.G.c_dim, self.model.provenance.class_names) if self.G.c_dim else None

    def get_canvas(self, request: RenderRequest) -> Size | None:
        """Its sides are even, as a video needs."""
        if request.canvas == (1, 1):
            return None
        width, height = (
            2 * math.ceil(side * scale / 2) for side, scale in zip(self.G.img_size[::-1], request.canvas, strict=True)
        )
        return resolve_canvas(self.G, (width, height))

    def compute_ws(self, latent: LatentSettings) -> Tensor:
        weights, label = latent.compute_seed_weights(), self.format_label(latent)
        editing = latent.get_editing_options() | {"directions": self._get_directions(self.model.resolve_label(label))}
        sequence = self.model.create_sequence(list(weights), label, latent.trunc, list(weights.values()), **editing)
        check_finite(ws := sequence.compute_ws([0]))
        return ws

    def render_image(self, request: RenderRequest) -> np.ndarray:
        if not (canvas := self.get_canvas(request)):
            return to_pixels(self._render_cached(request.latent, request.transform))[0]
        ws, transform = self.compute_ws(request.latent), self._build_matrix(request.transform)
        pixels, checksum = self._synthesizer.render_canvas(ws, canvas, transform)
        check_finite(checksum)
        return pixels[0].numpy(force=True)

    def create_animation(self, request: RenderRequest) -> Animation:
        """A loop through the keyframes."""
        if len(poses := request.keyframes) < 2:
            raise UserError("A video needs two keyframes or more. Add another.")
        times = [index * request.keyframe_seconds for index in range(len(poses) + 1)]
        cameras = [(pose.transform.x, pose.transform.y, pose.transform.angle) for pose in poses]
        track = KeyframeTrack(
            times[:-1], lambda index: self.compute_ws(poses[index].latent)[0], cameras, VIDEO_FPS, times[-1]
        )
        return Animation(self.G, track, round(times[-1] * VIDEO_FPS), canvas=self.get_canvas(request))

    def measure_equivariance(self, request: RenderRequest) -> tuple[np.ndarray, float | None]:
        """Return G(transformed input) - transformed G(input), times 10, and its PSNR over the valid pixels."""
        generated, transform = self._render_cached(request.latent, request.transform), request.transform
        original = self._render_cached(request.latent, InputTransform())
        angles = original.new_tensor([math.radians(transform.angle)]) if transform.angle else None
        shifts = original.new_tensor([[transform.x, transform.y]]) * self.G.img_size[1]
        error = compute_equivariance_error(original, generated, angles=angles, shifts=shifts)
        squared_error, pixel_count = error.sum_squares()[0].tolist()
        psnr = compute_psnr(squared_error / pixel_count) if pixel_count else None
        return to_pixels(10 * error.difference[:, :3])[0], psnr

    def render_feature_maps(self, request: RenderRequest) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Return a grid of a layer's channels, each normalized separately, their mean spectrum and their indices."""
        if request.layer not in self.get_model_info()["layers"]:
            raise UserError("This snapshot has no such layer. Reload the page.")
        with torch.no_grad(), self._synthesizer.frozen.enable_cache():
            outputs = self.G.synthesis.features(
                self.compute_ws(request.latent), transform=self._build_matrix(request.transform)
            )
            x = next(x for name, x in outputs if name == request.layer)[0]
        channels = list(range(len(x))[min(request.channel, len(x) - 1) :][: FEATURE_GRID_SIDE**2])
        x = x[channels].float()
        check_finite(x)
        x = x - x.mean((1, 2), keepdim=True)
        x = x / x.abs().amax((1, 2), keepdim=True).clamp(min=1e-12)
        row_window, column_window = (
            torch.kaiser_window(side, periodic=False, beta=8, device=x.device) for side in x.shape[1:]
        )
        power = torch.fft.fftshift(torch.fft.fft2(x * row_window.outer(column_window)).abs().square().mean(0)) + 1e-20
        levels = 1 + 20 * torch.log10(power / power.max()) / SPECTRUM_RANGE
        grid = fill_grid(to_pixels(x[:, None]), FEATURE_GRID_SIDE, FEATURE_GRID_SIDE, (x.shape[1], x.shape[2]), 1)
        return grid, to_pixels(levels[None, None])[0], channels

    def _build_matrix(self, transform: InputTransform) -> Tensor | None:
        return build_fixed_transform(self.G, (transform.x, transform.y), transform.angle)

    def _render_tensor(self, latent: LatentSettings, transform: InputTransform) -> Tensor:
        images = self._synthesizer(self.compute_ws(latent), "const", self._build_matrix(transform))
        check_finite(images)
        return images
