"""Finds a record's media: the columns that hold them, and the files, URLs or bytes that those refer to."""

import base64
import binascii
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from hyper_parallel.data.constants import MODALITY, ONLINE_SOURCE_PATH_KEY, TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, MediaError, RecordError
from hyper_parallel.data.logger import printable
from hyper_parallel.data.omni.options import CLIP_ENDS, NO_OPTIONS, MediaOptions, read_options
from hyper_parallel.data.online.record_values import column_names, dig, find_column, is_missing, structure_of
from hyper_parallel.data.online.tar_reader import MEMBER_KEY, is_member
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.storage.paths import FileInfo, check_urls, full_name, is_remote, redact
from hyper_parallel.data.text.conversation import Conversation, Message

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
_SOURCE_KEYS = ("bytes", "path", "url", "content")
_MARKER = re.compile(f"<({'|'.join(MODALITIES)})>")
# How JPEG, PNG, GIF, and WebP or WAV begin in base64.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40,}=*\s*")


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
        suffixes = sorted(members, key=_by_number)
        return ListedMedia([members[suffix] for suffix in suffixes], (*own, *suffixes), listed is None)
    if listed:
        return listed
    guesses = _candidate_columns(tuple(record))[modality]
    for column in guesses:
        if as_media(record[column]):
            series = [each for each in guesses if _unnumbered(each) == _unnumbered(column)]
            return ListedMedia([value for each in series for value in as_media(record[each])], tuple(series), True)
    return ListedMedia([], (*own, *guesses))


