"""A source's `fim` option, checked against its data and turned into token ids."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset, MeasuredDataset
from hyper_parallel.data.errors import ConfigError, check_number, suggest
from hyper_parallel.data.hashing import spread
from hyper_parallel.data.metadata import SampleTable, measure_sample
from hyper_parallel.data.mixture.fim import check_plain
from hyper_parallel.data.mixture.position import Fim
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.text.build_tokenizer import build_tokenizer

_DEFAULTS = {"rate": 0.5, "spm_rate": 0.5, "tokens": None}
_EXAMPLE = "{rate: 0.5, tokens: [<fim_prefix>, <fim_middle>, <fim_suffix>]}"
_PROBED = 64


def check_fim(option: str, given: Any) -> dict[str, Any]:
    """The option's values, with their defaults. `option` names its section in messages. It reads no data."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option}.fim={given} must be like {_EXAMPLE}.")
    for name in given.keys() - _DEFAULTS.keys():
        raise ConfigError(
            f"{option}.fim.{name} is not an option.{suggest(name, _DEFAULTS)} It takes: {', '.join(_DEFAULTS)}."
        )
    values: dict[str, Any] = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    for name in ("rate", "spm_rate"):
        check_number(f"{option}.fim.{name}", values[name], zero=True)
        if values[name] > 1:
            raise ConfigError(f"{option}.fim.{name}={values[name]} is a share, so it must be at most 1.")
    tokens = values["tokens"]
    is_list = isinstance(tokens, Sequence) and not isinstance(tokens, str) and all(map(_is_token, tokens))
    if not is_list or not len(tokens) == len(set(tokens)) == 3:
        raise ConfigError(
            f"{option}.fim.tokens={tokens} must be three different names or ids, for the prefix, the middle and the "
            f"suffix, as in {_EXAMPLE}."
        )
    return values


def _is_token(token: Any) -> bool:
    is_id = isinstance(token, Integral) and not isinstance(token, bool) and 0 <= int(token) < 1 << 31
    return is_id or isinstance(token, str)


def with_fim(dataset: Dataset, option: str, given: Any, find_tokenizer: Callable[[], Any] = lambda: None) -> Dataset:
    """The dataset, with `fim` set unless `given` is None. With no tokenizer, names go by the one that prepared it."""
    if given is None or not (values := check_fim(option, given))["rate"]:
        return dataset
    for is_there, cause in (
        (dataset.gives_rows, "data=gpt gives windows over several. Use data=indexed with packing=concat"),
        (dataset.has_groups or dataset.has_pairs, "this has pairs or groups of turns. Unset it"),
        (dataset.media_layout is not None, "this has media. Unset it"),
    ):
        if is_there:
            raise ConfigError(f"{option}.fim rearranges documents of plain text, and {cause}.")
    documents, tokenizer = _probe(dataset, option), find_tokenizer()
    if tokenizer is None:
        with suppress(ConfigError):
            tokenizer = build_tokenizer(dataset.tokenizer_name)
    markers = [_find_id(option, token, tokenizer) for token in values["tokens"]]
    size = max(dataset.vocab_size or 0, 0 if tokenizer is None else len(tokenizer))
    # With no tokenizer, the size of records that came as ids is only what their largest id shows.
    if size and max(markers) >= size and (tokenizer is not None or dataset.vocab_fingerprint):
        raise ConfigError(
            f"{option}.fim.tokens has the id {max(markers):,}, and the vocabulary has {size:,} ids. Add the three "
            "tokens to the tokenizer, and give that as tokenizer.name."
        )
    if dataset.vocab_size and max(markers) >= dataset.vocab_size:
        dataset.vocab_size = max(size, max(markers) + 1)
    ends = (_find_end(documents, place, tokenizer, name) for place, name in ((0, "bos_token_id"), (-1, "eos_token_id")))
    dataset.fim = Fim(float(values["rate"]), float(values["spm_rate"]), *markers, *ends)
    return dataset


def largest_marker(dataset: Dataset) -> int:
    """The largest id that `fim` adds to a dataset or to a blend's sources, or 0."""
    sources = getattr(dataset, "opened", {None: dataset}).values()
    return max((max(each.fim.prefix, each.fim.middle, each.fim.suffix) for each in sources if each.fim), default=0)


def _probe(dataset: Any, option: str) -> list[tuple[int, int]]:
    """The first and the last id of a few documents, which must be plain text."""
    if isinstance(dataset, MeasuredDataset):
        indices = spread(len(dataset), _PROBED)
        check_plain(option, metadata := dataset.metadata(indices))
        # Only the first and the last token of each, since a document may be a whole file.
        indices, lengths = indices[metadata.tokens > 0], metadata.tokens[metadata.tokens > 0]
        firsts, lasts = (list(dataset.read(indices, starts, starts + 1)) for starts in (0 * lengths, lengths - 1))
    else:
        is_stream = isinstance(dataset, StreamDataset)
        items = dataset.first_records.records[:_PROBED] if is_stream else spread(len(dataset), _PROBED).tolist()
        firsts = lasts = [each for own in dataset.load(items) if not isinstance(own, Exception) for each in own]
    samples: list[Any] = firsts + lasts
    if not all(isinstance(sample, Mapping) and "input_ids" in sample for sample in samples):
        raise ConfigError(f"{option}.fim rearranges input_ids, which these samples lack. Unset it.")
    table = SampleTable.of(list(map(measure_sample, samples)))
    check_plain(option, table.metadata(np.arange(len(table))))
    if fields := sorted({name for each in samples for name, value in each.items() if np.ndim(value)} - {"input_ids"}):
        raise ConfigError(f"{option}.fim moves input_ids alone, and these samples also have {fields[0]}. Unset one.")
    ids = [sample["input_ids"] for sample in samples]
    ends = zip(ids[: len(firsts)], ids[len(firsts) :], strict=True)
    return [(int(first[0]), int(last[-1])) for first, last in ends if len(first)]


def _find_id(option: str, token: str | int, tokenizer: Any) -> int:
    if not isinstance(token, str):
        return int(token)
    if tokenizer is None:
        raise ConfigError(
            f"{option}.fim.tokens names {token}, and no tokenizer is known. Set tokenizer.name, or give ids."
        )
    if (found := tokenizer.get_vocab().get(token)) is None:
        hint = suggest(token, tokenizer.get_added_vocab())
        raise ConfigError(f"{option}.fim.tokens names {token}, which is no token of the tokenizer.{hint}")
    return found


def _find_end(documents: Sequence[tuple[int, int]], place: int, tokenizer: Any, name: str) -> int:
    """The token that marks a document's start or end, or -1.

    It is the one that most documents have at that place, unless the tokenizer knows it as a word.
    """
    token, count = (Counter(ends[place] for ends in documents).most_common(1) or [(-1, 0)])[0]
    token = token if count > max(len(documents) / 2, 1) else -1
    if tokenizer is None or token in (*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()):
        return token
    return -1 if (own := getattr(tokenizer, name)) is None else own
