"""Places a record's media in its conversation, and resolves each to the file, URL or bytes that it refers to."""

import base64
import binascii
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from hyper_parallel.data.constants import MODALITY, ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import ConfigError, MediaError, RecordError
from hyper_parallel.data.logger import printable
from hyper_parallel.data.omni.columns import (
    MODALITIES,
    ListedMedia,
    as_media,
    by_number,
    each_medium,
    listed_media,
    member_named,
    modality_of,
)
from hyper_parallel.data.omni.options import CLIP_ENDS, NO_OPTIONS, MediaOptions, read_options
from hyper_parallel.data.online.tar_reader import MEMBER_KEY, is_member
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.storage.paths import FileInfo, check_urls, full_name, is_remote, redact
from hyper_parallel.data.text.conversation import Conversation, Message

_SOURCE_KEYS = ("bytes", "path", "url", "content")
_MARKER = re.compile(f"<({'|'.join(MODALITIES)})>")
# How JPEG, PNG, GIF, and WebP or WAV begin in base64.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40,}=*\s*")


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
        waiting = {modality: each_medium(modality, list(each.values)) for modality, each in listed.items()}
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
            names = sorted((name for name in os.listdir(path) if modality_of(name) == "image"), key=by_number)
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
        given = [{"type": modality, modality: value} for value in each_medium(modality, as_media(message[key]))]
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