def _by_number(name: str) -> str:
    """A sort key that puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _each_medium(modality: str, values: list[Any]) -> list[Any]:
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


class TarSlice(NamedTuple):
    """Where a medium lies inside a tar shard."""

    name: str
    shard: FileInfo
    start: int
    size: int

    def __str__(self) -> str:
        return f"{printable(self.name)} in {self.shard.path}"


class FrameList(NamedTuple):
    """A video that is given as its frames."""

    frames: tuple["MediaReference", ...]

    def __str__(self) -> str:
        return f"{len(self.frames)} frames, from {self.frames[0].name()}"


class MediaReference(NamedTuple):
    """One image, video or sound: an absolute path, a URL, a member of a tar shard, its bytes, or its frames."""

    modality: str
    source: str | TarSlice | bytes | FrameList
    options: MediaOptions = NO_OPTIONS

    def name(self) -> str:
        return f"of {len(self.source)} bytes" if isinstance(self.source, bytes) else redact(str(self.source))

    def __str__(self) -> str:
        return f"its {self.modality} {self.name()}"


class MediaLocator:
    """Resolves a record's media to paths, URLs or bytes, and refuses locations that the record may not name.

    allow_urls: URL prefixes that are allowed besides the record's own store, or true to allow any.
    root: the folder or URL under which relative paths lie. By default that is the folder of the record's file.
    ignored: the keys of media parts that are passed over.
    """

    def __init__(
        self, allow_urls: Sequence[str] | bool | None = None, root: Any = None, ignored: Sequence[str] | None = None
    ) -> None:
        if ignored is not None and not (
            isinstance(ignored, list | tuple) and all(isinstance(key, str) for key in ignored)
        ):
            raise ConfigError(f"data.ignore_media_options={ignored} must be a list of keys, such as [detail].")
        self.ignored = sorted(ignored) if ignored else None
        prefixes = [] if allow_urls is None or isinstance(allow_urls, bool) else allow_urls
        if not isinstance(prefixes, list | tuple) or not all(
            isinstance(url, str) and is_remote(url) for url in prefixes
        ):
            raise ConfigError(
                f"data.allow_urls={allow_urls} must be a list of URL prefixes, such as [s3://photos/2024], or true."
            )
        self.allow_all = allow_urls is True
        self.prefixes = sorted(url.rstrip("/") + "/" for url in prefixes)
        is_place = isinstance(root, str | os.PathLike) and root and (is_remote(root) or os.path.isdir(full_name(root)))
        if root is not None and not is_place:
            raise ConfigError(f"data.media_root={redact(str(root))} must be a folder that exists, or a URL.")
        self.root = None if root is None else full_name(root)
        if self.root is not None and is_remote(self.root):
            check_urls("data.media_root", self.root)
            self.prefixes.append(f"{self.root}/")

    def identity(self) -> dict[str, Any]:
        """The settings, for cache keys. An unset root is left out, so that older cache entries keep their keys."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def extract(
        self, record: Mapping[str, Any], conversation: Conversation, listed: Mapping[str, ListedMedia] | None = None
    ) -> tuple[Conversation, list[MediaReference]]:
        """The conversation with a bare typed part for each of its media, and those media in order.

        A part holds its medium under `path`, `url`, `bytes`, `base64`, `content` or its type's name. One with none of
        these takes the next listed medium, as a marker does, or the one at its `index`. Markers count only in content
        that is a string. Listed media of a modality that the conversation does not place go before the first user
        message's text.
        """
        listed = listed or listed_media(record, {})
        waiting = {modality: _each_medium(modality, list(each.values)) for modality, each in listed.items()}
        messages, notes = [_with_parts(message) for message in conversation.messages], set(conversation.notes)
        bare, whole = _count(messages)
        if bare["image"] == len(waiting["video"]) > 0 and not (waiting["image"] or bare["video"] or whole):
            # LLaVA-Video marks a video with <image>.
            messages = _with_media(messages, lambda part: {"type": "video"} if part["type"] == "image" else part)
            bare["video"], bare["image"] = bare["image"], 0
            notes.add(note("video_marker"))
        unplaced = [name for name in MODALITIES if not bare[name] and not whole[name] for _ in waiting[name]]
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if unplaced and first is not None:
            parts = [{"type": modality} for modality in unplaced]
            messages[first] = messages[first] | {"content": parts + _parts(messages[first]["content"])}
            bare.update(unplaced)
        for modality in MODALITIES:
            if bare[modality] != len(waiting[modality]):
                raise RecordError(
                    f"it has {bare[modality]} <{modality}> markers or bare {modality} parts, and "
                    f"{len(waiting[modality])} in its {modality}s list. Give one for each. Text that only mentions "
                    f"<{modality}> belongs in a part of type text. +data.keys.{modality}s= names another column."
                )
        references, ignored = [], self.ignored or ()
        taken: dict[str, set[int]] = {modality: set() for modality in MODALITIES}

        def located(part: Mapping[str, Any]) -> Mapping[str, Any]:
            modality, given = part["type"], _beside_source(part, part["type"])
            index = given.pop("index", None)
            if (value := _own_source(part)) is None:
                index = len(taken[modality]) if index is None or "index" in ignored else index
                if index not in range(len(waiting[modality])) or index in taken[modality]:
                    raise RecordError(f"the index of its {modality} parts must name each of its {modality}s once.")
                taken[modality].add(index)
                value = waiting[modality][int(index)]
            if isinstance(value, Mapping) and not is_member(value):
                given = _beside_source(value, modality) | given
            if modality == "video":  # a table has a clip's ends in columns
                ends = {name: record[name] for name in CLIP_ENDS if name in record}
                given = ends | given
                notes.difference_update(note("unused", name) for name in ends)
            reference = self.locate(record, modality, value)
            if isinstance(reference.source, FrameList):
                notes.add(note("frame_list"))
            options = read_options(modality, given, ignored, notes) if given else NO_OPTIONS
            references.append(reference._replace(options=options))
            # Some templates look for the key, and others for the type.
            return {"type": modality, modality: modality}

        return conversation._replace(messages=_with_media(messages, located), notes=frozenset(notes)), references

    def locate(self, record: Mapping[str, Any], modality: str, value: Any) -> MediaReference:
        """Resolve a path, a URL, a data: URL, base64, bytes, a tar member, or the {bytes, path} of `datasets`.

        A video may also be a list of such images, or a local folder of them.
        """
        home = record.get(ONLINE_SOURCE_PATH_KEY) or ""
        if member := member_named(record, value):
            return MediaReference(modality, _member(member, home))
        if isinstance(value, Mapping):
            value = value.get("bytes") or value.get("path") or _own_source({**value, "type": modality, "bytes": None})
        if modality == "video" and value and isinstance(value, list | tuple):
            return MediaReference(modality, FrameList(tuple(self.locate(record, "image", each) for each in value)))
        if isinstance(value, str) and value.startswith("data:"):
            value = _from_base64(value.partition(",")[2])
        elif isinstance(value, str) and _BASE64.fullmatch(value):
            value = _from_base64(value)
        if not isinstance(value, str | bytes) or not value:
            raise MediaError(f"its {modality} must be a path, a URL or bytes, not {value!r:.60}.")
        if isinstance(value, bytes):
            return MediaReference(modality, value)
        if is_remote(value):
            return MediaReference(modality, self._permitted(value, home))
        path = self._resolve(value.removeprefix("file://"), home)
        if modality == "video" and os.path.isdir(path):
            names = sorted((name for name in os.listdir(path) if modality_of(name) == "image"), key=_by_number)
            if frames := [MediaReference("image", f"{path}/{name}") for name in names if not name.startswith(".")]:
                return MediaReference(modality, FrameList(tuple(frames)))
        return MediaReference(modality, path)

    def _resolve(self, path: str, home: str) -> str:
        folder = self.root or posixpath.dirname(home)
        if is_remote(folder) and not os.path.isabs(path):
            store, key = _split_url(folder)
            return self._permitted(store + posixpath.normpath(posixpath.join("/", key, path))[1:], home)
        local = os.path.abspath(os.path.join(folder, path))
        # Windows and spreadsheets write backslashes and outer spaces. Mend those, unless a file has that very name.
        if (tidy := path.strip().replace("\\", "/")) != path and not os.path.exists(local):
            local = os.path.abspath(os.path.join(folder, tidy))
        is_in_root = self.root is not None and local.startswith(os.path.join(self.root, ""))
        if is_remote(home) and not self.allow_all and not is_in_root:
            raise RecordError(
                f"it is in a remote store and names the local file {path}. Use a relative path, "
                "or set data.allow_urls=true."
            )
        return local

    def _permitted(self, url: str, home: str) -> str:
        if self.allow_all:
            return url
        # fsspec reads a::b as a chain of file systems, and a server may follow .. out of an allowed prefix.
        if "::" in _split_url(url)[1] or ".." in re.split(r"[/\\]", unquote(url)):
            raise RecordError(
                f"its URL {redact(url)} holds :: or a .. step, which could lead anywhere. Write it plainly."
            )
        if not url.startswith((*self.prefixes, *([_split_url(home)[0]] if is_remote(home) else []))):
            raise RecordError(
                f"it names {redact(url)}, outside the data's own store. "
                f"If you trust that place, set data.allow_urls=[{redact(_split_url(url)[0])}]."
            )
        return url


