"""What each source's `where` and `repeats` keep, for a plan."""

from typing import Any

import numpy as np

from hyper_parallel.data.mixture.stream_reader import StreamReader
from hyper_parallel.distributed_data.run_order import RunOrder
from hyper_parallel.tasks.report import percent, plural

SELECTION_HEADER = ("Selection", "Documents", "Of all", "Tokens", "Of all", "Tokens a pass")


def count_selections(order: RunOrder) -> list[dict[str, Any]]:
    """For each source that has a `where` or a `repeats`, and each that a phase gives it: what it keeps of the split.

    `documents` and `tokens` are those chosen, of `all_documents` and `all_tokens`; `pass_` counts have every copy.
    Tokens are None for records that are tokenised as they are read. `is_sample` marks a stream's first records.
    """
    mixture, found = order.mixture, {}
    for phase in order.phases:
        for key, rule in order.settings_of(phase, mixture).rules.items():
            head = {"source": mixture.name_of(key), **rule._asdict(), "start": phase.start}
            if (key, rule) not in found:
                found[key, rule] = head | _count(mixture.readers[key], rule)
    return list(found.values())


def _count(reader: Any, rule: Any) -> dict[str, Any]:
    if is_sample := isinstance(reader, StreamReader):
        copies = reader.first_copies(rule)
        documents = [int(np.count_nonzero(copies)), len(copies), int(copies.sum())]
        tokens, nulls = [None] * 3, None
    else:
        selection = reader.selection(rule)
        totals, nulls = selection.totals, selection.totals.nulls
        documents = [sum(selection.counts[:1]), totals.documents, sum(selection.counts)]
        tokens = [totals.chosen_tokens, totals.tokens, totals.repeated_tokens]
    names = (f"{prefix}{unit}" for unit in ("documents", "tokens") for prefix in ("", "all_", "pass_"))
    return dict(zip(names, documents + tokens, strict=True)) | {"nulls": nulls, "is_sample": is_sample}


def _name(selection: dict[str, Any]) -> str:
    return str(selection["source"] + f" from token {selection['start']:,}" * bool(selection["start"]))


def selection_rows(summary: dict[str, Any]) -> list[tuple[str, ...]]:
    def cells(selection: dict[str, Any], unit: str) -> tuple[str, str]:
        if (kept := selection[unit]) is None:
            return "-", "-"
        return "-" if selection["is_sample"] else f"{kept:,}", percent(kept / max(selection[f"all_{unit}"], 1))

    return [
        (
            f"{_name(each)}: " + ", repeats ".join(filter(None, (each["where"] or "all", each["repeats"]))),
            *cells(each, "documents"),
            *cells(each, "tokens"),
            "-" if each["pass_tokens"] is None else f"{each['pass_tokens']:,}",
        )
        for each in summary.get("selections", ())
    ]


def selection_notes(selections: list[dict[str, Any]]) -> list[str]:
    return [
        f"{_name(each)} is a stream, so the share that it keeps is that of its first {each['all_documents']:,} records."
        if each["is_sample"]
        else f"{_name(each)} leaves out {plural(each['nulls'], 'document')} for which where or repeats gave null."
        for each in selections
        if each["is_sample"] or each["nulls"]
    ]


def kept_in_words(summary: dict[str, Any]) -> str:
    """A phrase for each selection, to add to a job's line in a sweep."""
    phrases = []
    for each, row in zip(summary.get("selections", ()), selection_rows(summary), strict=True):
        documents = f"about {row[2]} of its documents" if each["is_sample"] else f"{row[1]} documents ({row[2]})"
        tokens = "" if each["tokens"] is None else f" and {row[3]} tokens ({row[4]})"
        phrases.append(f"; {_name(each)} keeps {documents}{tokens}")
    return "".join(phrases)
