"""What a past run has recorded: where a replay may start, and what it must agree with."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.run_order import EarlierOrderError
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.state import STATE_VERSION, Cursor, State
from hyper_parallel.trainer.checkpoint import Checkpoint, list_checkpoints, named_checkpoints


class Mismatch(StateError):
    """The replay is not what the run did."""


class RunLog:
    """A run as far as `step` is concerned. Its config holds only the settings of its last start.

    logged: that step's line of metrics.jsonl.  before, after: the nearest checkpoints that do and do not precede it.
    ranks: the processes of its last start, if it ended in good order.  compared: the steps that `check` has seen.
    """

    def __init__(self, folder: Path, step: int, resume: str | None, state: dict[str, Any] | None = None) -> None:
        self.step, self.compared = step, 0
        self.logged: dict[str, Any] | None = None
        self._tokens: dict[int, int] = {}
        first = self._read_metrics(folder / "metrics.jsonl")
        if resume is not None and first is not None and step < first:
            raise ConfigError(
                f"{folder} begins at step {first:,}: it resumed {resume}, whose settings may have been others. "
                f"For step {step:,}, give task.run that run's folder."
            )
        checkpoints = readable(list_checkpoints(folder))
        if resume is not None and first is not None:
            # The earlier run may have gone on by itself since.
            checkpoints = [
                each for each in readable(named_checkpoints(Path(resume))) if each.step < first
            ] + checkpoints
        self.before = next((each for each in reversed(checkpoints) if each.step < step), None)
        self.after = next((each for each in checkpoints if each.step >= step), None)
        self._given, self._latest = state, checkpoints[-1] if checkpoints else None
        self.ranks: int | None = None
        with suppress(OSError, ValueError, LookupError, TypeError):
            self.ranks = int(json.loads((folder / "summary.json").read_bytes())["ranks"])

    @property
    def dp_size(self) -> int | None:
        """The data-parallel ranks at that step, if it is logged."""
        return None if self.logged is None else self.logged.get("dp_size")

    def _read_metrics(self, path: Path) -> int | None:
        """Returns the first logged step. A killed run may leave half a line at the end."""
        with suppress(FileNotFoundError), path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, LookupError, TypeError):
                    metrics = json.loads(line)
                    self._tokens[int(metrics["step"])] = metrics["tokens"]
                    if metrics["step"] >= self.step:
                        self.logged = metrics if metrics["step"] == self.step else None
                        break
        return min(self._tokens, default=None)

    def start(self, simulator: Simulator, follows: bool = False) -> Cursor:
        """The checkpoint before the step, or the beginning. Either way, the data must be what the run had.

        follows: the changes in the latest state's history hold, and not the settings of the last start.
        """
        order, latest = simulator.schedule.order, self._given or (self._latest and self._latest.loader)
        try:
            before = self.before and simulator.open_state(self.before.loader)
            if follows and latest:
                return order.rewind(simulator.open_state(latest), self.step, before.cursor if before else None)
            if before:
                return order.resume(before, quiet=True)
            if self.after is not None:
                order.resume(simulator.open_state(self.after.loader), quiet=True)
        except EarlierOrderError:
            raise
        except StateError as error:
            raise Mismatch(f"Its checkpoint does not fit: {error}") from error
        return order.start()

    def check(self, block: Block) -> None:
        """Compare each step's tokens, up to the wanted one, with those that were logged."""
        counts = block.step_tokens.tolist()
        for step, tokens in zip(range(block.start.step + 1, self.step + 1), counts, strict=False):
            if step in self._tokens:
                self.compared += 1
                if self._tokens[step] != tokens:
                    raise Mismatch(
                        f"It logged {self._tokens[step]:,} tokens at step {step:,}, and these settings give {tokens:,}."
                    )

    def can_arrive(self, within: int) -> bool:
        """Whether a checkpoint in today's format follows the step within so many steps."""
        after = self.after
        return after is not None and after.step - self.step <= within and after.loader["version"] == STATE_VERSION

    def arrives(self, block: Block) -> bool:
        """Whether the replay stands where the next checkpoint does. The block must hold that checkpoint's step."""
        assert self.after is not None
        cursor = block.cursor(self.after.step - block.start.step)
        return cursor[:8] == State.from_dict(self.after.loader).cursor[:8]


def readable(paths: list[Path]) -> list[Checkpoint]:
    """A damaged checkpoint only costs a longer replay, which is checked like any other."""
    found = []
    for path in paths:
        with suppress(StateError):
            found.append(Checkpoint.read(path))
    return found
