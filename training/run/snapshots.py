"""The snapshots in a run directory: which are the run's own, which is the best, and which may be deleted."""

import json
from contextlib import suppress
from pathlib import Path

from aliasfree.checkpoints import container, native
from aliasfree.checkpoints.naming import format_ema_suffix, format_snapshot_name, list_snapshots
from aliasfree.checkpoints.runs import BEST, read_best_record
from dnnlib.errors import UserError
from dnnlib.files import atomic_path
from metrics import records
from metrics.evaluation import Record
from training.config.resolved import ResolvedConfig


def format_stamp(image_count: int, previous_count: int | None) -> str:
    """The kimg in a file name. If the previous snapshot has the same kimg, the remaining images follow."""
    kimg, images = divmod(image_count, 1000)
    is_repeated = previous_count is not None and previous_count // 1000 == kimg
    return f"{kimg:06d}_{images:03d}" if is_repeated else f"{kimg:06d}"


class SnapshotIndex:
    def __init__(self, directory: Path, config: ResolvedConfig) -> None:
        self.directory, self._config = directory, config

    def list_own(self) -> dict[Path, int]:
        """The image count of each snapshot that this run wrote, oldest first. A user's copies are not among them."""
        counts = {path: self._read_image_count(path) for path in list_snapshots(self.directory)}
        return {path: count for path, count in counts.items() if count is not None}

    def read_best(self) -> Record | None:
        return read_best_record(self.directory)

    def write_best(self, record: Record) -> None:
        with atomic_path(self.directory / BEST) as temporary:
            temporary.write_text(json.dumps(record, indent=2) + "\n")

    def prune(self, keep_count: int, image_count: int) -> None:
        """Of the snapshots up to `image_count`, delete all but the newest `keep_count` and the best."""
        best = self.read_best()
        ranking_metric = records.find_ranking_metric(self._config.logging.metrics)
        if best is None and ranking_metric and records.get_results_path(self.directory, ranking_metric).exists():
            return  # Any of them may be the best, until the next evaluation names it again.
        for path in [path for path, count in self.list_own().items() if count <= image_count][:-keep_count]:
            files = self._list_files(path)
            if best is None or best["snapshot_pkl"] not in files:
                for name in reversed(files):
                    path.with_name(name).unlink(missing_ok=True)

    def check_not_ahead(self, image_count: int) -> None:
        """A killed run leaves at most one snapshot after its state, with no result. Training would replace others."""
        later = [path for path, count in self.list_own().items() if count > image_count]
        if len(later) > 1 or (later and (self.read_best() or {}).get("snapshot_pkl") in self._list_files(later[0])):
            raise UserError(
                f"The training state in {self.directory} is older than {later[-1].name}, which resuming would replace. "
                "Give `outdir` with another directory to fork the run."
            )

    def _list_files(self, snapshot: Path) -> list[str]:
        """The names of a snapshot and of its extra EMAs."""
        suffixes = "", *map(format_ema_suffix, self._config.optimizer.extra_ema_kimg)
        return [snapshot.with_stem(snapshot.stem + suffix).name for suffix in suffixes]

    def _read_image_count(self, path: Path) -> int | None:
        """None unless the header has this run's networks and seed, and a kimg that gives the file's name."""
        with suppress(OSError, UserError, LookupError, TypeError, AttributeError):
            header = container.read_container(path, native.FORMAT, native.VERSION)[0]
            count = round(header["provenance"]["kimg"] * 1000)
            names = [format_snapshot_name(format_stamp(count, previous)) for previous in (None, count)]
            has_config = header["G"].items() <= self._config.G.model_dump(mode="json").items()
            has_seed = header["provenance"]["training_set_kwargs"]["random_seed"] == self._config.run.seed
            if path.name in names and has_config and has_seed:
                return count
        return None
