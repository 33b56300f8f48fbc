"""The builders of `data=indexed`, `text`, `chat`, `preference` and `stream`."""

from collections.abc import Mapping
from typing import Any

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.fields import refuse_extras
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.indexed.demo import demo_indexed
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.online.blocks import MAX_RECORD_BYTES
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import SplitWeights
from hyper_parallel.data.storage import Storage, default_cache_dir
from hyper_parallel.data.text.chat_template import TEMPLATE_DATE
from hyper_parallel.data.text.corpus import RecordCorpus
from hyper_parallel.data.text.media_handover import omni_options


@DATASET_REGISTRY.register("indexed")
def build_indexed_text_dataset(
    *,
    path: Any = None,
    split: SplitWeights = None,
    token_dtype: str | None = None,
    eod_id: int | str | None = None,
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
    fields: Mapping[str, str] | None = None,
) -> IndexedDataset:
    """`data=indexed`: Megatron .bin/.idx pairs, such as task=prepare writes, and other tools' token files.

    A prefix wins over a folder of the same name. All eight dtypes are read, and files may differ in dtype.
    A bare pair does not give its vocabulary's size, so `model=tiny` scans it for the largest id.
    Index entries are checked when their document is planned or read; `IndexedDataset.check()` tries all.
    """
    refuse_extras(fields, "indexed")
    if path is None:
        path = demo_indexed(cache_dir or default_cache_dir())
    storage, options = storage or Storage(cache_dir=cache_dir), TokenOptions(token_dtype, eod_id)
    return IndexedDataset(path, split=split, split_name=split_name, storage=storage, token_options=options)


@DATASET_REGISTRY.register("text")
def build_online_text_mapping_dataset(
    *,
    path: Any = None,
    source: Any = None,
    split: SplitWeights = None,
    cache: bool = True,
    text_key: str | None = None,
    special_tokens: str = "auto",
    on_error: str = "raise",
    max_skipped: int = 1000,
    max_record_bytes: int = MAX_RECORD_BYTES,
    csv_delimiter: str | None = None,
    csv_header_line: int | None = None,
    csv_quotes: bool | None = None,
    document: str = "line",
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
    tokenizer: Any = None,
    chat_template: Any = None,
    data_transform: Any = None,
    fields: Mapping[str, str] | None = None,
) -> Dataset:
    """`data=text`: plain text, one document a record, from the files of `path` or the map-style dataset `source`.

    With neither, it reads demo data. With `cache` the records are tokenised once, and otherwise as they are read.
    A `data_transform` replaces the built-in one. The other arguments are the `data.` options of those names.
    """
    return RecordCorpus(kind="text", **locals()).mapping()


@DATASET_REGISTRY.register("chat")
def build_online_chat_mapping_dataset(
    *,
    path: Any = None,
    source: Any = None,
    split: SplitWeights = None,
    cache: bool = True,
    train_on: str = "assistant",
    keys: Mapping[str, Any] | None = None,
    roles: Mapping[str, str] | None = None,
    on_unrendered: str = "refuse",
    special_tokens: str = "auto",
    template_date: str = TEMPLATE_DATE,
    template_options: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    max_skipped: int = 1000,
    max_record_bytes: int = MAX_RECORD_BYTES,
    csv_delimiter: str | None = None,
    csv_header_line: int | None = None,
    csv_quotes: bool | None = None,
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
    tokenizer: Any = None,
    chat_template: Any = None,
    data_transform: Any = None,
    fields: Mapping[str, str] | None = None,
) -> Dataset:
    """`data=chat`: conversations, with the loss on the turns that `train_on` picks.

    The arguments are those of `data=text` and of `TextConversationTransform`.
    """
    return _conversations("chat", locals())


@DATASET_REGISTRY.register("preference")
def build_preference_dataset(
    *,
    path: Any = None,
    source: Any = None,
    split: SplitWeights = None,
    cache: bool = True,
    keys: Mapping[str, Any] | None = None,
    roles: Mapping[str, str] | None = None,
    on_unrendered: str = "refuse",
    special_tokens: str = "auto",
    template_date: str = TEMPLATE_DATE,
    template_options: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    max_skipped: int = 1000,
    max_record_bytes: int = MAX_RECORD_BYTES,
    csv_delimiter: str | None = None,
    csv_header_line: int | None = None,
    csv_quotes: bool | None = None,
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
    tokenizer: Any = None,
    chat_template: Any = None,
    data_transform: Any = None,
    fields: Mapping[str, str] | None = None,
) -> Dataset:
    """`data=preference`: pairs of a chosen and a rejected answer to one history, with the options of `data=chat`."""
    return _conversations("preference", locals())


def _conversations(kind: str, options: Mapping[str, Any]) -> Dataset:
    corpus = RecordCorpus(kind=kind, **options)
    try:
        if (own := omni_options(kind, options, corpus)) is None:
            return corpus.mapping()
        dataset = DATASET_REGISTRY.get("omni")(**own)
    except DataError as error:
        error.corpus = None if corpus.built_in is None or isinstance(error, StoreError) else corpus
        raise
    dataset.corpus = corpus  # a run that an earlier release began goes on without the media
    return dataset


@DATASET_REGISTRY.register("stream")
def build_online_iterable_dataset(
    *,
    path: Any = None,
    kind: str = "text",
    split: SplitWeights = None,
    interleave: int = 16,
    text_key: str | None = None,
    document: str = "line",
    train_on: str = "assistant",
    keys: Mapping[str, Any] | None = None,
    roles: Mapping[str, str] | None = None,
    on_unrendered: str = "refuse",
    special_tokens: str = "auto",
    template_date: str = TEMPLATE_DATE,
    template_options: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    max_skipped: int = 1000,
    max_record_bytes: int = MAX_RECORD_BYTES,
    csv_delimiter: str | None = None,
    csv_header_line: int | None = None,
    csv_quotes: bool | None = None,
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
    tokenizer: Any = None,
    chat_template: Any = None,
    data_transform: Any = None,
    fields: Mapping[str, str] | None = None,
) -> Dataset:
    """`data=stream`: raw files, read as they are needed with no pass over them first.

    `kind` is text, chat, preference, or identity for token ids, and says which of the options apply.
    `interleave` is how many blocks a shuffled window draws from.
    """
    options = dict(locals())
    del options["interleave"]
    return RecordCorpus(**options).stream(interleave)
