"""A track through keyframes that have their own times, latents, edits and cameras, and the file that lists them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from aliasfree import defaults
from aliasfree.animation.rendering import Shots
from aliasfree.editing import Directions
from aliasfree.generation import check_input_transform
from aliasfree.model import Model
from aliasfree.parameters import DIRECTION_METHODS, Edit, Rotation, Seconds, Seed, Translation, Truncation
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from dnnlib.toml import read_toml
from torch_utils.devices import copy_to_device

Camera = tuple[float, float, float]  # As in `Shots`.


class Keyframe(Settings):
    """In a file, a key that is omitted keeps its value from the previous keyframe."""

    time: float = Field(0, ge=0, le=1e6)
    seed: Seed | None = None
    latents: str | None = None
    label: int | str | list[float] | None = Field(None, alias="class")
    trunc: Truncation = defaults.TRUNC
    edits: list[Edit] = Field(default_factory=list)
    translate: Translation = defaults.TRANSLATE
    rotate: Rotation = defaults.ROTATE


class KeyframeFile(Settings):
    keyframe: Annotated[list[Any], Field(min_length=1)]
    directions: str = defaults.DIRECTION_METHOD
    loop: bool = False
    seconds: Seconds | None = None


class KeyframeTrack:
    """Interpolates with monotone cubics, so that a value that two keyframes share is constant between them."""

    latent_count = 1

    def __init__(
        self,
        times: Sequence[float],
        get_ws: Callable[[int], Tensor],
        cameras: Sequence[Camera],
        fps: float,
        period: float | None,
    ) -> None:
        """With a `period` in seconds, the track returns to its first keyframe at that time, and repeats."""
        self._times, self._cameras, self._fps, self._period = np.array(times), np.array(cameras, float), fps, period
        self._get_ws = lru_cache(4)(get_ws)
        # A loop ends at the nearest whole turn, and does not rotate back.
        self._lap_rotation = np.array([0, 0, 360 * round((cameras[-1][2] - cameras[0][2]) / 360)])

    def compute_shots(self, frames: np.ndarray) -> Shots:
        from scipy.interpolate import PchipInterpolator

        times, first = frames / self._fps, self._get_ws(0)
        times = (
            (times - self._times[0]) % self._period + self._times[0]
            if self._period
            else times.clip(*self._times[[0, -1]])
        )
        segments = np.searchsorted(self._times, times, side="right") - 1
        values = np.empty((len(frames), first.numel() + 3))
        for segment in np.unique(segments):
            knots = zip(*map(self._get_knot, range(segment - 1, segment + 3)), strict=True)
            values[segments == segment] = PchipInterpolator(*knots)(times[segments == segment])
        ws = torch.from_numpy(values[:, 3:]).float().view(len(frames), 1, *first.shape)
        return Shots(copy_to_device(ws, first.device), values[:, :3])

    def _get_knot(self, index: int) -> tuple[float, np.ndarray]:
        """The time, and the camera followed by the latent. Beyond the ends, keyframes repeat in a loop or are held."""
        if self._period:
            lap, inner = divmod(index, len(self._times))
            time = self._times[inner] + lap * self._period
        else:
            lap, inner = 0, min(max(index, 0), len(self._times) - 1)
            time = self._times[inner] + index - inner
        camera = self._cameras[inner] + lap * self._lap_rotation
        return time, np.concatenate([camera, self._get_ws(inner).numpy(force=True).ravel()])


def read_keyframe_track(path: Path, model: Model, fps: float) -> tuple[KeyframeTrack, float, Directions]:
    """Return the track, its length in seconds and the file's directions. Every keyframe is validated."""
    example = "Write a [[keyframe]] line for each keyframe, followed by lines such as seed = 7."
    contents = KeyframeFile.parse(read_toml(path, "keyframe file", example), str(path))
    keyframes = _fill_keyframes(contents.keyframe, path)
    end = keyframes[-1].time
    seconds = contents.seconds or (end + defaults.KEYFRAME_SECONDS if contents.loop else end + 1 / fps)
    if seconds < end or (contents.loop and seconds == end):
        raise UserError(f"{path}: 'seconds' is {seconds:g}, and must be after the last keyframe, at {end:g}.")
    is_method = contents.directions in DIRECTION_METHODS
    source = contents.directions if is_method else path.parent / Path(contents.directions).expanduser()
    get_directions = lru_cache(None)(lambda label: Directions(model.G, source, label if is_method else None))

    def compute_ws(index: int) -> Tensor:
        keyframe = keyframes[index]
        try:
            if any(keyframe.translate) or keyframe.rotate:
                check_input_transform(model.G, "'translate' and 'rotate'")
            origin = keyframe.seed if keyframe.latents is None else path.parent / Path(keyframe.latents).expanduser()
            latents = model.create_sequence(origin or 0, keyframe.label, keyframe.trunc)
            if len(latents) != 1:
                raise UserError(f"{origin} has {len(latents)} latents. Give a file of one.")
            return latents.compute_ws([0])[0] + get_directions(latents.label).compute_offset(keyframe.edits)
        except UserError as error:  # Its parameters are keys of the file, and not flags.
            message = str(error).replace("`label`", "`class`").replace("`", "'")
            raise UserError(f"{path}, keyframe {index + 1}: {message}") from error

    for index in range(len(keyframes)):
        compute_ws(index)
    times, cameras = [keyframe.time for keyframe in keyframes], [(*k.translate, k.rotate) for k in keyframes]
    track = KeyframeTrack(times, compute_ws, cameras, fps, seconds if contents.loop else None)
    return track, seconds, get_directions(None)


def _fill_keyframes(tables: list[Any], path: Path) -> list[Keyframe]:
    keyframes: list[Keyframe] = []
    values: dict[str, Any] = {}
    for number, table in enumerate(tables, 1):
        source = f"{path}, keyframe {number}"
        origins = table.keys() & {"seed", "latents"} if isinstance(table, dict) else None
        if origins is None or len(origins) > 1 or not (origins or keyframes):
            raise UserError(f"{source}: it must be a table with one of 'seed' and 'latents', as in seed = 7.")
        time = keyframes[-1].time + defaults.KEYFRAME_SECONDS if keyframes else 0
        values = values | {"time": time} | ({"seed": None, "latents": None} if origins else {}) | table
        keyframes.append(Keyframe.parse(values, source))
        if number > 1 and keyframes[-1].time <= keyframes[-2].time:
            raise UserError(f"{source}: 'time' must be after the previous keyframe's, {keyframes[-2].time:g}.")
    return keyframes
