"""Finds the columns of a record that hold its media, and those that only look as if they did."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import column_names, dig, find_column, is_missing, structure_of
from hyper_parallel.data.online.tar_reader import is_member

MODALITIES = tuple(TYPE2INDEX["input"])
_EXTENSIONS = {
    f".{ending}": modality
    for modality, endings in {
        "image": "jpg jpeg jfif png webp gif bmp tif tiff avif ppm pgm heic",
        "video": "mp4 m4v mov mkv webm avi mpg mpeg flv wmv",
        "audio": "wav flac mp3 ogg opus aac m4a aif aiff",
    }.items()
    for ending in endings.split()
}
_NOUNS = {"image": "image|img|picture|photo", "video": "video", "audio": "audio|wav|sound|speech"}
# What may follow such a noun in a column's name. Of two columns, the one that comes first here is read.
_FORMS = ("", "list", "bytes", "data", "base64", "b64", "path", "filepath", "file", "filename", "name", "uri", "url")
# These columns may name anything, so the value's extension says whether it is a medium.
_GENERAL = ("media", "mediapath", "filename", "filepath", "file", "path", "url")
_EXTENSION = re.compile(r"(\.\w+)(\?\S*)?\s*$")
_LONGEST_PATH = 2048


class ListedMedia(NamedTuple):
    """A record's media of one modality, and the columns that hold them.

    is_guess: the columns have no standard name, so they may only say where other media came from.
    """

    values: list[Any]
    columns: tuple[str, ...] = ()
    is_guess: bool = False


def as_media(value: Any) -> list[Any]:
    """A column's entries. An empty cell, and the NaN that pandas writes for one, give none."""
    value = structure_of(value)
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value and not is_missing(value.strip() if isinstance(value, str) else value) else []


def named_value(record: Mapping[str, Any], name: str) -> tuple[str | None, Any]:
    """The column's name as the record spells it, and its value. `name` may be a dotted path into a column."""
    if (column := find_column(record, name)) is not None:
        return column, record[column]
    head, _, path = name.partition(".")
    column = find_column(record, head) if path else None
    return (None, None) if column is None else (f"{column}.{path}", dig(record[column], path))


def modality_of(value: Any) -> str | None:
    """Guess a value's modality from its file extension, its data: URL or its first bytes."""
    if isinstance(value, Mapping):
        return modality_of(value.get("path") or value.get("url")) or modality_of(value.get("bytes"))
    if isinstance(value, bytes):
        return "image" if value.startswith((b"\xff\xd8\xff", b"\x89PNG")) else None
    if not isinstance(value, str):
        return None
    if value.startswith("data:"):
        return next((modality for modality in MODALITIES if value.startswith(f"data:{modality}/")), None)
    ending = _EXTENSION.search(value) if len(value) < _LONGEST_PATH and "\n" not in value else None
    return _EXTENSIONS.get(ending[1].lower()) if ending else None


def member_named(record: Mapping[str, Any], value: Any) -> Any:
    """The member of the record's tar shard that a value is, or names by its file name or its suffix."""
    if is_member(value):
        return value
    for suffix, member in record.items() if isinstance(value, str) else ():
        if is_member(member) and value.rpartition("/")[2] in (suffix, str(member.get("path")).rpartition("/")[2]):
            return member
    return None


def listed_media(record: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, ListedMedia]:
    """Each modality's media, from the first of these that there is:

    1. the column that `keys` names under images, videos or audios; a dot leads into one, and false means none;
    2. `images` or `image`, and likewise for the others, or the members of a tar shard;
    3. as a guess, columns such as `image_path`, `img` or `image_1` and `image_2`;
    4. with no key and none of those columns, `file_name`, `path` or `url`, if its value has a medium's extension.
    """
    found = {modality: _listed(record, modality, keys.get(f"{modality}s")) for modality in MODALITIES}
    if keys or any(listed.columns for listed in found.values()):
        return found
    for column in _candidate_columns(tuple(record))[None]:
        values = as_media(record[column])
        if values and (modality := modality_of(values[0])):
            return found | {modality: ListedMedia(values, (column,), True)}
    return found


def _listed(record: Mapping[str, Any], modality: str, key: Any) -> ListedMedia:
    if key is not None:
        column, value = named_value(record, key) if key else (None, None)
        return ListedMedia([]) if column is None else ListedMedia(as_media(value), (column,))
    own = [column for name in (f"{modality}s", modality) if (column := find_column(record, name))]
    listed = next((ListedMedia(values, (column,)) for column in own if (values := as_media(record[column]))), None)
    members = {column: value for column, value in record.items() if is_member(value) and modality_of(value) == modality}
    # A shard's description may still name the files that its members were made from.
    if members and not (listed and all(member_named(record, value) for value in listed.values)):
        suffixes = sorted(members, key=by_number)
        return ListedMedia([members[suffix] for suffix in suffixes], (*own, *suffixes), listed is None)
    if listed:
        return listed
    guesses = _candidate_columns(tuple(record))[modality]
    for column in guesses:
        if as_media(record[column]):
            series = [each for each in guesses if _unnumbered(each) == _unnumbered(column)]
            return ListedMedia([value for each in series for value in as_media(record[each])], tuple(series), True)
    return ListedMedia([], (*own, *guesses))


def by_number(name: str) -> str:
    """A sort key that puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def each_medium(modality: str, values: list[Any]) -> list[Any]:
    """The media that a list holds. In a list of videos, still images are the frames of one video."""
    is_frames = modality == "video" and all(
        modality_of(each) == "image" and not (isinstance(each, str) and each.lower().endswith(".gif"))
        for each in values
    )
    return [values] if values and is_frames else values


def _unnumbered(column: str) -> str:
    return re.sub(r"[\W_]|\d+\s*$", "", column.lower())


@lru_cache(maxsize=256)
def _candidate_columns(columns: tuple[Any, ...]) -> dict[str | None, list[str]]:
    """For each modality, columns such as image_path or image_2, best first. Generic ones are under None."""
    folded = {column: re.sub(r"[\W_]", "", column.lower()) for column in columns if isinstance(column, str)}
    found: dict[str | None, list[str]] = {None: [each for name in _GENERAL for each in folded if folded[each] == name]}
    for modality, nouns in _NOUNS.items():
        pattern = re.compile(rf"(?:{nouns})s?({'|'.join(_FORMS)})s?(\d{{0,3}})")
        ranked = [
            (_FORMS.index(match[1]), int(match[2] or -1), column)
            for column, name in folded.items()
            if (match := pattern.fullmatch(name))
        ]
        found[modality] = [column for *_, column in sorted(ranked)]
    return found


def unread_media(record: Mapping[str, Any], read: set[str]) -> dict[str, str]:
    """Map each column that is not in `read`, but looks like media or holds an object that does, to its modality."""
    found = {}
    for column in column_names(record):
        if column not in read and column.strip().lower() not in read:
            value = record.get(column)
            inner = value if isinstance(value, Mapping) and not modality_of(value) else {None: value}
            for key, each in inner.items():
                if modality := next(map(modality_of, as_media(each)), None):
                    found[column if key is None else f"{column}.{key}"] = modality
    return found


def unread_error(column: str, modality: str) -> RecordError:
    return RecordError(
        f"its column {column:.60} looks like {modality}, and it would be trained on without any. To read that, set "
        f"+data.keys.{modality}s={column:.60}; if it is no input, name the column that is, or false."
    )
