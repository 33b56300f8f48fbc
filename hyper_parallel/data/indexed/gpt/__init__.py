"""The builder of `data=gpt`: Megatron's data options to Megatron's samples, in Megatron's order."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import ONLINE_SPLIT_COUNT, ONLINE_SPLIT_NAMES
from hyper_parallel.data.demo import demo_indexed
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_bool, check_choice, check_integer
from hyper_parallel.data.fields import refuse_extras
from hyper_parallel.data.hashing import spread
from hyper_parallel.data.indexed.gpt.dataset import GPTDataset
from hyper_parallel.data.indexed.gpt.tables import MAX_ENTRIES, normalize
from hyper_parallel.data.indexed.gpt.windows import BlendedWindows, Corpus, CorpusWindows
from hyper_parallel.data.indexed.pairs import warn_of_tokenizers
from hyper_parallel.data.indexed.token_file import TokenOptions
from hyper_parallel.data.logger import logger, warn_once
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import SplitWeights
from hyper_parallel.data.storage import Storage, default_cache_dir

# Each takes up to ten mappings, of the 65,530 that Linux allows a process by default.
MAX_CORPORA = 4096
_LARGEST_ID = (1 << 63) - 1


@DATASET_REGISTRY.register("gpt")
def build_gpt_dataset(
    *,
    path: Any = None,
    split: SplitWeights = None,
    num_samples: int | Sequence[int | None] | None = None,
    consumed_samples: int = 0,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    eod_mask_loss: bool = False,
    eod_id: int | str | None = None,
    token_dtype: str | None = None,
    masked_id: int | None = None,
    blend_surplus: float = 0.005,
    split_name: str = "train",
    seq_len: int = 512,
    seed: int = 1234,
    storage: Storage | None = None,
    cache_dir: str | None = None,
    fields: Mapping[str, str] | None = None,
) -> GPTDataset:
    """Documents shuffled, joined and cut into windows of `seq_len` + 1 tokens, and the windows shuffled.

    These are the samples of Megatron's `GPTDataset`, in its order. `conf/data/gpt.yaml` explains the options.
    """
    refuse_extras(fields, "gpt")
    flags = {
        "reset_position_ids": reset_position_ids,
        "reset_attention_mask": reset_attention_mask,
        "eod_mask_loss": eod_mask_loss,
    }
    for name, value in flags.items():
        check_bool(f"data.{name}", value)
    options = TokenOptions(token_dtype, eod_id, eod_has_other_use=True)
    eod_id = None if isinstance(eod_id, str) else eod_id
    if masked_id is not None:
        check_integer("data.masked_id", masked_id, least=0, most=_LARGEST_ID)
    check_choice("split", split_name, ONLINE_SPLIT_NAMES)
    check_integer("packing.seq_len", seq_len)
    check_integer("seed", seed, least=0, most=2**32 - 1)
    check_integer("data.consumed_samples", consumed_samples, least=0)
    if isinstance(blend_surplus, bool) or not isinstance(blend_surplus, int | float) or not 0 <= blend_surplus <= 100:
        raise ConfigError(f"data.blend_surplus={blend_surplus!r} must be a number from 0 to 100, such as 0.005.")
    size = _size_of_split(num_samples, split_name)
    cache_dir = cache_dir or (storage.cache_dir if storage else default_cache_dir())

    path = demo_indexed(cache_dir) if path is None else path
    corpora, weights = _open_corpora(path, split, split_name, storage or Storage(cache_dir=cache_dir), options)
    if flag := next((name for name, value in flags.items() if value), None):
        if eod_id is None:
            eod_id = _find_eod_id(corpora, flag)
        elif (last := _common_last_token(corpora[:1])) not in (None, eod_id):
            warn_once(
                f"data.{flag} goes by data.eod_id={eod_id}, and the documents that were looked at in "
                f"{corpora[0].name} all end in {last}. Check data.eod_id."
            )
    if masked_id is not None and masked_id == eod_id:
        raise ConfigError("data.masked_id is data.eod_id. Unset it: Megatron ignores such a pad token too.")
    source = _open_windows(corpora, weights, size, blend_surplus, int(seq_len), int(seed), cache_dir)

    first = int(consumed_samples) if split_name == "train" else 0
    if first >= len(source):
        raise ConfigError(
            f"data.consumed_samples={first} is past the last of {len(source)} samples. "
            "Set data.num_samples to the Megatron run's --train-samples, or --train-iters x --global-batch-size."
        )
    if first and size is None:
        logger.warning("data.consumed_samples is set without data.num_samples, on which Megatron's order depends.")
    return GPTDataset(source, **flags, eod_id=eod_id, masked_id=masked_id, first_position=first)


def _size_of_split(num_samples: Any, split_name: str) -> int | None:
    sizes = (
        list(num_samples) if isinstance(num_samples, Sequence) and not isinstance(num_samples, str) else [num_samples]
    )
    if len(sizes) > ONLINE_SPLIT_COUNT:
        raise ConfigError(f"data.num_samples={sizes} must be one count, or up to three for train, valid and test.")
    for size in sizes:
        if size is not None:
            check_integer("data.num_samples", size, least=0, most=MAX_ENTRIES)
    size = dict(zip(ONLINE_SPLIT_NAMES, sizes, strict=False)).get(split_name)
    if size == 0:
        raise EmptySplitError(f"data.num_samples gives {split_name} no samples. Unset it for one epoch.")
    return None if size is None else int(size)


def parse_blend(path: Any) -> tuple[list[str], list[float] | None]:
    """The corpora and weights of `a`, `[a,b]` or `[0.3,a,0.7,b]`."""
    items = [path] if isinstance(path, str | os.PathLike) else list(path) if isinstance(path, Sequence) else []
    weights = [_as_number(item) for item in items[::2]]
    weighted = len(items) % 2 == 0 and None not in weights
    names = items[1::2] if weighted else items
    if not names or not all(isinstance(name, str | os.PathLike) and name for name in names):
        raise ConfigError(
            f"data.path={path} must be a prefix, a list of them, or a weight before each one: [0.3,a,0.7,b]."
        )
    if len(names) > MAX_CORPORA:
        raise ConfigError(f"data.path lists {len(names):,} corpora, over the limit of {MAX_CORPORA:,}. Merge some.")
    numbers = [weight for weight in weights if weight is not None]
    if weighted and not (all(weight > 0 for weight in numbers) and sum(numbers) < math.inf):
        raise ConfigError(f"The weights in data.path={path} must be finite and above 0. Leave out an unused corpus.")
    return [os.fspath(name) for name in names], numbers if weighted else None


def _as_number(item: Any) -> float | None:
    try:
        return None if isinstance(item, bool) else float(item)
    except (TypeError, ValueError):
        return None


def _open_corpora(
    path: Any, split: SplitWeights, split_name: str, storage: Storage, options: TokenOptions
) -> tuple[list[Corpus], list[float] | None]:
    by_split = isinstance(path, Mapping)
    if by_split:
        from hyper_parallel.data.online.files import split_paths

        path, split, split_name = split_paths(path, split, split_name)
    names, weights = parse_blend(path)
    corpora = {name: Corpus(name, split, split_name, storage, options) for name in dict.fromkeys(names)}
    warn_of_tokenizers(pair for corpus in corpora.values() for pair in corpus.sequences.pairs)
    # Megatron ignores the weight of a split's only corpus, but makes a blend of [1.0,a] that serves all splits.
    return [corpora[name] for name in names], None if by_split and len(names) == 1 else weights


def _open_windows(
    corpora: Sequence[Corpus],
    weights: Sequence[float] | None,
    size: int | None,
    surplus: float,
    seq_len: int,
    seed: int,
    cache_dir: str,
) -> CorpusWindows | BlendedWindows:
    if weights is None:
        if len(corpora) == 1:
            return CorpusWindows(corpora[0], seq_len, seed, size, cache_dir)
        parts = [CorpusWindows(corpus, seq_len, seed, None, cache_dir) for corpus in corpora]
        lengths = [len(part) for part in parts]
        return BlendedWindows(parts, lengths, None if size is None else min(size, sum(lengths)), cache_dir)
    if size is None:
        size = max(sum(corpus.windows_an_epoch(seq_len) for corpus in corpora), 1)
    shares = normalize(weights).tolist()
    wanted = [math.ceil(size * share) for share in shares]
    parts = [
        CorpusWindows(corpus, seq_len, seed, math.ceil(count * (1 + surplus)), cache_dir)
        for corpus, count in zip(corpora, wanted, strict=True)
    ]
    return BlendedWindows(parts, shares, sum(wanted), cache_dir)


def _common_last_token(corpora: Sequence[Corpus]) -> int | None:
    last_tokens: set[int] = set()
    for corpus in corpora:
        indices = spread(len(corpus.sequences), 64)
        stops = corpus.sequences.metadata(indices).tokens
        last_tokens |= set(corpus.sequences.read_tokens(indices, np.maximum(stops - 1, 0), stops).tokens.tolist())
    return last_tokens.pop() if len(last_tokens) == 1 else None


def _find_eod_id(corpora: Sequence[Corpus], flag: str) -> int:
    """The token that task=prepare ends documents with. In other files a common last token is only a hint."""
    common = _common_last_token(corpora)
    if common is not None and all(pair.manifest for corpus in corpora for pair in corpus.sequences.pairs):
        return common
    hint = "" if common is None else f" The documents that were looked at all end in {common}."
    raise ConfigError(f"data.{flag}=true needs data.eod_id, the tokenizer's end-of-document token.{hint}")
