"""A plan's summary in words, for the terminal and the page."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hyper_parallel.data.disk import format_size
from hyper_parallel.data.logger import printable
from hyper_parallel.tasks.plan.budget import PHASE_HEADER, RUN_HEADER, phase_rows, run_heading, run_rows
from hyper_parallel.tasks.plan.context_ranks import context_rows
from hyper_parallel.tasks.plan.selections import SELECTION_HEADER, kept_in_words, selection_rows
from hyper_parallel.tasks.report import percent, plural

SOURCE_HEADER = ("Source", "Samples", "Tokens", "Of samples", "Of tokens", "Passes")


def heading(summary: dict[str, Any]) -> str:
    ranks, rows = summary["dp_size"], summary["global_batch_size"] // summary["dp_size"]
    return (
        f"{plural(ranks, 'rank')} x {plural(rows, 'row')} x {summary['seq_len']:,} tokens a step; "
        f"packing={summary['packing']}, balance={summary['balance']}"
    )


def one_line(summary: dict[str, Any]) -> str:
    extent = "" if summary["whole_epoch"] else " (part of the epoch)"
    dropped = f", {percent(summary['dropped_share'])} of tokens dropped" * bool(summary["dropped_tokens"])
    kept = printable(kept_in_words(summary))
    return f"{plural(summary['steps'], 'step')}{extent}, score {summary['score']:.3f}{dropped}{kept}"


def figure_rows(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's name, value and context."""

    def count(name: str, key: str, context: str) -> tuple[str, str, str]:
        return name, f"{summary[key]:,}", context if summary[key] else ""

    def of_read(kind: str) -> str:
        share = percent(summary[f"{kind}_tokens"] / max(summary["tokens_read"], 1))
        return f"{share} of those read"

    def samples(kind: str) -> str:
        return plural(summary[f"{kind}_samples"], "sample")

    def idle(name: str, key: str, meeting: str) -> tuple[str, str, str]:
        unbalanced = percent(summary[f"unbalanced_{key}"])
        return name, percent(summary[key]), f"{unbalanced} without balancing; ranks meet {meeting}"

    targets = "" if summary["targets"] is None else f"{summary['targets']:,} are targets"
    rows = [
        count(
            "Steps in the epoch" if summary["whole_epoch"] else "Steps planned",
            "steps",
            plural(summary["rows"], "row"),
        ),
        count("Tokens read", "tokens_read", f"in {plural(summary['samples_read'], 'sample')}"),
        count("Tokens delivered", "tokens", targets),
        count("Padding", "padding", f"{percent(summary['padding_share'])} of all positions"),
        count("Split tokens", "split_tokens", f"{of_read('split')}, in {samples('split')}"),
        count("Truncated tokens", "truncated_tokens", f"{of_read('truncated')}, from {samples('truncated')}"),
        count("Dropped tokens, in all", "dropped_tokens", f"{of_read('dropped')}; {samples('dropped')} whole"),
    ]
    if shared := summary.get("shared_tokens"):
        share = percent(shared / summary["tokens"])
        fate = "which context ranks compute again" if "context" in summary else "not computed again"
        rows.insert(3, count("Shared tokens", "shared_tokens", f"{share} of those delivered, {fate}"))
    if summary["dropped_targets"]:
        rows.append(count("Dropped targets", "dropped_targets", f"{summary['truncated_targets']:,} by truncation"))
    if summary["oversized_samples"]:
        rows.append(count("Oversized samples", "oversized_samples", "each in a row of its own"))
    if summary["skipped_records"]:
        rows.append(count("Skipped records", "skipped_records", "unusable, under data.on_error=skip"))
    return [
        *rows,
        idle("Idle share", "idle_share", "once a step"),
        idle("Idle in lockstep", "lockstep_idle_share", "at every micro-batch"),
        ("Score", f"{summary['score']:.3f}", f"{summary['unbalanced_score']:.3f} without balancing"),
        *context_rows(summary),
        *(_store_rows(summary["store"]) if "store" in summary else ()),
    ]


def _store_rows(store: dict[str, Any]) -> list[tuple[str, str, str]]:
    nodes, counted = store["nodes"], store["estimated_after_step"]
    extent = f"in {plural(store['steps'], 'step')}" + (f", estimated from the first {counted:,}" if counted else "")
    caches = f"{plural(nodes, 'node')} with {format_size(store['cache_size'])} of cache"
    return [
        (
            "Requests to the store",
            f"{store['requests']:,}",
            f"{extent}; {store['requests'] // nodes:,} a node, on {caches}",
        ),
        (
            "Bytes from the store",
            format_size(store["bytes"]),
            f"{store['bytes'] / max(store['bytes_used'], 1):.2f} times those used; "
            f"{format_size(store['bytes'] // nodes)} a node, "
            f"and each copies {format_size(store['index_bytes'])} of index",
        ),
    ]


def source_rows(summary: dict[str, Any]) -> list[tuple[str, ...]]:
    sources = summary.get("sources", {})
    samples = sum(source["samples"] for source in sources.values())
    return [
        (
            name,
            f"{source['samples']:,}",
            f"{source['tokens']:,}",
            percent(source["samples"] / max(samples, 1)),
            percent(source["tokens"] / max(summary["tokens"], 1)),
            "<1" if source["passes"] is None else f"{source['passes']:,.{2 if source['passes'] >= 0.1 else 4}f}",
        )
        for name, source in sources.items()
    ]


def print_plan(console: Console, summary: dict[str, Any]) -> None:
    if run := summary.get("run"):
        console.print(Text(run_heading(run), "bold"))
        for header, rows in ((RUN_HEADER, run_rows(run)), (PHASE_HEADER, phase_rows(run))):
            if rows:
                _print_table(console, header, rows)
        console.print()
    console.print(Text(printable(heading(summary)), "bold"), end="\n\n")
    figures = Table(box=None, show_header=False, pad_edge=False)
    figures.add_column(no_wrap=True)
    figures.add_column(justify="right", style="bold", no_wrap=True)
    figures.add_column()
    for row in figure_rows(summary):
        figures.add_row(*map(Text, row))
    console.print(figures)
    if "sources" in summary:
        _print_table(console, SOURCE_HEADER, source_rows(summary))
    if "selections" in summary:
        _print_table(console, SELECTION_HEADER, selection_rows(summary))
    console.print()
    for note in ["Score is useful tokens per unit of predicted time; higher is better.", *summary["notes"]]:
        console.print(Text(note))


def _print_table(console: Console, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(header[0], overflow="fold")
    for name in header[1:]:
        table.add_column(name, justify="right", no_wrap=True)
    for cells in rows:
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console.print("", table)
