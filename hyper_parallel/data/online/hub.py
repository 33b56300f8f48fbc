"""Finds the files of each split of a Hugging Face Hub dataset, by its card or else by their names. No script is run."""

import os
import re
from collections.abc import Mapping
from posixpath import normpath
from typing import Any

import yaml

from hyper_parallel.data.errors import ConfigError, DataError, suggest
from hyper_parallel.data.held_out import for_split, split_named
from hyper_parallel.data.logger import tell_once
from hyper_parallel.data.online.listing import TEXT_ENDINGS, file_format, find_files
from hyper_parallel.data.splits import SplitWeights
from hyper_parallel.data.storage import Storage

_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*))(?P<revision>@[\w./-]+)?"
    r"(?::(?P<config>[^/:]*)(?:/(?P<split>[\w.-]+))?)?"
)
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
# A config's other keys are options of a reader in `datasets`, which would give other records than ours.
_CONFIG_KEYS = {"config_name", "data_files", "data_dir", "default", "description", "version", "features"}
_CONFIG_KEYS |= {"sep", "delimiter"}  # ours are taken from the file

FilesBySplit = dict[str, list[str]]


def resolve_hub_names(path: Any, split: SplitWeights, storage: Storage) -> Any:
    """`path`, with URLs for each `org/name[@revision][:config[/split]]` in it.

    A name alone becomes a mapping of its train, valid and test files, unless `split` is to divide it. As an entry of a
    list or of a mapping, it gives one split.
    """
    if isinstance(path, Mapping):
        return {name: _files_for(each, name, storage) for name, each in path.items()}
    if (name := _hub_name(path)) is None or name["split"] or split is not None:
        return _files_for(path, "train", storage)
    by_split = _list_splits(name, storage)
    held_out = {ours: own[0] for ours in ("valid", "test") if (own := _splits_for(ours, by_split))}
    chosen = {"train": _choose_split(name, "train", by_split), **held_out}
    tell_once(f"data.path={path} is a dataset of the Hub. Its splits are {', '.join(by_split)}.")
    return {ours: by_split[own] for ours, own in chosen.items()}


def _hub_name(path: Any) -> re.Match[str] | None:
    """A path that could be on this machine is never taken for a name, so a misspelt one is not sent anywhere."""
    name = _NAME.fullmatch(path) if isinstance(path, str) else None
    if name is None or name["revision"] or name["config"] is not None:
        return None if name and os.path.lexists(path) else name
    is_file = file_format(path) is not None or os.path.splitext(path)[1] in TEXT_ENDINGS
    return None if is_file or os.path.isdir(name["owner"]) else name


def _files_for(path: Any, split_name: str, storage: Storage) -> Any:
    entries = path if isinstance(path, list | tuple) else [path]
    if not any(map(_hub_name, entries)):
        return path
    files = []
    for entry in entries:
        if name := _hub_name(entry):
            by_split = _list_splits(name, storage)
            files += by_split[_choose_split(name, split_name, by_split)]
        else:
            files.append(entry)
    return files


def _splits_for(split_name: str, by_split: FilesBySplit) -> list[str]:
    return [own for own in by_split if split_named(own) == split_name]


def _choose_split(name: re.Match[str], split_name: str, by_split: FilesBySplit) -> str:
    if name["split"] in by_split:
        return name["split"]
    own = _splits_for(split_name, by_split)
    if len(by_split) == 1 and split_name == "train" and not _find_split_word(next(iter(by_split)), ("valid", "test")):
        own = list(by_split)
    if len(own) == 1 and not name["split"]:
        return own[0]
    stem = f"{name['repo']}{name['revision'] or ''}:{name['config'] or ''}"
    raise ConfigError(
        f"data.path={name.string} has no split called {name['split'] or split_name}, only {', '.join(by_split)}. "
        f"Name one, as in data.path={stem}/{next(iter(by_split))}, or in data.path={{train: ..., valid: ...}}."
    )


