"""What a run shows: a bar on a terminal, plain lines elsewhere, and a closing summary."""

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from hyper_parallel.trainer.launch.failure import printable

SECONDS_BETWEEN_LINES = 2


class StepDisplay:
    """Shows the metrics of steps. `total` is the last step, where that is known."""

    def __init__(self, step: int, total: int | None) -> None:
        self._total, self._printed, self._held = total, -float("inf"), ""
        console = Console()
        columns = (MofNCompleteColumn(), BarColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, refresh_per_second=4) if console.is_terminal else None
        if self._bar is not None:
            self._task = self._bar.add_task("", completed=step, total=total)
            self._bar.start()

    def show(self, metrics: dict[str, Any]) -> None:
        losses = [f"{name.replace('_', ' ')} {metrics[name]:.4f}" for name in ("loss", "valid_loss") if name in metrics]
        text = "  ".join([*losses, f"{metrics['tokens_per_second']:,.0f} tokens/s"])
        self._held = f"step {metrics['step']}{f'/{self._total}' if self._total else ''}  {text}"
        if self._bar is not None:
            self._bar.update(self._task, completed=metrics["step"], description=text)
            if "valid_loss" in metrics:
                self._bar.console.out(self._held, highlight=False)
        elif "valid_loss" in metrics or time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
            self._print()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._held:
            self._print()

    def _print(self) -> None:
        print(self._held, flush=True)
        self._printed, self._held = time.monotonic(), ""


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
        ("Waiting for data", f"{summary['data_wait_share']:.1%} of the time"),
    ]
    if summary["skipped_records"]:
        rows.append(("Skipped records", f"{summary['skipped_records']:,}"))
    if summary["lost_samples"]:
        rows.append(("Lost samples", f"{summary['lost_samples']:,}, with {summary['lost_tokens']:,} tokens"))
    for name, counts in summary.get("sources", {}).items():
        share = counts["tokens"] / max(summary["tokens"], 1)
        rows.append((f"Source {name}", f"{counts['tokens']:,} tokens ({share:.1%})"))
    rows.append(("Run folder", summary["folder"]))
    if "exit_code" in summary:
        rows.append(("Stopped", f"to go on, add \"train.resume='{summary['folder']}'\" to the same command"))
    width = max(len(name) for name, _ in rows)
    print("\n".join(printable(f"{name:<{width}}  {value}") for name, value in rows), flush=True)
