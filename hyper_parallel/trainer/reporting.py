"""Reports a run's metrics: to `metrics.jsonl`, TensorBoard, W&B and the terminal."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hyper_parallel.data.disk import disk_errors
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import printable
from hyper_parallel.data.progress import ProgressDisplay


class MetricsFile:
    """Appends a line per step after `step`. Lines that a killed run wrote past its checkpoint are removed first."""

    def __init__(self, run: Path, step: int) -> None:
        self._path = run / "metrics.jsonl"
        with self._explained():
            self._file = self._path.open("a+b")
        self._file.seek(0)
        kept = 0
        for line in self._file:
            if not _is_before(line, step):
                break
            kept += len(line)
        self._file.truncate(kept)

    def write(self, metrics: dict[str, Any]) -> None:
        with self._explained():
            self._file.write(json.dumps(metrics).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        with self._explained():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._explained():
            self._file.close()

    def _explained(self) -> AbstractContextManager[None]:
        return disk_errors(self._path, "hydra.run.dir")


def _is_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except ValueError:
        return False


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


def check_loggers_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise ConfigError(f"train.loggers={name} needs its package: pip install 'hyper-parallel[{name}]'")


class StepDisplay:
    """Shows the metrics of steps. `total` is the last step, where that is known."""

    def __init__(self, step: int, total: int | None) -> None:
        self._of_total = f"/{total}" if total else ""
        self._display = ProgressDisplay(total, step, is_output=True)

    def show(self, metrics: dict[str, Any]) -> None:
        losses = [
            f"{name.replace('_', ' ')} {metrics[name]:.4f}"
            for name in ("loss", "margin", "valid_loss")
            if name in metrics
        ]
        parts = [f"step {metrics['step']}{self._of_total}", *losses, f"{metrics['tokens_per_second']:,.0f} tokens/s"]
        self._display.show("  ".join(parts), metrics["step"], keep="valid_loss" in metrics)

    def close(self) -> None:
        self._display.close()


def print_summary(summary: dict[str, Any]) -> None:
    rows = [("Steps", f"{summary['steps']:,}, ending at step {summary['step']:,}")]
    if summary["loss"] is not None:
        rows.append(("Loss", f"{summary['first_loss']:.4f} -> {summary['loss']:.4f}"))
    if summary["valid_loss"] is not None:
        rows.append(("Validation loss", f"{summary['valid_loss']:.4f}"))
    rows += [
        ("Tokens", f"{summary['tokens']:,} at {summary['tokens_per_second']:,.0f} tokens/s"),
        ("Padding", f"{summary['padding_share']:.2%}"),
        ("Dropped tokens", f"{summary['dropped_tokens']:,}"),
    ]
    if summary.get("dropped_targets"):
        samples = f"{summary['truncated_samples']:,} samples truncated, {summary['dropped_samples']:,} dropped"
        rows.append(("Dropped targets", f"{summary['dropped_targets']:,}; {samples}"))
    if "startup_seconds" in summary:
        rows.append(("Start-up", f"{summary['startup_seconds']:,.1f} s until the first batch"))
    rows.append(("Waiting for data", f"{summary['data_wait_share']:.1%} of the time after that"))
    if summary.get("lockstep_idle_share"):
        idle = (
            f"{summary['idle_share']:.1%} if ranks meet once a step, {summary['lockstep_idle_share']:.1%} in lockstep"
        )
        rows.append(("Predicted idle", idle))
    if summary["skipped_records"]:
        rows.append(("Skipped records", f"{summary['skipped_records']:,}"))
    if "tied_pairs" in summary:
        rows.append(("Tied pairs", f"{summary['tied_pairs']:,} in the data, which are left out"))
    if summary["lost_samples"]:
        rows.append(("Lost samples", f"{summary['lost_samples']:,}, with {summary['lost_tokens']:,} tokens"))
    for name, counts in summary.get("sources", {}).items():
        share = counts["tokens"] / max(summary["tokens"], 1)
        seen, loss = (summary.get("tokens_seen") or {}).get(name), summary.get(f"valid_loss/{name}")
        more = f", {seen:,} in the whole run" if seen not in (None, counts["tokens"]) else ""
        more += "" if loss is None else f", validation loss {loss:.4f}"
        rows.append((f"Source {name}", f"{counts['tokens']:,} tokens ({share:.1%}){more}"))
    rows += [(name.title(), summary[name]) for name in ("adapter", "model") if name in summary]
    rows.append(("Run folder", summary["folder"]))
    if "exit_code" in summary:
        rows.append(("Stopped", f"to go on, run with \"train.resume='{summary['folder']}'\""))
    width = max(len(name) for name, _ in rows)
    print("\n".join(printable(f"{name:<{width}}  {value}") for name, value in rows), flush=True)
