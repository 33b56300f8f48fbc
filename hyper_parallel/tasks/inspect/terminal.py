"""A rank's step in the terminal, cut to a bounded length."""

import re
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from hyper_parallel.data.logger import printable
from hyper_parallel.tasks.inspect.rows import ShownRow, ShownSample
from hyper_parallel.tasks.inspect.text import Stretch
from hyper_parallel.tasks.report import plural

MAX_ROWS, MAX_SAMPLES, MAX_CHARACTERS, _MAX_STRETCHES, _MAX_MEDIA = 8, 4, 480, 12, 4
# A shorter cut would save less than its label takes.
_LEAST_CUT = 20
# Our own marks. Where the data holds one, it is written as an escape.
_MARKS = re.compile("[⟦⟧⟨⟩↵]")


def one_line(text: str) -> str:
    """Text that can neither start a line nor pass for a mark."""
    escaped = _MARKS.sub(lambda found: ascii(found[0])[1:-1], printable(text))
    return escaped.replace("\n", "↵").replace("\t", "\\t")


def print_step(console: Console, title: str, facts: Sequence[str], notes: Sequence[str], rows: list[ShownRow]) -> None:
    console.print(Text(title, "bold"))
    for fact in facts:
        console.print(Text(one_line(fact)))
    for note in notes:
        console.print(Text(f"Note: {one_line(note)}", "yellow"))
    console.print(Text.assemble("Targets are ", *_marked(Stretch("marked like this", True), MAX_CHARACTERS), "."))
    for row in rows[:MAX_ROWS]:
        console.print(Text.assemble("\n", (f"Row {row.number}", "bold"), f"  {row.counts}"))
        for sample in row.samples[:MAX_SAMPLES]:
            _print_sample(console, sample)
        if left := len(row.samples[MAX_SAMPLES:]):
            console.print(Text(f"  ⟨{plural(left, 'more sample')}⟩", "dim"))
    if left := len(rows[MAX_ROWS:]):
        console.print(Text(f"\n⟨{plural(left, 'more row')}⟩", "dim"))


def _print_sample(console: Console, sample: ShownSample) -> None:
    # Unwrapped, so that a path can be copied.
    console.print(
        Text.assemble("  ", (one_line(str(sample.origin)), "cyan"), f"  {one_line(sample.counts)}"), soft_wrap=True
    )
    for medium in sample.media[:_MAX_MEDIA]:
        console.print(Text(f"    {one_line(medium.label)}", "magenta"), soft_wrap=True)
    if left := len(sample.media[_MAX_MEDIA:]):
        console.print(Text(f"    ⟨{left:,} more⟩", "dim"))
    stretches = sample.stretches
    if len(stretches) > _MAX_STRETCHES:
        half = _MAX_STRETCHES // 2
        middle = stretches[half:-half]
        label = f"{sum(len(each.text) for each in middle):,} characters"
        label += ", with targets" * any(each.is_target for each in middle)
        stretches = [*stretches[:half], Stretch(label, False, True), *stretches[-half:]]
    room = _room([len(one_line(stretch.text)) for stretch in stretches])
    text = Text.assemble(*(part for stretch in stretches for part in _marked(stretch, room)))
    for line in text.wrap(console, max(console.width - 4, 20)) if text else ():
        line.rstrip()
        console.print(Text.assemble("    ", line), soft_wrap=True)


def _room(lengths: list[int]) -> int:
    """The characters that a stretch may have, once the short ones have left their share to the long ones."""
    left = MAX_CHARACTERS
    for number, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - number)):
            return share
        left -= length
    return MAX_CHARACTERS


def _marked(stretch: Stretch, room: int) -> list[tuple[str, str]]:
    text, style = one_line(stretch.text), "green" if stretch.is_target else ""
    if stretch.is_label:
        parts = [(f"⟨{text}⟩", "magenta")]
    elif len(text) > room + _LEAST_CUT:
        half = room // 2
        parts = [(text[:half], style), (f"⟨{len(text) - 2 * half:,} characters⟩", "dim"), (text[-half:], style)]
    else:
        parts = [(text, style)]
    return [("⟦", "bold green"), *parts, ("⟧", "bold green")] if stretch.is_target else parts
