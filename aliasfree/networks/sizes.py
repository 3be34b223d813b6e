"""Which image sizes the networks can have. Sizes are (height, width), and are shown to users as WIDTHxHEIGHT."""

import re

from dnnlib.errors import UserError

Size = tuple[int, int]

MIN_SIDE, MAX_SIDE = 8, 4096  # Of the longer side.


def get_nominal_resolution(size: Size) -> int:
    """The power of two that sets the networks' depth. A canvas of this many pixels has length 1."""
    return 1 << (max(size).bit_length() - 1)


def is_valid_size(size: Size) -> bool:
    """The discriminator halves an image until its longer side is 4 to 7 pixels, so both sides must halve evenly."""
    if min(size) < 1 or not MIN_SIDE <= max(size) <= MAX_SIDE:
        return False
    return all(side % (get_nominal_resolution(size) // 4) == 0 for side in size)


def find_nearest_sizes(size: Size, count: int = 3) -> list[Size]:
    units = [1 << power for power in range(1, MAX_SIDE.bit_length())]
    candidates = {(rows * unit, columns * unit) for unit in units for rows in range(1, 8) for columns in range(1, 8)}

    def compute_distance(other: Size) -> tuple[float, Size]:
        ratios = [new / max(old, 1) for new, old in zip(other, size, strict=True)]
        return sum(max(ratio, 1 / ratio) for ratio in (*ratios, ratios[0] / ratios[1])), other

    return sorted(filter(is_valid_size, candidates), key=compute_distance)[:count]


def check_size(size: Size) -> Size:
    if not is_valid_size(size):
        nearest = ", ".join(map(format_size, find_nearest_sizes(size)))
        raise UserError(f"The networks cannot make {format_size(size)} images. The nearest sizes are {nearest}.")
    return size


def parse_size(text: str) -> Size:
    """Read `640x384`, or `256` for a square."""
    match = re.fullmatch(r"\s*(\d+)\s*(?:[xX\u00d7]\s*(\d+)\s*)?", text)
    size = (int(match[2] or match[1]), int(match[1])) if match else (0, 0)
    if not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise UserError(
            f"'{text}' is not a size of at most {MAX_SIDE} pixels a side. Write WIDTHxHEIGHT, like 512x512."
        )
    return size


def format_size(size: Size) -> str:
    return f"{size[1]}x{size[0]}"
