"""Writes a run's snapshots and grids."""

import logging
from pathlib import Path

from aliasfree.checkpoints import Provenance, Snapshot, save_snapshot
from aliasfree.checkpoints.naming import format_snapshot_name
from aliasfree.data import Dataset
from training.components.updater import Updater
from training.run.directory import RunDirectory
from training.run.grid import SampleGrid

log = logging.getLogger(__name__)


class SnapshotWriter:
    """Every rank has one; only rank 0 has a directory."""

    def __init__(self, updater: Updater, dataset: Dataset, directory: RunDirectory | None) -> None:
        self._updater, self._dataset, self._directory = updater, dataset, directory
        self._grid = SampleGrid(dataset, updater.config.G, updater.config.run.seed)

    def write_initial_grids(self) -> None:
        if self._directory and not (path := self._directory.path / "reals.png").exists():
            self._grid.save_reals(path)
        if self._updater.iteration == 0:
            self.write_grid("_init")

    def write_grid(self, suffix: str) -> Path | None:
        self._updater.graphs.release_graphs()  # Grids and metrics need the memory of their pool.
        if self._directory is None:
            return None
        self._grid.save_fakes(self._updater.ema.G, path := self._directory.path / f"fakes{suffix}.png")
        return path

    def write_snapshot(self, stamp: str) -> None:
        if self._directory:
            objective, path = self._updater.objective, self._directory.path / format_snapshot_name(stamp)
            networks = {name: objective.networks[name] for name in (["G", "D"] if self._updater.config.D else ["G"])}
            provenance = self._build_provenance()
            for suffix, ema in self._updater.emas.items():
                if suffix:  # First, so that a snapshot exists only with all of its EMAs.
                    ema_path = path.with_name(format_snapshot_name(stamp, suffix))
                    save_snapshot(Snapshot(ema.G, provenance=provenance), ema_path)
            extras = {"augment_pipe": objective.get_augment_state(), "provenance": provenance}
            save_snapshot(Snapshot(self._updater.ema.G, **networks, **extras), path)  # type: ignore[arg-type]
            log.info("Saved %s", path)

    def prune_snapshots(self) -> None:
        if self._directory and (keep_count := self._updater.config.logging.keep_snapshots):
            self._directory.snapshots.prune(keep_count, self._updater.image_count)

    def _build_provenance(self) -> Provenance:
        config, labels = self._updater.config, self._dataset.labels
        return Provenance(
            kimg=self._updater.image_count / 1000,
            training_set_kwargs={
                "path": Path(config.data.data).name,  # Snapshots are published, so the rest stays in the run directory.
                "use_labels": config.data.cond,
                "xflip": config.data.mirror,
                "max_size": len(self._dataset),
                "resolution": max(config.G.img_size),
                "random_seed": config.run.seed,
            },
            class_names=labels.class_names if labels else (),
            vector_labels=labels is not None and labels.values.ndim > 1,
            ancestors=config.identity.ancestors,
        )
