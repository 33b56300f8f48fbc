"""Chooses, repeats and joins documents by their attributes, without copying a token.

`with_attributes` tells a dataset where its attributes are, and `select_documents` evaluates a `where` and a `repeats`
over them. The dataset keeps all of its documents: it is the order that passes over those with no copy.
The modules that need Arrow are imported only by a run that has these options.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from hyper_parallel.data.attributes.sql import Query, read_sql
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.layout import AttributeFiles
from hyper_parallel.data.logger import global_rank, warn_once
from hyper_parallel.data.map_style import as_dataset
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.storage import Storage

ATTRIBUTE_KEYS = ("attributes", "join_by")


def with_attributes(
    dataset: Any,
    option: str = "data",
    storage: Storage | None = None,
    attributes: Any = None,
    join_by: str | None = None,
    where: Any = None,
) -> Any:
    """The dataset under the options of these names. `option` names its section in messages.

    `where` matters here only with `join_by`, where it says which documents are joined.
    """
    paths = [] if attributes is None else [attributes] if isinstance(attributes, str | PathLike) else attributes
    if not isinstance(paths, Sequence) or not all(isinstance(path, str | PathLike) and path for path in paths):
        raise ConfigError(f"{option}.attributes must be a file, a glob or a folder, or a list of these.")
    for name in ["attributes"] * bool(paths) + ["join_by"] * (join_by is not None):
        dataset = as_dataset(dataset)
        if isinstance(dataset, StreamDataset):
            raise ConfigError(
                f"{option}.{name} needs each record's number, which a stream does not know. In a stream, where and "
                "repeats read a record's own columns. Use data=text or data=chat, or prepare the files."
            )
        if dataset.gives_rows or dataset.source_names:
            raise ConfigError(f"{option}.{name} belongs to a source of documents, and not to data=gpt or a blend.")
    if isinstance(dataset, Dataset) and (paths or dataset.attribute_files is None):
        dataset.attribute_files = AttributeFiles(tuple(map(str, paths)), storage or Storage())
    if join_by is None:
        return dataset
    from hyper_parallel.data.attributes.join import join_documents

    return join_documents(dataset, join_by, read_sql(f"{option}.where", where), option)


def select_documents(dataset: Any, where: str | None, repeats: str | None, seed: int, option: str = "data") -> Any:
    """How often each document comes in a pass: a `DocumentCopies`, or for a stream a `StreamCopies`.

    Every rank calls it. One builds the index, and the others wait for it in the cache.
    """
    from hyper_parallel.data.attributes.copies import Evaluation
    from hyper_parallel.data.attributes.join import JoinedDataset
    from hyper_parallel.data.attributes.stream import StreamCopies

    query = Query(option, where, repeats)
    if isinstance(dataset, StreamDataset):
        return StreamCopies(dataset, query, seed)
    sizes = shards.sizes if (shards := dataset.shards()) else [len(dataset)]
    if isinstance(dataset, JoinedDataset):
        found = dataset.groups.select(where, repeats, seed, sizes)
    else:
        files = dataset.attribute_files or AttributeFiles((), Storage())
        found = Evaluation(dataset.record_layout(), files, query, seed, option).index(sizes)
    if found.totals.nulls and global_rank() == 0:
        warn_once(
            f"{query.name} gives null for {found.totals.nulls:,} documents, which are left out. To keep them, or to "
            "leave them out without this warning, give the column a value with coalesce()."
        )
    return found
