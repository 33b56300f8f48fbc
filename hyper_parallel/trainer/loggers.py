"""`train.loggers`: a step's metrics for TensorBoard and Weights & Biases, which are extras."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hyper_parallel.data.errors import ConfigError, check_choice
from hyper_parallel.data.hashing import fingerprint


class TensorBoardLogger:
    """Writes to the run's `tensorboard` folder, and hides what a killed run wrote after `step`."""

    def __init__(self, run: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)

    def write(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self._writer.close()


class WandbLogger:
    """One W&B run for a run's folder. Its `WANDB_` variables choose the project and the mode."""

    def __init__(self, run: Path, step: int) -> None:
        import wandb

        self._run = wandb.init(dir=str(run), id=fingerprint(str(run.resolve())), resume="allow")
        # Its own step cannot go back, as ours does after a kill.
        self._run.define_metric("*", step_metric="step")

    def write(self, metrics: Mapping[str, Any]) -> None:
        self._run.log(dict(metrics))

    def close(self) -> None:
        self._run.finish()


LOGGERS: dict[str, Any] = {"tensorboard": TensorBoardLogger, "wandb": WandbLogger}


def check_loggers(names: Sequence[str], installed: bool = False) -> None:
    for name in names:
        check_choice("train.loggers", name, LOGGERS)
        if installed and find_spec(name) is None:
            raise ConfigError(f"train.loggers={name} needs its package: pip install 'hyper-parallel[{name}]'")
