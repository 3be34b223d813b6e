"""The file names of a run's snapshots."""

import re
from pathlib import Path

HUB_SNAPSHOT = "network.safetensors"  # In a directory or a repository that holds one model.
_SNAPSHOT_NAME = re.compile(r"network-snapshot-([0-9]+)(?:_([0-9]{3}))?\.(?:safetensors|pkl)")


def format_snapshot_name(stamp: str, ema_suffix: str = "") -> str:
    """`stamp` is the kimg (`000123`), optionally followed by the remaining images (`000123_456`)."""
    return f"network-snapshot-{stamp}{ema_suffix}.safetensors"


def format_ema_suffix(kimg: float) -> str:
    """Marks the file of an extra EMA with this half-life, which accompanies a snapshot and is not listed as one."""
    return f"-ema{kimg:g}"


def parse_image_count(name: str) -> int | None:
    """Return the image count that the stamp in `name` encodes, or None if `name` is not a snapshot name."""
    match = _SNAPSHOT_NAME.fullmatch(name)
    return int(match[1]) * 1000 + int(match[2] or 0) if match else None


def list_snapshots(directory: Path) -> list[Path]:
    """Return the snapshot files in `directory`, oldest first. For equal stamps, `.pkl` precedes `.safetensors`."""
    counts = ((parse_image_count(path.name), path) for path in directory.glob("network-snapshot-*") if path.is_file())
    return [path for _, path in sorted((count, path) for count, path in counts if count is not None)]
