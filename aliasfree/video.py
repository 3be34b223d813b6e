"""Writes frames as a video with sound, a GIF or a directory of PNG files, with the FFmpeg that comes with PyAV."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from aliasfree.audio import iterate_audio_frames
from aliasfree.defaults import GIF_FPS, VIDEO_FPS, VIDEO_QUALITY
from aliasfree.images import encode_png, to_rgb
from aliasfree.networks.sizes import format_size
from aliasfree.outputs import check_writable, create_directory, parse_output_file
from aliasfree.parameters import VIDEO_CONTAINERS, Location, parse_path
from dnnlib.errors import UserError
from dnnlib.files import atomic_directory, atomic_path
from dnnlib.parallel import map_in_threads

MAX_SIDE, MAX_PIXELS = 16384, 8192 * 4352  # The latter is the most that any level of H.264 allows.
BT709, SRGB = 1, 13  # Code points of ITU-T H.273.
AUDIO_RATE, AUDIO_BIT_RATE, AUDIO_FRAME_SIZE = 48_000, 256_000, 4800
_LAMBDA_PER_QUANTIZER = 118  # FFmpeg's unit of `global_quality`.
_FRAME_NAME = re.compile(r"frame[0-9]{6,}\.png")

Shape = tuple[int, int, int]  # Height, width and channels.

log = logging.getLogger(__name__)


class Codec(NamedTuple):
    encoder: str
    suffixes: tuple[str, ...]
    pixel_format: str
    alpha_format: str | None = None
    audio_encoder: str | None = None


# A suffix's default is the first that lists it. Browsers and QuickTime need H.264 in 4:2:0.
CODECS = {
    "h264": Codec("libx264", (".mp4", ".mov", ".mkv"), "yuv420p", None, "aac"),
    "vp9": Codec("libvpx-vp9", (".webm", ".mkv"), "yuv420p", "yuva420p", "libopus"),
    "prores": Codec("prores_ks", (".mov",), "yuv444p10le", "yuva444p10le", "pcm_s16le"),
    "gif": Codec("gif", (".gif",), "pal8"),
}


class VideoFormat(NamedTuple):
    path: Path
    codec: str  # A key of `CODECS`, or "png".
    rate: Fraction
    quality: int


def create_video_format(
    output: Location, fps: float | None = None, codec: str | None = None, quality: int | None = None
) -> VideoFormat:
    """Validate a user's options, and check that `output` can be written."""
    if codec == "png":
        _check_frame_directory(path := parse_path(output))
    else:
        path = parse_output_file(output, CODECS[codec].suffixes if codec else VIDEO_CONTAINERS)
        codec = codec or next(name for name, entry in CODECS.items() if path.suffix.lower() in entry.suffixes)
    check_writable(path)
    if codec == "gif" and (fps or 0) > GIF_FPS:
        raise UserError(f"A GIF cannot play at more than {GIF_FPS} frames a second. Lower `fps`, or write an .mp4.")
    if codec in ("gif", "png") and quality is not None:
        raise UserError(f"A {codec.upper()} file has no `quality`. Omit it.")
    rate = Fraction(fps or (GIF_FPS if codec == "gif" else VIDEO_FPS)).limit_denominator(1001)
    return VideoFormat(path, codec, rate, VIDEO_QUALITY if quality is None else quality)


def write_video(
    frames: Iterable[np.ndarray], video_format: VideoFormat, shape: Shape, audio: Path | None = None
) -> None:
    """Encode uint8 frames of `shape` on background threads, and write the output atomically."""
    path, codec, size = video_format.path, CODECS.get(video_format.codec), shape[:2]
    if codec and (max(size) > MAX_SIDE or size[0] * size[1] > MAX_PIXELS):
        raise UserError(
            f"Frames of {format_size(size)} are over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE} a side. "
            "Use a smaller `grid` or `canvas`."
        )
    if video_format.codec == "h264" and (size[0] % 2 or size[1] % 2):
        raise UserError(
            f"H.264 needs an even width and height, not {format_size(size)}. Change `canvas`, or write a .webm."
        )
    if audio and not (codec and codec.audio_encoder):
        log.warning("`audio` drives the frames, but a %s file cannot hold its sound.", video_format.codec.upper())
    with create_directory(path.parent):
        if codec is None:
            return _write_frame_directory(frames, path)
        kind = VIDEO_CONTAINERS[path.suffix.lower()]
        options = {"movflags": "+faststart"} if kind in ("mp4", "mov") else {}  # Plays while it downloads.
        try:
            # Without the scheme, FFmpeg parses a name with a colon as a URL.
            with atomic_path(path) as temporary, av.open(f"file:{temporary}", "w", kind, options) as container:
                encoder = _Encoder(container, video_format, shape, audio)
                with closing(map_in_threads(encoder.encode_frame, frames, workers=1, prefetch_count=8)) as encoded:
                    for _ in encoded:
                        pass
                encoder.flush_streams()
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error


