"""The viewer's input: one checkpoint, or a run directory that is listed again at each request."""

import math
from pathlib import Path
from typing import Any

from aliasfree.checkpoints import runs
from aliasfree.checkpoints.loading import locate_checkpoint
from aliasfree.checkpoints.naming import list_snapshots
from dnnlib.errors import UserError
from dnnlib.urls import PathSource, parse_local_path, redact_url

MAX_POINTS = 500

Curves = dict[str, list[tuple[float, float]]]  # Kimg and value.


class SnapshotSource:
    def __init__(self, source: PathSource) -> None:
        """A run may have no snapshot yet."""
        directory = parse_local_path(source).absolute()
        self.run_directory = directory if runs.is_run_directory(directory) else None
        self._files = [] if self.run_directory else [locate_checkpoint(source).absolute()]
        self.name = (self.run_directory or runs.resolve_best_alias(Path(redact_url(source)))).name
        self._curves: tuple[object, Curves] = None, {}

    def list_snapshots(self) -> dict[str, Path]:
        """Return the only files that the viewer may load, by name, oldest first."""
        paths = list_snapshots(self.run_directory) if self.run_directory else self._files
        return {escape_surrogates(path.name): path for path in paths}

    def get_path(self, snapshot: str) -> Path:
        if path := self.list_snapshots().get(snapshot):
            return path
        raise UserError("The snapshot no longer exists. Choose another.")

    def get_listing(self) -> dict[str, Any]:
        return {
            "name": escape_surrogates(self.name),
            "is_run": bool(self.run_directory),
            "snapshots": [{"name": name, "kimg": runs.parse_kimg(name)} for name in self.list_snapshots()],
            "curves": self._read_curves(self.run_directory) if self.run_directory else {},
        }

    def _read_curves(self, directory: Path) -> Curves:
        """The files are read again only when their sizes change."""
        sizes = {path: path.stat().st_size for path in directory.glob("*.jsonl")}
        if sizes != self._curves[0]:
            curves = runs.read_curves(directory).items()
            self._curves = (
                sizes,
                {name: points[:: -math.ceil(len(points) / MAX_POINTS)][::-1] for name, points in curves},
            )
        return self._curves[1]


def escape_surrogates(name: str) -> str:
    """Escape the undecodable bytes of a file name, since JSON must be UTF-8."""
    return name.encode(errors="backslashreplace").decode()
