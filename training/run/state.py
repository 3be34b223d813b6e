"""The training state: one file, replaced atomically, from which a run continues as if it had never stopped."""

from pathlib import Path

from torch import Tensor

from aliasfree.checkpoints import container
from dnnlib.errors import UserError
from torch_utils import distributed
from training.components.updater import Updater
from training.config.resolved import ResolvedConfig
from training.run.directory import STATE, RunDirectory
from training.run.external_code import check_external_code, find_external_code
from training.run.schema import FORMAT, VERSION, StateHeader, Timeline


def save_state(updater: Updater, timeline: Timeline, directory: RunDirectory | None) -> None:
    """Every rank must call this, with the updater's statistics reduced."""
    tensors = updater.state_dict()
    if directory:
        directory.check_lock()
        header = StateHeader(
            plan=updater.config.flatten(),
            timeline=timeline,
            moments=updater.stats.moments,
            log_lengths=directory.sync_logs(),
            external_code=find_external_code(updater),
        )
        _write_state(directory.path, header, tensors)


def read_state(run_directory: Path) -> tuple[StateHeader, dict[str, Tensor]]:
    try:
        values, tensors = container.read_container(run_directory / STATE, FORMAT, VERSION)
        return StateHeader.parse(values, "its header is not valid"), tensors
    except UserError as error:
        reason = str(error).rstrip(".")
        raise UserError(f"Cannot load {run_directory / STATE}: {reason}. Or `resume` a snapshot file.") from error


def write_fork(parent: Path, config: ResolvedConfig, run_directory: Path) -> None:
    """Copy the state of the run `parent` to a new run, which has none of its snapshots or logs."""
    header, tensors = read_state(parent)
    timeline = header.timeline.model_copy(update={"snapshot_image_count": None, "pending_stamp": None})
    _write_state(run_directory, StateHeader(plan=config.flatten(), timeline=timeline, moments=header.moments), tensors)


def restore_state(updater: Updater, directory: RunDirectory | None) -> Timeline:
    """Give every rank the directory's state if it has one, and otherwise rank 0's."""
    state = {name: tensor.cpu() for name, tensor in updater.state_dict().items()}
    header = StateHeader(plan={})
    with distributed.synchronize_errors():
        if directory and (directory.path / STATE).exists():
            header, stored = read_state(directory.path)
            check_external_code(header.external_code, updater)
            state = _match_tensors(stored, state, directory.path / STATE)
        if directory:
            image_count = int(state["trainer.iteration"]) * updater.config.optimizer.batch
            directory.snapshots.check_not_ahead(image_count)
            directory.rewind_logs(header.log_lengths, image_count)
    updater.load_state_dict({name: distributed.broadcast_tensor(tensor) for name, tensor in state.items()})
    updater.stats.moments, timeline = distributed.broadcast_object((header.moments, header.timeline))
    return timeline


def _write_state(run_directory: Path, header: StateHeader, tensors: dict[str, Tensor]) -> None:
    container.write_container(run_directory / STATE, FORMAT, VERSION, header.model_dump(mode="json"), tensors)


def _match_tensors(stored: dict[str, Tensor], initial: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Versions 1 and 2 have no loss scales, nor has a run in another precision. Those start afresh."""
    for name in sorted(name for name in stored.keys() | initial.keys() if not name.startswith("loss_scale.")):
        if name not in stored or name not in initial or stored[name].shape != initial[name].shape:
            raise UserError(
                f"Cannot load {path}: its tensor {name} does not match the networks that are built now. "
                "Restore the code that wrote it, or `resume` a snapshot file."
            )
    return {name: stored.get(name, tensor) for name, tensor in initial.items()}
