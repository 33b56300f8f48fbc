"""Reads a record as conversations and their media. A caption becomes one question and one answer."""

import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import ConfigError, DataError, RecordError, check_choice
from hyper_parallel.data.omni.columns import (
    MODALITIES,
    ListedMedia,
    as_media,
    listed_media,
    named_value,
    unread_error,
    unread_media,
)
from hyper_parallel.data.omni.references import MediaLocator, MediaReference, TarSlice, count_parts
from hyper_parallel.data.online.record_values import (
    check_record,
    column_names,
    find_column,
    is_blank,
    is_from_csv,
    list_columns,
    structure_of,
)
from hyper_parallel.data.online.tar_reader import is_member
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.text.conversation import (
    USUAL_KEYS,
    Conversation,
    ConversationReader,
    Preference,
    check_keys,
    check_roles,
)
from hyper_parallel.data.text.conversation.merits import RANKING_KEYS
from hyper_parallel.data.text.preference import NOT_READ

_MEDIA_KEYS = tuple(f"{modality}s" for modality in MODALITIES)
_TEXT_KEYS = (*USUAL_KEYS, *RANKING_KEYS)
_CAPTIONS = (
    *("caption", "captions", "text", "txt", "transcript", "transcription", "sentence"),
    *("description", "alt_text", "title"),
)
_CONVERSATION_KEYS = ("messages", "prompt", "completion", "chosen")
# A message's own lists of media are read here, and not with its text.
_OWN_LISTS = {note("message_key", key) for key in (*MODALITIES, *_MEDIA_KEYS)}
_TEXT_COLUMNS = {name.lower().partition(".")[0] for names in USUAL_KEYS.values() for name in names} | {*_CAPTIONS}
# Beside a record's media, a column of such a name says where they came from, and holds no further medium.
_ORIGIN = re.compile(
    r"(?i)(.*\.)?((source|original|orig)(_\D*)?|((image|img|video|audio|file)_?)?(url|uri|link|path|file|name|filename|id))"
)
_BESIDE_CAPTIONS = (".jpg", ".png", ".jpeg", ".webp", ".mp4", ".wav", ".flac", ".mp3")

References = tuple[MediaReference, ...]


def no_media_error(path: Any) -> DataError:
    return DataError(
        f"No record that is trained on in {path} has an image, a video or a sound, so the model would see none. Name "
        "their column with +data.keys.images=, +data.keys.videos= or +data.keys.audios=. For text, use data=chat."
    )


