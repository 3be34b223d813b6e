"""`save_video`, which chooses a track and its timing from a user's options."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from aliasfree import defaults
from aliasfree.animation.keyframes import read_keyframe_track
from aliasfree.animation.music import Music, analyze_audio, create_band_offsets, create_pace
from aliasfree.animation.rendering import Animation, Track
from aliasfree.animation.walk import KeyframeLoop, Walk, arrange_keyframes
from aliasfree.conditioning import LabelSpec
from aliasfree.editing import Directions
from aliasfree.generation import check_input_transform, resolve_canvas
from aliasfree.latents import Sources, list_sources
from aliasfree.model import Model, Network, resolve_gan
from aliasfree.networks.canvas import get_panorama_axis
from aliasfree.parameters import (
    MAX_FRAMES,
    UNCHECKED,
    AudioStrength,
    BatchSize,
    Canvas,
    CodecName,
    DirectionIndex,
    FrameCount,
    FrameRate,
    Grid,
    ImageCount,
    Location,
    NoiseModeName,
    Quality,
    Rotation,
    Seconds,
    Seed,
    Translation,
    Truncation,
    parse_path,
)
from aliasfree.video import create_video_format, write_video
from dnnlib.console import track_progress
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments

log = logging.getLogger(__name__)


@validate_arguments
def save_video(
    network: Network,
    sources: Annotated[Sources | None, UNCHECKED],
    output: Location,
    *,
    keyframes: Location | None = None,
    label: LabelSpec = None,
    labels: Annotated[list[Any], Field(min_length=1)] | None = None,
    trunc: Truncation = defaults.TRUNC,
    grid: Grid = defaults.VIDEO_GRID,
    num_keyframes: ImageCount | None = None,
    shuffle_seed: Seed | None = None,
    w_frames: FrameCount | None = None,
    seconds: Seconds | None = None,
    fps: FrameRate | None = None,
    audio: Location | None = None,
    audio_strength: AudioStrength | None = None,
    bands: tuple[DirectionIndex, DirectionIndex, DirectionIndex] | None = None,
    stabilize: bool = False,
    anchor: bool = False,
    translate: Translation = defaults.TRANSLATE,
    rotate: Rotation = defaults.ROTATE,
    canvas: Canvas | None = None,
    panorama: bool = False,
    noise_mode: NoiseModeName = defaults.NOISE_MODE,
    codec: CodecName | None = None,
    quality: Quality | None = None,
    batch: BatchSize | None = None,
    **editing: Any,
) -> int:
    """Write a looping video through `sources`, or else the one that the file `keyframes` describes.

    `labels` are taken by the keyframes in turn. `grid` is (columns, rows) and `canvas` is (width, height).
    `editing` is as for `generate_images`. Returns the frame count.
    """
    video_format = create_video_format(output, fps, codec, quality)
    rate, model, has_motion = float(video_format.rate), resolve_gan(network), bool(any(translate) or rotate)
    G, has_grid = model.G, grid != defaults.VIDEO_GRID
    size = resolve_canvas(G, canvas, G.img_size if panorama else None)
    _refuse_options({"audio_strength": audio_strength, "bands": bands}, audio is None, "needs `audio`")
    _refuse_options({"stabilize": stabilize}, anchor, "and `anchor` both fix the pose")
    _refuse_options({"grid": has_grid}, panorama, "cannot divide a `panorama`")
    _refuse_options({"label": label}, labels is not None, "and `labels` are both given")
    if stabilize or anchor or has_motion:
        check_input_transform(G, "`stabilize`, `anchor`, `translate` and `rotate`")
    music = None if audio is None else analyze_audio(parse_path(audio), seconds)
    if music and (not seconds or seconds > music.seconds + 1 / rate):
        _refuse_options({"seconds": seconds}, True, f"is longer than the {music.seconds:.2f} seconds of `audio`")
        seconds = music.seconds

    track: Track
    if keyframes is None:
        source = editing.pop("directions", None)
        _refuse_options({"directions": source}, not (music or editing.get("edits")), "needs `edits` or `audio`")
        loop, directions = _create_loop(
            model, sources, labels or [label], trunc, grid, num_keyframes, shuffle_seed, source, editing
        )
        _refuse_options({"w_frames": w_frames}, bool(seconds and not music), "and `seconds` both set the length")
        frame_count = _count_frames(seconds * rate if seconds else len(loop) * (w_frames or defaults.W_FRAMES))
        length = frame_count / w_frames if music and w_frames else len(loop)
        axis = get_panorama_axis(size or G.img_size)
        visible_cells = size[axis] / G.img_size[axis] if size and panorama else None
        track = Walk(
            loop, _create_positions(music, rate, frame_count, length), frame_count, translate, rotate, visible_cells
        )
    else:
        given = {
            "sources": sources,
            "label": label,
            "labels": labels,
            "trunc": trunc != defaults.TRUNC,
            "grid": has_grid,
        }
        given |= {"num_keyframes": num_keyframes, "shuffle_seed": shuffle_seed, "w_frames": w_frames}
        given |= {"translate": any(translate), "rotate": bool(rotate), "panorama": panorama, **editing}
        _refuse_options(given, True, "does not apply to a file of `keyframes`")
        track, file_seconds, directions = read_keyframe_track(parse_path(keyframes), model, rate)
        frame_count = _count_frames((seconds or file_seconds) * rate)

    pose = G.mapping.w_avg.view(-1, G.w_dim).mean(0) if stabilize else None
    if anchor:  # A panorama's first cell is in the middle of its latents.
        ws = track.compute_shots(np.zeros(1, int)).ws[0, :, 0]
        pose = ws[len(ws) // 2 - 1] if panorama else ws
    strength = defaults.AUDIO_STRENGTH if audio_strength is None else audio_strength
    get_offsets = create_band_offsets(music, rate, directions, bands, strength) if music and strength else None
    animation = Animation(G, track, frame_count, grid, size, noise_mode, pose, get_offsets)
    frames = track_progress(animation.render_frames(batch), "Generating", frame_count)
    write_video(frames, video_format, (*animation.size, G.img_channels), None if audio is None else parse_path(audio))
    return frame_count


def _refuse_options(options: Mapping[str, Any], condition: bool, reason: str) -> None:
    """If `condition` holds, raise `UserError` for the first of `options` that is neither None nor False."""
    for name, value in options.items() if condition else ():
        if value is not None and value is not False:
            raise UserError(f"`{name}` {reason}. Omit it.")


def _create_loop(
    model: Model,
    sources: Any,
    labels: list[LabelSpec],
    trunc: float,
    grid: Grid,
    keyframe_count: int | None,
    shuffle_seed: int | None,
    direction_source: Any,
    editing: dict[str, Any],
) -> tuple[KeyframeLoop, Directions]:
    """The directions are those of the first label, so that an edit is the same in every class."""
    if sources is None:
        raise UserError("Give `sources`, or a file of `keyframes`.")
    source_list = list_sources(sources)
    directions = Directions(model.G, direction_source, model.create_sequence(source_list, labels[0], trunc).label)
    sequences = [model.create_sequence(source_list, label, trunc, directions=directions, **editing) for label in labels]
    indices = arrange_keyframes(count := len(sequences[0]), math.prod(grid), keyframe_count, shuffle_seed)
    if indices.size < count:  # NVlabs/stylegan3 accepts this.
        log.warning("`num_keyframes` uses only the first %d of %d seeds and latents.", indices.size, count)
    return KeyframeLoop(sequences, indices), directions


def _count_frames(count: float) -> int:
    if count > MAX_FRAMES:
        raise UserError(
            f"{count:,.0f} frames are more than the limit of {MAX_FRAMES:,}. Lower `w_frames` or `seconds`."
        )
    return max(round(count), 1)


def _create_positions(
    music: Music | None, fps: float, frame_count: int, length: float
) -> Callable[[np.ndarray], np.ndarray]:
    """A map from frames to positions, which rise from 0 to `length` keyframes."""
    if music is None:
        return lambda frames: frames * length / frame_count
    get_progress = create_pace(music, fps, frame_count)
    return lambda frames: get_progress(frames) * length
