"""Opens and decodes media files, with the FFmpeg that comes with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av


@contextmanager
def open_media(path: Path) -> Iterator[av.container.InputContainer]:
    """A playlist may name other sources, and without a protocol FFmpeg refuses to open them."""
    with path.open("rb") as file, av.open(file, "r", container_options={"protocol_whitelist": ""}) as container:
        yield container


def decode_frames(container: av.container.InputContainer, stream: av.stream.Stream) -> Iterator[Any]:
    """Like a player, this skips a damaged packet, such as a tag at the end of an MP3."""
    for packet in container.demux(stream):
        with suppress(av.InvalidDataError):
            yield from packet.decode()
