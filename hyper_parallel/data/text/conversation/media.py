"""Notices the media of a record that is read as text alone, so that it is not trained on without them."""

import re
from collections.abc import Mapping
from typing import Any

from hyper_parallel.data.constants import MODALITY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import is_blank, structure_of
from hyper_parallel.data.record_warnings import kind_of, note, subject_of
from hyper_parallel.data.text.conversation.form import Conversation, content_text

_COLUMN = re.compile(r"(?i)(image|video|audio)s?[ _]?((path|url|file|filename|bytes|base64|list)s?)?_?\d*")
_FILE = re.compile(
    r"(?i)^data:|^https?://|^\S{200}|\.(jpe?g|png|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi|wav|mp3|flac)$"
)
# These are tags of HTML and SVG too. A marker stands at an end of its message, or for an image in its first line.
_MARKER = re.compile(r"\A\s*<(image|video|audio)>|\A[^\n`]*<(image)>(?! (?:tag|element))")
_LAST_MARKER = re.compile(r"<(image|video|audio)>\Z")


def check_text_alone(
    conversation: Conversation, record: Mapping[str, Any], keys: Mapping[str, Any], notes: set[str]
) -> None:
    """Refuse a medium in a message. Note the markers and columns of media, unless `data.keys` dismisses them."""
    found = []
    for number, message in enumerate(conversation.messages, 1):
        if not isinstance(text := message["content"], str):
            if any(part["type"] != "text" for part in text):
                raise RecordError(f"message {number} holds an image, a video or audio. Use data=omni.")
            text = content_text(message)
        if "<" in text and message["role"] == "user":
            marker = _MARKER.match(text) or _LAST_MARKER.search(text.rstrip()[-8:])
            if marker and f"</{(modality := marker[marker.lastindex or 0])}>" not in text:
                found.append((f"the marker <{modality}>", modality))
    for noted in conversation.notes:
        if noted.startswith(("unused\t", "message_key\t")) and (named := _COLUMN.fullmatch(subject_of(noted))):
            kind = kind_of(noted)
            owners = [record] if kind == "unused" else conversation.messages
            if any(_is_medium(each.get(named[0])) for each in owners):
                found.append((f"the {'column' if kind == 'unused' else 'key'} {named[0]}", named[1].lower()))
    for modality in MODALITY if keys else ():
        if (column := keys.get(f"{modality}s")) and not is_blank(record.get(column)):
            found.append((f"the column {column}", modality))
    for what, modality in found:
        if keys.get(f"{modality}s") is not False:
            notes.add(note("no_media", what, modality))


def _is_medium(value: Any) -> bool:
    """A column `image` may also name a container's image."""
    value = structure_of(value)
    if isinstance(value, list | tuple):
        return any(map(_is_medium, value))
    return bool(_FILE.search(value.strip())) if isinstance(value, str) else not isinstance(value, int | float | None)