def _member(value: Mapping[str, Any], home: str) -> TarSlice:
    match value[MEMBER_KEY]:
        case [int(start), int(size), int(shard_size), str(stamp)]:
            return TarSlice(str(value.get("path")), FileInfo(home, shard_size, stamp), start, size)
    raise RecordError(f"it has the key {MEMBER_KEY}, which only the reader of tar shards may give.")


def _split_url(url: str) -> tuple[str, str]:
    """The scheme with the bucket or host, ending in a slash, and the rest."""
    scheme, _, rest = url.partition("://")
    store, _, key = rest.partition("/")
    return f"{scheme}://{store}/", key


def count_parts(conversation: Conversation) -> tuple[Counter[str], Counter[str]]:
    """Count by modality: first the markers and parts that hold no medium, then the parts that hold their own."""
    return _count([_with_parts(message) for message in conversation.messages])


def _count(messages: Sequence[Message]) -> tuple[Counter[str], Counter[str]]:
    counts: tuple[Counter[str], Counter[str]] = Counter(), Counter()
    for message in messages:
        for part in () if isinstance(message["content"], str) else message["content"]:
            if part["type"] in MODALITY:
                counts[_own_source(part) is not None][part["type"]] += 1
    return counts


def _with_media(messages: Sequence[Message], change: Callable[[Any], Any]) -> list[Message]:
    """The messages with each media part changed, in order."""
    return [
        each
        if isinstance(each["content"], str)
        else each | {"content": [change(part) if part["type"] in MODALITY else part for part in each["content"]]}
        for each in messages
    ]


def _parts(content: Any) -> list[Any]:
    return list(_split_at_markers(content) if isinstance(content, str) else content)


def _with_parts(message: Message) -> Message:
    """Turn a message's markers into parts. Media that the message lists fill them, or else go before its text."""
    content = message["content"]
    own = [(name, key) for name in MODALITIES for key in (f"{name}s", name) if as_media(message.get(key))]
    if not own and isinstance(content, str) and not _MARKER.search(content):
        return message
    parts = _parts(content)
    for modality, key in reversed(own):
        given = [{"type": modality, modality: value} for value in _each_medium(modality, as_media(message[key]))]
        places = [at for at, part in enumerate(parts) if part["type"] == modality and _own_source(part) is None]
        if places and len(places) != len(given):
            raise RecordError(f"a message has {len(places)} <{modality}> markers, and {len(given)} in its own {key}.")
        filled = dict(zip(places, given, strict=False))
        parts = [filled.get(at, part) for at, part in enumerate(parts)] if places else given + parts
    return {key: value for key, value in message.items() if key not in {key for _, key in own}} | {"content": parts}


def _split_at_markers(text: str) -> Iterator[dict[str, Any]]:
    for number, piece in enumerate(_MARKER.split(text)):
        if number % 2:
            yield {"type": piece}
        elif piece:
            yield {"type": "text", "text": piece}


def _own_source(part: Mapping[str, Any]) -> Any:
    if isinstance(part.get("base64"), str):
        return _from_base64(part["base64"].rpartition(",")[2])
    return next((part[key] for key in (part["type"], *_SOURCE_KEYS) if part.get(key) is not None), None)


def _beside_source(part: Mapping[str, Any], modality: str) -> dict[str, Any]:
    return {
        key: value
        for key, value in part.items()
        if key not in (modality, "base64", *_SOURCE_KEYS) and value is not None
    }


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise RecordError(f"its inline media are not base64 ({error}).") from None
