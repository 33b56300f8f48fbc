"""A rank's step as a page, whole."""

from collections.abc import Sequence
from pathlib import Path

from hyper_parallel.tasks.inspect.rows import ShownRow
from hyper_parallel.tasks.report import write_template


def write_step_page(path: Path, title: str, facts: Sequence[str], notes: Sequence[str], rows: list[ShownRow]) -> None:
    write_template(path, "inspect.html", title, facts=facts, notes=notes, rows=rows)
