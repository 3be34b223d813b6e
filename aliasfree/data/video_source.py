"""The frames of a video file, for conversion. Reading is fast only in about their own order."""

import io
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import IO

import av
from PIL import Image

from aliasfree.data.base import Source
from aliasfree.data.decoding import Header
from aliasfree.data.directory import FileStatus
from aliasfree.data.names import check_file_count
from aliasfree.media import decode_frames, open_media
from dnnlib.errors import UserError

MAX_BUFFERED_FRAMES = 32  # Twice the threads of a conversion, which request frames out of order.


class VideoSource(Source):
    """Frames are exposed as PPM files, upright and with square pixels, as a player shows them."""

    def __init__(self, path: Path, fps: float | None) -> None:
        """`fps` frames are taken from each second, or all if it is None."""
        self.path, self._status, self._lock = path, FileStatus.from_stat(path.stat()), threading.Lock()
        try:
            with open_media(path) as container:
                if not container.streams.video:
                    raise UserError(f"{path} has no video. Give a video file, or a directory of images.")
                stream = container.streams.video[0]
                packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
                times = sorted(packet.pts if packet.pts is not None else packet.dts or 0 for packet in packets)
                self._aspect, time_base = stream.sample_aspect_ratio or 1, stream.time_base or Fraction(1)
        except av.FFmpegError as error:
            raise UserError(
                f"Cannot read the video {path}: {error.strerror}. Export it again, such as to MP4."
            ) from error
        check_file_count(path, len(times))
        slots = [
            math.floor((time - times[0]) * time_base * fps + 1e-6) if fps else index for index, time in enumerate(times)
        ]
        self._selected = {index for index, slot in enumerate(slots) if not index or slot != slots[index - 1]}
        self._restart_decoder()
        super().__init__(path, (f"{index:08d}.ppm" for index in self._selected))
        try:
            with Image.open(self.open_file(self.names[0])) as image:
                self.common_header = Header((image.height, image.width), gray=False, alpha=False)
        except ValueError as error:
            raise UserError(f"No frame of {path} can be decoded. Export it again, such as to MP4.") from error

    def open_file(self, filename: str) -> IO[bytes]:
        with self._lock:
            frame = self._decode_frame(int(filename[:8]))
            # Subsampled colors are interpolated, and not repeated.
            image = frame.to_image(width=round(frame.width * self._aspect), interpolation="BICUBIC")
        image.rotate(frame.rotation, expand=True).save(file := io.BytesIO(), "PPM")
        file.seek(0)
        return file

    def get_file_size(self, filename: str) -> int:
        return 0

    def list_versions(self, names: Sequence[str]) -> Sequence[tuple[int, ...]]:
        return [self._status]

    def is_unchanged(self, filename: str) -> bool:
        return self.path.stat().st_size == self._status.size

    def _restart_decoder(self) -> None:
        self._frames, self._position = self._iterate_frames(), 0
        self._buffer: OrderedDict[int, av.VideoFrame] = OrderedDict()

    def _iterate_frames(self) -> Iterator[av.VideoFrame]:
        with open_media(self.path) as container, suppress(av.FFmpegError):  # The remaining frames are then missing.
            (stream := container.streams.video[0]).thread_type = "AUTO"
            yield from decode_frames(container, stream)

    def _decode_frame(self, index: int) -> av.VideoFrame:
        if index < self._position and index not in self._buffer:
            self._restart_decoder()
        while index not in self._buffer:
            if (frame := next(self._frames, None)) is None:
                raise ValueError("the video ends before this frame")
            if self._position in self._selected:
                self._buffer[self._position] = frame
            if len(self._buffer) > MAX_BUFFERED_FRAMES:
                self._buffer.popitem(last=False)
            self._position += 1
        return self._buffer[index]
