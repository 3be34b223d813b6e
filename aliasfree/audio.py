"""Decodes the sound of a media file as a stream, with the FFmpeg that comes with PyAV."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import av
import numpy as np

from aliasfree.media import decode_frames, open_media
from dnnlib.errors import UserError


def iterate_audio_frames(path: Path, rate: int, layout: str, frame_size: int) -> Iterator[np.ndarray]:
    """Yield float32 `[channels, frame_size]`, except that the last may be shorter."""
    if not path.is_file():
        raise UserError(f"The audio file {path} does not exist. Give `audio` a file, such as an MP3 or a WAV.")
    resampler = av.AudioResampler("fltp", layout, rate, frame_size)
    try:
        with open_media(path) as container:
            if not container.streams.audio:
                raise UserError(f"{path} has no sound. Give an audio file, such as an MP3 or a WAV.")
            for frame in chain(_decode_sound(container), [None]):
                yield from (resampled.to_ndarray() for resampled in resampler.resample(frame))
    except UserError:
        raise
    except (av.FFmpegError, ValueError) as error:
        raise UserError(f"Cannot decode the audio file {path}. Export it again, such as to WAV.") from error


def _decode_sound(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    for frame in decode_frames(container, container.streams.audio[0]):
        frame.pts = None  # The samples are consecutive, whatever their timestamps.
        yield frame


def iterate_samples(path: Path, rate: int, padding: int) -> Iterator[np.ndarray]:
    """Yield the sound in mono, a second at a time, and then `padding` zeros."""
    yield from (samples[0] for samples in iterate_audio_frames(path, rate, "mono", rate))
    yield np.zeros(padding, np.float32)