class RecordReader:
    """Finds the conversations and the media of a record.

    keys: the column names of `data=chat`, and also images, videos, audios and caption.
    caption_prompt: the user's message to which a caption is the answer.
    has_pairs: the records are read by `read_pairs`.
    """

    def __init__(
        self,
        locator: MediaLocator,
        storage: Storage,
        keys: Mapping[str, Any] | None = None,
        caption_prompt: str = "",
        roles: Mapping[str, str] | None = None,
        has_pairs: bool = False,
    ) -> None:
        if not isinstance(caption_prompt, str):
            raise ConfigError(f"data.caption_prompt={caption_prompt!r} must be text.")
        self.locator, self.storage, self.caption_prompt = locator, storage, caption_prompt
        own = {}
        if isinstance(keys, Mapping):
            for key in keys:
                check_choice("A key of data.keys", key, [*_TEXT_KEYS, *_MEDIA_KEYS, "caption"])
            own = {key: name for key, name in keys.items() if key not in _TEXT_KEYS and name is not None}
            keys = {key: name for key, name in keys.items() if key in _TEXT_KEYS}
        for key, name in own.items():
            if not (name and isinstance(name, str)) and (name is not False or key == "caption"):
                raise ConfigError(f"data.keys.{key}={name!r} must be a column's name.")
        self._text_keys, self.roles = check_keys(keys), check_roles(roles)
        self.keys = self._text_keys | own
        self.chat_reader = ConversationReader((NOT_READ if has_pairs else {}) | self._text_keys, self.roles)
        self._media_keys = {key: name for key, name in own.items() if key != "caption"}
        self._text_columns = _TEXT_COLUMNS | {name.partition(".")[0].lower() for name in self.keys.values() if name}

    def read(self, record: Mapping[str, Any]) -> tuple[list[Conversation], list[MediaReference]]:
        """The record's conversations, and all their media. Those that several conversations share come once."""
        conversations, references = self.read_each(record, set())
        return conversations, [each for own in dict.fromkeys(references) for each in own]

    def read_each(self, record: Mapping[str, Any], notes: set[str]) -> tuple[list[Conversation], list[References]]:
        """The record's conversations, such as one for each caption, and the media of each.

        In the messages, each medium is a part that holds only its type. `notes` is told what a ranking leaves out.
        """
        return self._with_media(record, lambda rest, has_media: self._conversations(rest, has_media, notes))

    def read_pairs(self, record: Mapping[str, Any], notes: set[str]) -> tuple[list[Preference], list[References]]:
        """The record's pairs, and the media of each chosen and each rejected side in turn."""
        shared: list[int] = []

        def sides(rest: dict[str, Any], _: bool) -> list[Conversation]:
            if _rejected_media(record) and all(is_blank(rest.get(name)) for name in USUAL_KEYS["rejected"]):
                rest = rest | {"rejected_messages": rest.get("messages")}  # only the media differ
            pairs = self.chat_reader.preferences(rest, notes=notes)
            shared.extend(pair.shared for pair in pairs)
            return [side for pair in pairs for side in pair[:2]]

        read, references = self._with_media(record, sides, are_pairs=True)
        return list(map(Preference, read[::2], read[1::2], shared)), references

    def _with_media(
        self,
        record: Mapping[str, Any],
        read: Callable[[dict[str, Any], bool], list[Conversation]],
        are_pairs: bool = False,
    ) -> tuple[list[Conversation], list[References]]:
        """`read` is given the record without its columns of media, and whether those hold any."""
        check_record(record)
        record = self._with_file_beside(record)
        listed, worse = listed_media(record, self._media_keys), _rejected_media(record)
        taken = _columns_of(listed, worse).difference(self._text_keys.values())
        has_media = any(each.values for each in listed.values())
        try:
            conversations = read({column: value for column, value in record.items() if column not in taken}, has_media)
        except RecordError:
            if not has_media and not _is_conversation(record):
                self._unread(record, taken, ())
            raise
        if not conversations:
            return [], []
        listed = _without_unused_guesses(listed, conversations[0])
        extracted = [
            self.locator.extract(record, conversation, listed | worse if are_pairs and number % 2 else listed)
            for number, conversation in enumerate(conversations)
        ]
        references = tuple(each for _, own in extracted for each in own)
        unread = self._unread(record, _columns_of(listed, worse), references)
        used = {column: name for name, each in listed.items() if each.values for column in each.columns}
        explained = {note("unused", column) for column in (*unread, *used, *_members_read(record, references))}
        notes = {note("column", f"{column} → {modality}s") for column, modality in used.items()}
        notes.update(note("rejected_column", each.columns[0]) for each in worse.values())
        notes.update(note("other_column" if _ORIGIN.fullmatch(name) else "unread_media", name) for name in unread)
        conversations = [each._replace(notes=each.notes - explained - _OWN_LISTS | notes) for each, _ in extracted]
        return conversations, [tuple(own) for _, own in extracted]

    def _with_file_beside(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """Give a record of a.txt the media file of the same name, such as a.jpg, whose caption it is."""
        stem, ending = posixpath.splitext(record.get(ONLINE_SOURCE_PATH_KEY) or "")
        if ending.lower() != ".txt":
            return record
        folder, name = self.locator.root or posixpath.dirname(stem), posixpath.basename(stem)
        for other in (*_BESIDE_CAPTIONS, *map(str.upper, _BESIDE_CAPTIONS)):
            if self.storage.exists(f"{folder}/{name}{other}"):
                return {**record, "file_name": name + other}
        raise RecordError(f"it is taken for a caption, and there is no {folder}/{name}{', '.join(_BESIDE_CAPTIONS)}.")

    def _conversations(self, rest: dict[str, Any], has_media: bool, left_out: set[str]) -> list[Conversation]:
        found = self._captions(rest) if has_media else []
        if not found:
            return self.chat_reader.conversations(rest, left_out)
        (column, value), *others = found
        notes = {note("column", f"{column} → caption")}
        for name in (name for name, other in others if other and other != value):
            is_settled = column.strip().lower() == "caption"
            notes.add(note("other_column", name) if is_settled else note("rival", column, name, "caption"))
        notes.update(note("other_column", name) for name in column_names(rest) if name not in dict(found))
        if is_from_csv(rest) and isinstance(spelt := structure_of(value), list):
            value = spelt
        captions = value if isinstance(value, list) else [value]
        if not captions or not all(isinstance(caption, str) and caption.strip() for caption in captions):
            raise RecordError(f"its caption, in the column {column}, is empty, or is neither text nor a list of texts.")
        question = {"role": "user", "content": self.caption_prompt}
        return [
            Conversation([question, {"role": "assistant", "content": caption}], notes=frozenset(notes))
            for caption in captions
        ]

    def _captions(self, record: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """The columns that could hold the caption, with their values, best first. A conversation has none."""
        if named := self.keys.get("caption"):
            column, value = named_value(record, named)
            if column is None:
                raise RecordError(f"it has no column {named} (data.keys.caption); {list_columns(record)}.")
            return [(column, value)]
        if any(map(self._text_keys.get, _CONVERSATION_KEYS)) or _is_conversation(record):
            return []
        found = [(column, record[column]) for name in _CAPTIONS if (column := find_column(record, name))]
        return sorted(found, key=lambda each: is_blank(each[1]))

    def _unread(self, record: Mapping[str, Any], read: set[str], references: References) -> list[str]:
        """The unread columns that look like media. There are none to report once `data.keys` names a media column."""
        if self._media_keys:
            return []
        unread = unread_media(record, {*read, *_members_read(record, references), *self._text_columns})
        if unread and not references:
            raise unread_error(*next(iter(unread.items())))
        return list(unread)


def _is_conversation(record: Mapping[str, Any]) -> bool:
    """Whether the record has messages, a prompt or an answer, which take precedence over any caption."""
    return any(not is_blank(named_value(record, name)[1]) for key in _CONVERSATION_KEYS for name in USUAL_KEYS[key])


def _columns_of(*listings: Mapping[str, ListedMedia]) -> set[str]:
    return {column for listed in listings for each in listed.values() for column in each.columns}


def _rejected_media(record: Mapping[str, Any]) -> dict[str, ListedMedia]:
    """The media that the rejected side has in place of the record's, as in ms-swift's rejected_images."""
    columns = {modality: f"rejected_{modality}s" for modality in MODALITIES}
    return {
        name: ListedMedia(values, (column,))
        for name, column in columns.items()
        if (values := as_media(record.get(column)))
    }


def _members_read(record: Mapping[str, Any], references: References) -> list[str]:
    names = [each.source.name for each in references if isinstance(each.source, TarSlice)]
    return [column for column, value in record.items() if is_member(value) and value.get("path") in names]


def _without_unused_guesses(listed: Mapping[str, ListedMedia], conversation: Conversation) -> dict[str, ListedMedia]:
    """Drop a guessed column, such as video_path, if the record has other media and no marker refers to it.

    Such a column only says where the other media came from.
    """
    if not any(each.is_guess for each in listed.values()):
        return dict(listed)
    bare, whole = count_parts(conversation)
    has_others = whole or any(each.values and not each.is_guess for each in listed.values())
    return {
        modality: ListedMedia([]) if each.is_guess and has_others and not bare[modality] else each
        for modality, each in listed.items()
    }
