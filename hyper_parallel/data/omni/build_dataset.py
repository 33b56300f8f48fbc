"""The builder of `data=omni`. Pillow, PyAV and transformers are imported only when it runs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.errors import ConfigError, check_bool, check_choice, check_integer
from hyper_parallel.data.fields import MediaLayout, refuse_extras
from hyper_parallel.data.logger import global_rank
from hyper_parallel.data.online.blocks import MAX_RECORD_BYTES
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.hub import resolve_hub_names
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import SplitWeights, split_paths, split_shares
from hyper_parallel.data.storage import Storage, default_cache_dir
from hyper_parallel.data.text.chat_template import TEMPLATE_DATE, templates_of
from hyper_parallel.data.text.corpus import check_options_are_used
from hyper_parallel.data.text.preview import name_files
from hyper_parallel.data.transform import Transform, skip_limit
from hyper_parallel.data.vocabulary import Vocabulary

TokenIds = Mapping[str, int | str] | None
_ABOUT_MEDIA = re.compile(r"(^its |^it has |refuses its |<)(image|video|audio)|media tokens")
_TRANSFORM_OPTIONS = (
    *("train_on", "keys", "roles", "fps", "max_frames", "max_pixels", "max_seconds"),
    *("allow_urls", "patch_cost", "second_cost", "on_unrendered", "special_tokens", "ignore_media_options"),
    *("template_date", "template_options"),
)


@DATASET_REGISTRY.register("omni")
def build_omni_dataset(
    *,
    path: Any = None,
    split: SplitWeights = None,
    train_on: str = "assistant",
    pairs: bool = False,
    keys: Mapping[str, Any] | None = None,
    roles: Mapping[str, str] | None = None,
    on_unrendered: str = "refuse",
    special_tokens: str = "auto",
    template_date: str = TEMPLATE_DATE,
    template_options: Mapping[str, Any] | None = None,
    media_root: str | None = None,
    caption_prompt: str = "",
    processor_options: Mapping[str, Any] | None = None,
    fps: float = 2.0,
    max_frames: int = 32,
    ignore_media_options: Sequence[str] | None = None,
    max_pixels: int = 64_000_000,
    max_seconds: float = 3600.0,
    max_record_bytes: int = MAX_RECORD_BYTES,
    csv_delimiter: str | None = None,
    csv_header_line: int | None = None,
    csv_quotes: bool | None = None,
    allow_urls: Sequence[str] | bool = False,
    patch_cost: float = 0.25,
    second_cost: float = 12.0,
    dummy_media: bool = False,
    input_token_ids: TokenIds = None,
    output_token_ids: TokenIds = None,
    on_error: str = "raise",
    max_skipped: int = 1000,
    measure_workers: int | None = None,
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
    tokenizer: Any = None,
    chat_template: Any = None,
    data_transform: Any = None,
    fields: Mapping[str, str] | None = None,
) -> MeasuredDataset:
    """Conversations with images, video and audio, for the processor that is stored beside `tokenizer`.

    `conf/data/omni.yaml` explains the options. A `data_transform` of your own turns a record into samples that hold
    placeholders and media fields, with the same ids and labels each time. It opens its own media, so the limits and
    the rule on URLs hold only if it uses `MediaDecoder` and `MediaLocator`. It may have these methods:

    - `measure(record)` gives the same samples without their media. Without it, measuring calls the transform.
    - `fingerprint()` gives a string that changes when its output would. Without it, its name and plain attributes
      go into the cache's key.
    - `dummy(modality)` gives a small sample of placeholders and features, for `dummy_media`.

    Its samples may also hold:

    - `encoder_cost` and `patches`, two integers that default to the number of input placeholders;
    - `position_ids` of shape (axes, tokens), which under a Qwen processor are otherwise made from the grids;
    - `loss_mask`, which is folded into `labels` as zero or not zero;
    - `stream_loss_mask`, `router_attention_mask` and `token_types`, for which other samples get 1, 1 and -1. The
      first reaches `loss_inputs`, aligned with `shift_labels`.

    Output placeholders (-201, -301, -401) may be targets, and `get_batch` maps them by `output_token_ids`, in the
    labels too. Input placeholders take the processor's ids; with `input_token_ids` they take those, and no processor
    is loaded.
    """
    options = dict(locals())
    if data_transform is None:  # a transform of the user's may give them itself
        refuse_extras(fields, "omni")
    if find_spec("PIL") is None or find_spec("av") is None:
        raise ConfigError("data=omni needs Pillow and PyAV. Run: pip install 'hyper-parallel[omni]'")
    from hyper_parallel.data.omni.dataset import MeasuredRecords, OmniCorpus, OmniDataset
    from hyper_parallel.data.omni.records import no_media_error
    from hyper_parallel.data.omni.transform import choose_transform, demo_path

    check_bool("data.dummy_media", dummy_media)
    if measure_workers is not None:
        check_integer("data.measure_workers", measure_workers)
    limit = skip_limit(on_error, max_skipped)
    cache_dir = str(cache_dir or default_cache_dir())
    storage = storage or Storage(cache_dir=cache_dir)
    is_training = split_name == "train"
    path, split, split_name = split_paths(resolve_hub_names(path, split, storage), split, split_name)
    split_shares(split, split_name)

    transform, processor = choose_transform(options | {"cache_dir": cache_dir, "storage": storage})
    if data_transform is not None:
        unused = _TRANSFORM_OPTIONS + ("processor_options",) * (processor is None)
        check_options_are_used({name: options[name] for name in unused}, build_omni_dataset.__kwdefaults__ or {})
    if pairs and path is None:
        raise ConfigError("data.pairs=true has no demo data. Set data.path.")
    path = demo_path(cache_dir, processor) if path is None else path
    tokenizer = processor.tokenizer if processor else tokenizer
    inputs = (processor.token_ids if processor else {}) | _token_ids("input", input_token_ids, tokenizer)
    outputs = _token_ids("output", output_token_ids, tokenizer)

    adapter = Transform(transform)
    files = RecordFiles(
        path,
        storage=storage,
        columns=adapter.columns,
        optional_columns=adapter.optional_columns,
        max_record_bytes=max_record_bytes,
        csv_delimiter=csv_delimiter,
        csv_header_line=csv_header_line,
        csv_quotes=csv_quotes,
        skips=bool(limit),
    )
    records = IndexedRecords(files, cache_dir)
    if data_transform is None:
        transform.record_warnings.is_quiet = True  # the totals are judged after the scan
    measure = partial(MeasuredRecords, records, transform, cache_dir, max_skipped=limit, workers=measure_workers)
    measured = measure()
    # Records that were skipped for their media have been reported, and show that the corpus has some.
    has_media = measured.modalities or any(_ABOUT_MEDIA.search(cause) for cause in measured.errors.values())
    if data_transform is None and is_training:
        if global_rank() == 0:
            measured.log_preview(tokenizer, inputs)
        if not has_media:
            raise no_media_error(path)
    layout = adapter.media_layout or (processor.layout() if processor else MediaLayout())
    layout = replace(layout, position_axes=max(layout.position_axes, measured.position_axes))
    if dummy_media:
        layout = _with_dummies(layout, measured.modalities, adapter if adapter.dummy else processor)

    select = partial(OmniDataset, layout=layout, split=split, split_name=split_name)
    dataset = select(measured)
    if data_transform is None:
        dataset.corpus, dataset.notes = OmniCorpus(transform, measure, select), measured.store.summary["notes"]
        if is_training and (cause := files.refusal() or transform.record_warnings.refusal(dataset.notes)):
            dataset.refusal = f"In {name_files([file.path for file in files.files])}: {cause}"
    sides = {"input": inputs, "output": outputs}
    media = {TYPE2INDEX[side][modality]: token for side, ids in sides.items() for modality, token in ids.items()}
    known = Vocabulary.of_tokenizer(tokenizer)._replace(chat_templates=templates_of(transform))
    size = known.size and max([known.size, *(token + 1 for token in media.values())])
    # A model would look for features behind padding that has a placeholder's id.
    pad_id = None if known.pad_id in inputs.values() else known.pad_id
    dataset.declare_vocabulary(known._replace(size=size, pad_id=pad_id, media_token_ids=media))
    return dataset


def _token_ids(side: str, given: TokenIds, tokenizer: Any) -> dict[str, int]:
    """Check `data.input_token_ids` or `data.output_token_ids`, and return each modality's token id."""
    option = f"data.{side}_token_ids"
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"{option}={given!r} must map a modality to a token or its id, such as {{image: 49190}}.")
    ids = {}
    for modality, token in (given or {}).items():
        check_choice(f"A key of {option}", modality, TYPE2INDEX[side])
        if isinstance(token, str):
            if tokenizer is None or token not in tokenizer.get_vocab():
                raise ConfigError(f"{option}.{modality}={token} is no token of tokenizer.name. Give one, or an id.")
            token = tokenizer.convert_tokens_to_ids(token)
        check_integer(f"{option}.{modality}", token, least=0)
        ids[modality] = int(token)
    return ids


def _with_dummies(layout: MediaLayout, modalities: Sequence[str], maker: Any) -> MediaLayout:
    if maker is None:
        raise ConfigError("data.dummy_media needs a processor, or a data.data_transform with a dummy(modality) method.")
    return replace(layout, dummies={TYPE2INDEX["input"][modality]: maker.dummy(modality) for modality in modalities})
