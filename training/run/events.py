"""TensorBoard's event files. Its own writer has a thread that hides failures, so records are appended directly."""

import time
from collections.abc import Mapping
from pathlib import Path

EVENTS = "events.out.tfevents.aliasfree"


class EventWriter:
    """Writes a new file, which makes TensorBoard drop the earlier files' points from `purge_step` on.

    A running TensorBoard follows a file by its offset, so a file is never truncated.
    """

    def __init__(self, directory: Path, purge_step: int) -> None:
        count = len(list(directory.glob(f"{EVENTS}*")))
        suffixes = [int(path.suffix[1:]) for path in directory.glob(f"{EVENTS}.*") if path.suffix[1:].isdecimal()]
        # TensorBoard reads the files in the order of their names.
        self._path = directory / (f"{EVENTS}.{max(suffixes, default=0) + 1:05d}" if count else EVENTS)
        self._purge_step = purge_step

    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        start = {"step": self._purge_step, "session_log": SessionLog(status=SessionLog.START)}
        header = [{"file_version": "brain.Event:2"}, start, start]  # TensorBoard ignores the first START of a run.
        summary = {"value": [{"tag": name, "simple_value": value} for name, value in values.items()]}
        with self._path.open("ab") as file:
            for fields in [*([] if file.tell() else header), {"step": step, "summary": summary}]:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
