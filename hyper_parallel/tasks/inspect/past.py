"""The run that `task.run` and `task.state` name: its settings, and its latest state."""

import json
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from hyper_parallel.data.errors import ConfigError, StateError, check_bool
from hyper_parallel.distributed_data.run_order import EarlierOrderError
from hyper_parallel.distributed_data.state import read_values
from hyper_parallel.migrations.configs import is_of_earlier_order
from hyper_parallel.tasks.inspect.history import readable
from hyper_parallel.tasks.inspect.trainer_checkpoints import MAX_STATE_BYTES, read_trainer_checkpoint
from hyper_parallel.trainer.checkpoint import MANIFEST, Checkpoint, list_checkpoints, named_checkpoints
from hyper_parallel.trainer.run_folder import accept_job, run_folder
from hyper_parallel.trainer.run_settings import read_run_config, run_settings


class Past:
    """cfg: the run's config under this command's overrides, which `changed` lists; with no run, the command's own."""

    def __init__(self, args: DictConfig, run: str | None, state: str | None, trust_run: bool) -> None:
        check_bool("task.trust_run", trust_run)
        self.folder = None if run is None else Path(str(run)).expanduser()
        if self.folder is not None and self.folder.resolve() == run_folder().resolve():
            raise ConfigError("task.run is this job's own folder, whose config it would replace. Unset hydra.run.dir.")
        accept_job()
        self.cfg, self.changed = args, list[str]()
        if self.folder is not None:
            self.cfg, _, changed, _ = run_settings(self.folder, args, trust_run)
            self.changed = [key for key in changed if not key.startswith("model.")]
        self.state = None if state is None else read_state(Path(str(state)).expanduser(), "task.state")

    def check_order(self, loader: Any) -> None:
        """Refuse a run that has no state and was in an earlier release's order. A state says that itself."""
        if self.folder is None or loader.source.gives_rows or not is_of_earlier_order(read_run_config(self.folder)):
            return
        if self.latest_state() is None:
            raise EarlierOrderError(
                f"An earlier release ran {self.folder}, in an order that this one does not have. Use that release."
            )

    def latest_state(self) -> dict[str, Any] | None:
        found = [] if self.state or self.folder is None else readable(list_checkpoints(self.folder))
        return found[-1].loader if found else self.state


def read_state(path: Path, option: str) -> dict[str, Any]:
    """A loader's state, from a JSON file that holds one, a checkpoint or a run's folder, ours or another trainer's."""
    if path.is_dir():
        # Another trainer's folders may have the names of ours.
        found = named_checkpoints(path)
        if found and (found[-1] / MANIFEST).exists():
            return Checkpoint.read(found[-1]).loader
        if (state := read_trainer_checkpoint(path, option)) is None:
            raise StateError(f"{option}={path} holds no checkpoint.")
        read_values(state)
        return state
    try:
        if path.stat().st_size > MAX_STATE_BYTES:
            raise ValueError(f"it has over {MAX_STATE_BYTES >> 20} MiB")
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StateError(f"{option}={path} must be json.dump of a loader's state_dict(): {error}") from error
    state = saved.get("loader", saved) if isinstance(saved, dict) else saved
    read_values(state)
    return state