def _check_frame_directory(path: Path) -> None:
    """An existing directory is replaced whole, so that no frame of a longer sequence remains."""
    if path.suffix.lower() in (".png", *VIDEO_CONTAINERS) or path.is_file():
        raise UserError(f"A PNG sequence needs a directory, and {path} names a file. Give `output` a directory.")
    if path.is_dir() and not all(
        _FRAME_NAME.fullmatch(file.name) or file.name == ".DS_Store" for file in path.iterdir()
    ):
        raise UserError(f"{path} has files that are not frames. Give `output` a new directory.")


def _write_frame_directory(frames: Iterable[np.ndarray], path: Path) -> None:
    with atomic_directory(path) as temporary:

        def write_frame(job: tuple[int, np.ndarray]) -> None:
            (temporary / f"frame{job[0]:06d}.png").write_bytes(encode_png(job[1]))

        with closing(map_in_threads(write_frame, zip(count(), frames), prefetch_count=4)) as written:
            for _ in written:
                pass
        _check_frame_directory(path)
        for file in path.glob("*"):
            file.unlink()


class _Encoder:
    """Encodes the sound up to the end of each frame, so that the streams are interleaved and end together."""

    def __init__(
        self, container: av.container.OutputContainer, video_format: VideoFormat, shape: Shape, audio: Path | None
    ) -> None:
        codec, self._container, self._rate = CODECS[video_format.codec], container, video_format.rate
        self._keeps_alpha = bool(shape[2] == 4 and codec.alpha_format)
        video = container.add_stream(codec.encoder, self._rate, _get_encoder_options(video_format))
        assert isinstance(video, av.VideoStream)
        self._video, context = video, video.codec_context
        context.height, context.width = shape[:2]
        context.pix_fmt = (self._keeps_alpha and codec.alpha_format) or codec.pixel_format
        if video_format.codec != "gif":  # Players guess the colors of a stream that does not name them.
            context.color_range = ColorRange.MPEG
            context.colorspace, context.color_primaries, context.color_trc = BT709, BT709, SRGB
        self._sound: av.AudioStream | None = None
        self._chunks: Iterator[np.ndarray] = iter(())
        self._samples, self._frame_count, self._sample_count = np.zeros((2, 0), np.float32), 0, 0
        if audio and codec.audio_encoder:
            sound = container.add_stream(codec.audio_encoder, AUDIO_RATE, layout="stereo", bit_rate=AUDIO_BIT_RATE)
            assert isinstance(sound, av.AudioStream)
            self._sound, self._chunks = sound, iterate_audio_frames(audio, AUDIO_RATE, "stereo", AUDIO_FRAME_SIZE)

    def encode_frame(self, pixels: np.ndarray) -> None:
        if pixels.shape[2] != 3 and not self._keeps_alpha:
            levels = to_rgb(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())
            pixels = levels[0].permute(1, 2, 0).round().byte().contiguous().numpy()
        pixel_format = str(self._video.codec_context.pix_fmt)
        frame = _convert_to_palette(pixels) if pixel_format == "pal8" else _convert_to_yuv(pixels, pixel_format)
        self._container.mux(self._video.encode(frame))
        self._frame_count += 1
        if self._sound:
            self._encode_sound(self._sound, round(self._frame_count * AUDIO_RATE / self._rate))

    def flush_streams(self) -> None:
        self._container.mux(self._video.encode(None))
        if self._sound:
            self._container.mux(self._sound.encode(None))

    def _encode_sound(self, stream: av.AudioStream, end: int) -> None:
        while self._sample_count < end:
            samples = self._samples if self._samples.size else next(self._chunks, None)
            if samples is None:
                return
            part, self._samples = np.split(samples, [end - self._sample_count], axis=1)
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(part), "fltp", "stereo")
            frame.sample_rate, frame.time_base, frame.pts = AUDIO_RATE, Fraction(1, AUDIO_RATE), self._sample_count
            self._container.mux(stream.encode(frame))
            self._sample_count += frame.samples


def _get_encoder_options(video_format: VideoFormat) -> dict[str, str]:
    """The speed presets keep the encoders faster than the generator."""
    loss = 100 - video_format.quality
    return {
        "h264": {"crf": f"{8 + 0.4 * loss:g}", "preset": "veryfast"},
        "vp9": {"crf": str(round(4 + 0.59 * loss)), "b": "0", "deadline": "good", "cpu-used": "5", "row-mt": "1"},
        "prores": {
            "profile": "4444",
            "global_quality": str(_LAMBDA_PER_QUANTIZER * round(1 + 0.15 * loss)),
            "flags": "+qscale",
        },
        "gif": {"gifflags": "0", "global_palette": "0"},
    }[video_format.codec]


def _convert_to_yuv(pixels: np.ndarray, pixel_format: str) -> av.VideoFrame:
    frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
    return frame.reformat(format=pixel_format, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)


def _convert_to_palette(rgb: np.ndarray) -> av.VideoFrame:
    """Each frame has its own 256 colors, so that no frames are buffered for a global palette."""
    image, argb = Image.fromarray(rgb).quantize(256), np.full((256, 4), 255, np.uint8)
    colors = np.reshape(image.getpalette() or [], (-1, 3))
    argb[: len(colors), 1:] = colors
    return av.VideoFrame.from_ndarray((np.asarray(image), argb), "pal8")
