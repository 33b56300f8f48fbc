"""Refuses a recipe in which a file is both trained on and held out, or is trained on twice."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ONLINE_SPLIT_NAMES
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, EmptySplitError, UserError
from hyper_parallel.data.held_out import entries_of
from hyper_parallel.data.indexed.pairs import find_pairs
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.mixture.exclusion import files_named
from hyper_parallel.data.mixture.weights import source_option
from hyper_parallel.data.online.hub import resolve_hub_names
from hyper_parallel.data.online.listing import file_format, find_files
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import split_paths, split_shares
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import full_name, is_remote, spelled_length
from hyper_parallel.trainer.config.data import DatasetConfig

_TOKENS, _RECORDS = ("indexed", "gpt"), ("text", "chat", "preference", "stream", "omni")


class _Claim(NamedTuple):
    """The documents that one split of one source takes from its files.

    shares: the part of each file that it takes, in [0, 1].
    rule: how it finds that part. Shares that do not meet are different documents only under the same rule.
    reading: the options that make documents of a record. Under others, the same record gives other documents.
    """

    source: str | None
    split_name: str
    kind: str
    options: dict[str, Any]
    entries: list[str]
    shares: tuple[float, float]
    rule: Any
    reading: Any

    def __str__(self) -> str:
        return f"the {self.split_name} split of " + source_option(self.source)


def check_overlap(
    configs: Mapping[Any, DatasetConfig],
    split_by: Mapping[Any, str | None],
    join_by: Mapping[Any, str | None],
    opened: Mapping[Any, Dataset],
    storage: Storage,
) -> None:
    """The mappings go by source name, which is None for a lone dataset. `opened` has the sources that are trained on.

    Sources that are trained on may share files if each has its own `where`. What is held out never goes by that.
    Files are listed only where one path lies inside another, and no record is read.
    """
    claims = [claim for name, config in configs.items() for claim in _claims(name, config, split_by[name], storage)]
    # A joined document takes all its members into the split of the first.
    claims = [claim._replace(rule=(claim.rule, join_by.get(claim.source))) for claim in claims]
    claims = [claim for claim in claims if claim.split_name != "train" or claim.source in opened]
    claims.sort(key=lambda claim: claim.split_name != "train")
    for claim in claims:
        if claim.split_name == "train" and claim.kind in _RECORDS and claim.options.get("document", "line") == "line":
            _refuse_two_formats(claim, opened[claim.source].record_finder().files)
    roots = [{_real(full_name(entry)[: spelled_length(entry)]) for entry in claim.entries} for claim in claims]
    where = {name: source.source_limits.where for name, source in opened.items()}
    listed = cache(lambda number: _files(claims[number], opened, storage))
    for first, second in _nested_pairs(roots):
        trained, other = claims[first], claims[second]
        if (
            trained.split_name != "train"
            or not _may_meet(trained, other)
            or (other.split_name == "train" and where[trained.source] != where[other.source])
        ):
            continue
        if shared := sorted(listed(first) & listed(second)):
            files = shared[0] if len(shared) == 1 else f"{len(shared):,} files, such as {shared[0]}"
            effect = "they would be repeated" if other.split_name == "train" else "held-out data would be trained on"
            raise ConfigError(
                f"Both {trained} and {other} take the same documents from {files}, so {effect}. Give them different "
                f"files, or parts of one data.split{' with one join_by' * any(join_by.values())}. "
                "If you mean it, set data.allow_overlap=true."
            )


def _refuse_two_formats(claim: _Claim, files: list[str | None]) -> None:
    """Files whose names differ only in their format's ending are taken for copies, unless each of them is named."""
    by_stem: dict[str, str] = {}
    for file in sorted({file for file in files if file} - set(map(full_name, claim.entries))):
        form = file_format(file)
        stem = file[: file.lower().rindex(form.ending)] if form else file
        if (copy := by_stem.setdefault(stem, file)) != file:
            raise ConfigError(
                f"In {claim}, {copy} and {file} look like the same records in two formats, so they would be repeated. "
                "Choose one by a glob, such as 'corpus/*.parquet'. If they differ, set data.allow_overlap=true."
            )


def _claims(name: str | None, config: DatasetConfig, split_by: str | None, storage: Storage) -> Iterator[_Claim]:
    options = config.target.arguments
    kind = next((each for each in _TOKENS + _RECORDS if DATASET_REGISTRY.get(each) is config.target.callable), None)
    if kind is None or options.get("path") is None:
        return
    rule = {
        None: kind == "stream",
        "position": (kind == "stream", options["path"]),
        "hash": (kind == "stream" or not options.get("cache", True), "hash"),
    }[split_by]
    reading = options.get("text_key"), options.get("keys") or None, config.to_dict()["data_transform"]
    paths = options["path"]
    with suppress(UserError):  # it is reported when the source is opened
        paths = resolve_hub_names(paths, options.get("split"), storage) if kind in _RECORDS else paths
    for split_name in ONLINE_SPLIT_NAMES:
        with suppress(EmptySplitError):
            path, split, part = split_paths(paths, options.get("split"), split_name)
            yield _Claim(name, split_name, kind, options, entries_of(path), split_shares(split, part), rule, reading)


def _may_meet(one: _Claim, other: _Claim) -> bool:
    are_apart = one.rule == other.rule and max(one.shares[0], other.shares[0]) >= min(one.shares[1], other.shares[1])
    return not are_apart and one.reading == other.reading


def _nested_pairs(roots: Sequence[set[str]]) -> list[tuple[int, int]]:
    """The numbers of each two sets where a path of one is a path of the other, lies in it, or adds an ending to it."""
    owners = defaultdict(list)
    for number, own in enumerate(roots):
        for root in own:
            owners[root.rstrip("/")].append(number)
    pairs = {
        (min(one, other), max(one, other))
        for root, numbers in owners.items()
        for mark in re.finditer(r"[/.]|$", root)
        for one in owners.get(root[: mark.start()], ())
        for other in numbers
        if one != other
    }
    return sorted(pairs)


def _files(claim: _Claim, opened: Mapping[Any, Dataset], storage: Storage) -> set[str]:
    options, files = claim.options, []
    for entry in claim.entries:
        with suppress(UserError):  # it is reported when that split is opened
            if claim.kind in _TOKENS:
                tokens = TokenOptions(options.get("token_dtype"), options.get("eod_id"), claim.kind == "gpt")
                files += [pair.name for pair in find_pairs(entry, storage, token_options=tokens)]
            else:
                files += [file.path for file in find_files(entry, storage, document=options.get("document", "line"))]
    exclude = opened[claim.source].source_limits.exclude if claim.split_name == "train" else ()
    excluded = {file for entry in exclude if not entry.record for file in files_named(entry.file, files)}
    return {_real(file) for file in files if file not in excluded}


def _real(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)