def _list_splits(name: re.Match[str], storage: Storage) -> FilesBySplit:
    root = f"hf://datasets/{name['repo']}{name['revision'] or ''}"
    try:
        card = _read_card(f"{root}/README.md", storage)
        config = _choose_config(name, card)
        if not card and storage.exists(f"{root}/{name['name']}.py"):
            raise ConfigError(
                f"data.path={name.string} is made by a script, and none is run. Name its files by a URL under {root}, "
                f"or the Hub's own conversion: {root.partition('@')[0]}@refs/convert/parquet/CONFIG/train."
            )
        folder = f"{root}/{config.get('data_dir') or ''}".rstrip("/")
        if config.get("data_files") is None:
            return _group_by_name(folder, _find(folder, [""], storage))
        return {own: _find(folder, patterns, storage) for own, patterns in _patterns(config["data_files"]).items()}
    except (TypeError, KeyError, AttributeError, yaml.YAMLError) as error:
        raise DataError(
            f"The configs in {root}/README.md cannot be read ({error!r}). Name its files by a URL."
        ) from None
    except DataError as error:
        raise type(error)(
            f"data.path={name.string} is not on this machine, so it was looked for on the Hugging Face Hub. {error} "
            "A private or gated dataset needs HF_TOKEN."
        ) from None


def _read_card(url: str, storage: Storage) -> dict[str, Mapping[str, Any]]:
    """The configs in a card's YAML header, by name."""
    text = storage.read_bytes(url).decode("utf-8-sig", "replace") if storage.exists(url) else ""
    header = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    configs = (yaml.safe_load(header[1]) or {}).get("configs") if header else None
    return {str(each["config_name"]): each for each in configs or () if isinstance(each, Mapping)}


def _choose_config(name: re.Match[str], card: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
    card = card or {"default": {}}
    defaults = [own for own, each in card.items() if len(card) == 1 or own == "default" or each.get("default")]
    wanted = name["config"] or (defaults[0] if len(defaults) == 1 else "")
    if wanted not in card:
        fault = f"has no config {wanted}.{suggest(wanted, card)}" if wanted else "has no default config."
        raise ConfigError(
            f"data.path={name.string} {fault} It has {len(card)}: {', '.join(list(card)[:30])}. "
            f"Name one, as in data.path={name['repo']}{name['revision'] or ''}:{next(iter(card))}."
        )
    if options := sorted(card[wanted].keys() - _CONFIG_KEYS):
        raise ConfigError(
            f"The card of {name['repo']} reads its config {wanted} with the option {options[0]}, which we do not have. "
            "Pass what datasets.load_dataset gives to build_dataloader(dataset=...), or name it in data.source."
        )
    return card[wanted]


def _patterns(data_files: Any) -> dict[str, list[str]]:
    """The globs of each split, from any of the forms that a card's `data_files` may have."""
    entries: Any = [data_files] if isinstance(data_files, str) else data_files
    by_split = {"train": entries} if isinstance(entries[0], str) else {each["split"]: each["path"] for each in entries}
    return {str(own): [path] if isinstance(path, str) else path for own, path in by_split.items()}


def _find(folder: str, patterns: list[str], storage: Storage) -> list[str]:
    """The data files that these globs match, whatever they are called. None lies outside the folder."""
    globs = [folder + normpath("/" + pattern.lstrip("/")).rstrip("/") for pattern in patterns]
    return list(dict.fromkeys(file.path for each in globs for file in find_files(for_split(each, None), storage)))


def _find_split_word(text: str, among: tuple[str, ...] = ("test", "valid", "train")) -> str | None:
    """The split that a word in `text` names. A file that is named for two is held out."""
    named = set(map(split_named, re.split(r"[-._ \d/]", text)))
    return next((each for each in among if each in named), None)


def _group_by_name(folder: str, files: list[str]) -> FilesBySplit:
    """The Hub's rules where no card says: `data/SPLIT-00000-of-00001`, or else folders' names, or else files' names."""
    names = [file[len(folder) + 1 :] for file in files]
    for splits in (
        [shard[1] if (shard := _SHARD.fullmatch(name)) else None for name in names],
        [_find_split_word(name[: name.rfind("/") + 1]) for name in names],
        [_find_split_word(name[name.rfind("/") + 1 :]) for name in names],
        ["train"] * len(names),
    ):
        if any(splits):
            break
    by_split: FilesBySplit = {}
    for file, own in zip(files, splits, strict=True):
        if own is None:
            tell_once(f"{file} is in none of the dataset's splits, so it is not read.")
        else:
            by_split.setdefault(own, []).append(file)
    return by_split
