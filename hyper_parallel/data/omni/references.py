"""Where a record's media are, and which places it may name."""

import base64
import binascii
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from hyper_parallel.data.constants import MODALITY, ONLINE_SOURCE_PATH_KEY, TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, MediaError, RecordError
from hyper_parallel.data.storage.file_info import is_remote
from hyper_parallel.data.storage.secrets import redact
from hyper_parallel.data.text.columns import first_value
from hyper_parallel.data.text.conversation import Conversation

MODALITIES = tuple(TYPE2INDEX["input"])
_MARKER = re.compile(f"<({'|'.join(MODALITIES)})>")


class Reference(NamedTuple):
    """One image, video or sound: an absolute path, a URL, or its bytes."""

    modality: str
    source: str | bytes

    def __str__(self) -> str:
        name = redact(self.source) if isinstance(self.source, str) else f"of {len(self.source)} bytes"
        return f"its {self.modality} {name}"


class MediaLocator:
    """Finds a record's media. A record may name its own store, and what `allow_urls` adds: URL prefixes, or true."""

    def __init__(self, allow_urls: Sequence[str] | bool | None = None) -> None:
        prefixes = [] if allow_urls is None or isinstance(allow_urls, bool) else allow_urls
        if not isinstance(prefixes, list | tuple) or not all(
            isinstance(url, str) and is_remote(url) for url in prefixes
        ):
            raise ConfigError(
                f"data.allow_urls={allow_urls} must be a list of URL prefixes, such as [s3://photos/2024], or true."
            )
        self.allow_all = allow_urls is True
        self.prefixes = sorted(url.rstrip("/") + "/" for url in prefixes)

    def extract(self, record: Mapping[str, Any], conversation: Conversation) -> tuple[Conversation, list[Reference]]:
        """The conversation with a bare typed part for each of its media, and those media in order."""
        listed = {modality: _listed(record, modality) for modality in MODALITIES}
        taken = dict.fromkeys(MODALITIES, 0)
        messages, found = [], []
        for message in conversation.messages:
            content = message["content"]
            if isinstance(content, str) and not _MARKER.search(content):
                messages.append(message)
                continue
            parts = []
            for part in _split_at_markers(content) if isinstance(content, str) else content:
                if (modality := part["type"]) in MODALITY:
                    value = _own_source(part)
                    if value is None:
                        value = listed[modality][taken[modality]] if taken[modality] < len(listed[modality]) else None
                        taken[modality] += 1
                    found.append((modality, value))
                    # Some templates look for the key, and others for the type.
                    part = {"type": modality, modality: modality}
                parts.append(part)
            messages.append(message | {"content": parts})
        for modality in MODALITIES:
            if taken[modality] != len(listed[modality]):
                raise RecordError(
                    f"it has {taken[modality]} <{modality}> markers or bare {modality} parts, and "
                    f"{len(listed[modality])} in its {modality}s list. Give one for each. Text that only mentions "
                    f"<{modality}> belongs in a part of type text."
                )
        references = [self.locate(record, modality, value) for modality, value in found]
        return conversation._replace(messages=messages), references

    def locate(self, record: Mapping[str, Any], modality: str, value: Any) -> Reference:
        """From a path, a URL, a data: URL, bytes, or the {bytes, path} that `datasets` writes."""
        if isinstance(value, Mapping):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, str) and value.startswith("data:"):
            value = _from_base64(value.partition(",")[2])
        if not isinstance(value, str | bytes) or not value:
            raise MediaError(f"its {modality} must be a path, a URL or bytes, not {value!r:.60}.")
        if isinstance(value, bytes):
            return Reference(modality, value)
        home = record.get(ONLINE_SOURCE_PATH_KEY) or ""
        if is_remote(value):
            return Reference(modality, self._permitted(value, home))
        path = value.removeprefix("file://")
        if not is_remote(home):
            return Reference(modality, os.path.abspath(os.path.join(os.path.dirname(home), path)))
        if os.path.isabs(path) and not self.allow_all:
            raise RecordError(
                f"it is in a remote store and names the local file {path}. Use a relative path, "
                "or set data.allow_urls=true."
            )
        store, key = _split_url(home)
        url = store + posixpath.normpath(posixpath.join("/", posixpath.dirname(key), path))[1:]
        return Reference(modality, path if os.path.isabs(path) else self._permitted(url, home))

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


def _split_url(url: str) -> tuple[str, str]:
    """The scheme with the bucket or host, ending in a slash, and the rest."""
    scheme, _, rest = url.partition("://")
    store, _, key = rest.partition("/")
    return f"{scheme}://{store}/", key


def _listed(record: Mapping[str, Any], modality: str) -> list[Any]:
    values = first_value(record, (f"{modality}s", modality))
    return list(values) if isinstance(values, list | tuple) else [values] if values else []


def _split_at_markers(text: str) -> Iterator[dict[str, Any]]:
    for number, piece in enumerate(_MARKER.split(text)):
        if number % 2:
            yield {"type": piece}
        elif piece:
            yield {"type": "text", "text": piece}


def _own_source(part: Mapping[str, Any]) -> Any:
    if isinstance(part.get("base64"), str):
        return _from_base64(part["base64"].rpartition(",")[2])
    return next((part[key] for key in (part["type"], "bytes", "path", "url") if part.get(key) is not None), None)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise RecordError(f"its inline media are not base64 ({error}).") from None
