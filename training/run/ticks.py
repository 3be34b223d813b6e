"""Writes each tick's statistics to the terminal, `stats.jsonl` and TensorBoard."""

import logging
import time

from dnnlib.console import format_duration
from torch_utils import devices
from training.components.stats import Summary, summarize_scalars
from training.components.updater import Updater
from training.run.directory import RunDirectory
from training.run.schema import Timeline

log = logging.getLogger(__name__)


class TickLogger:
    """Every rank has one; only rank 0 has a directory."""

    def __init__(self, updater: Updater, timeline: Timeline, directory: RunDirectory | None) -> None:
        self._updater, self._timeline, self._directory = updater, timeline, directory
        self._clock_origin = time.monotonic() - timeline.seconds

    def update_clock(self) -> float:
        self._timeline.seconds = time.monotonic() - self._clock_origin
        return self._timeline.seconds

    def is_due(self) -> bool:
        elapsed_count = self._updater.image_count - self._timeline.tick_image_count
        return self._timeline.tick_count == 0 or elapsed_count >= round(self._updater.config.logging.tick * 1000)

    def log_tick(self) -> None:
        timeline, image_count = self._timeline, self._updater.image_count
        objective_progress = self._updater.objective.get_progress()
        summary = self._updater.stats.pop_summary() | summarize_scalars(objective_progress | self._measure_progress())
        if self._directory:
            self._directory.write_stats(summary, image_count)
            log.info(self._format_line(summary, objective_progress))
        timeline.tick_count += 1
        timeline.tick_image_count, timeline.tick_time, timeline.training_seconds = image_count, timeline.seconds, 0

    def _measure_progress(self) -> dict[str, float]:
        timeline, image_count, now = self._timeline, self._updater.image_count, self.update_clock()
        host_memory, device_memory = devices.get_peak_memory(self._updater.device)
        return {
            "Progress/tick": timeline.tick_count,
            "Progress/kimg": image_count / 1000,
            "Timing/total_sec": now,
            "Timing/sec_per_tick": timeline.training_seconds,
            "Timing/sec_per_kimg": timeline.training_seconds * 1000 / (image_count - timeline.tick_image_count),
            "Timing/maintenance_sec": now - timeline.tick_time - timeline.training_seconds,
            "Resources/cpu_mem_gb": host_memory / 2**30,
            "Resources/peak_gpu_mem_gb": device_memory / 2**30,
        }

    def _format_line(self, summary: Summary, objective_progress: dict[str, float]) -> str:
        mean = {name: entry["mean"] for name, entry in summary.items()}
        tick, kimg, speed = mean["Progress/tick"], mean["Progress/kimg"], mean["Timing/sec_per_kimg"]
        memory = mean["Resources/peak_gpu_mem_gb"] or mean["Resources/cpu_mem_gb"]
        parts = [f"tick {tick:<4d}", f"kimg {kimg:<7.1f}", f"time {format_duration(mean['Timing/total_sec'])}"]
        parts += [f"sec/kimg {speed:<6.1f}", f"memory {memory:.1f} GB"]
        names = [*sorted((name for name in mean if name.endswith("/loss")), reverse=True), *objective_progress]
        parts += [f"{name.split('/', 1)[-1].replace('/', ' ')} {mean[name]:.3f}" for name in names]
        remaining_seconds = speed * max(self._updater.config.run.kimg - kimg, 0)
        return "  ".join([*parts, f"left {format_duration(remaining_seconds)}"] if tick else parts)
