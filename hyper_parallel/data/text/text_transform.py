"""The built-in transforms for token ids, plain text and conversations. Each turns a record into samples."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.errors import ConfigError, RecordError, check_choice, suggest
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.groups import join_group
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.online.columns import check_lone_column
from hyper_parallel.data.online.event_log import EVENTS
from hyper_parallel.data.online.record_values import (
    check_record,
    column_names,
    dig,
    find_column,
    is_from_csv,
    list_columns,
)
from hyper_parallel.data.record_warnings import (
    UNDECIDED,
    RecordWarnings,
    chat_warnings,
    lost_data,
    note,
    unrendered_warning,
)
from hyper_parallel.data.text.build_tokenizer import tokenizer_fingerprint
from hyper_parallel.data.text.chat_template import (
    EACH_TURN,
    NO_TEMPLATE,
    TEMPLATE_DATE,
    ChatTemplate,
    Rendering,
    build_chat_template,
    is_one_exchange,
    join_pair,
)
from hyper_parallel.data.text.conversation import TRAIN_ON, Conversation, ConversationReader, check_keys, check_roles
from hyper_parallel.data.text.conversation.form import content_text
from hyper_parallel.data.text.conversation.media import check_text_alone
from hyper_parallel.data.text.encoder import Encoder, check_unicode
from hyper_parallel.data.text.special_tokens import SpecialTokens
from hyper_parallel.data.text.tokenised import (
    BOUNDARY_COLUMNS,
    TOKEN_COLUMNS,
    are_ids_of,
    is_tokenised,
    masked_samples,
    read_tokenised,
    unused_kind,
)
from hyper_parallel.data.transform import Outcome

# Part of every fingerprint: raise it when all records would give other ids or labels, so that no old cache is served.
# When only some would, raise prepare's READING_VERSION, which keeps the entries of the others.
TRANSFORM_VERSION = 1
_TOKEN_NAMES = {*TOKEN_COLUMNS, *BOUNDARY_COLUMNS}
# The first line of a one-column CSV is its header for certain if it is one of these.
_TEXT_HEADERS = (
    *("content", "contents", "document", "documents", "body", "texts", "sentence", "sentences", "paragraph"),
    *("passage", "article", "abstract", "review", "comment", "tweet", "story", "code", "raw_content"),
)


class _BatchedTransform:
    """A transform that tokenises many records in one call.

    `_read` returns either a record's finished samples as a list, or something that has yet to be tokenised. All the
    latter in a batch go to one call of `_encode`.
    """

    optional_columns: Sequence[str] = tuple(BOUNDARY_COLUMNS)

    def __init__(self) -> None:
        self.record_warnings = RecordWarnings(UNDECIDED)

    def _read(self, record: Mapping[str, Any], notes: set[str]) -> Any:
        raise NotImplementedError

    def _encode(self, waiting: list[Any]) -> list[Any]:
        raise NotImplementedError

    def _outcomes(self, records: Sequence[Any], encode: Callable[[list[Any]], list[Any]]) -> list[Any]:
        outcomes: list[Any] = []
        for record in records:
            notes: set[str] = set()
            try:
                check_record(record)
                outcome = self._read(record, notes)
                self.record_warnings.add(notes)
                outcomes.append(outcome)
            except RecordError as error:
                outcomes.append(error)
        waiting = [index for index, outcome in enumerate(outcomes) if not isinstance(outcome, (list, RecordError))]
        if waiting:
            for index, samples in zip(waiting, encode([outcomes[index] for index in waiting]), strict=True):
                outcomes[index] = samples
        return outcomes

    def batch(self, records: Sequence[Any]) -> list[Outcome]:
        """For each record, its samples or its RecordError. It is faster than a call for each."""
        return self._outcomes(records, self._encode)

    def reread(self, records: Sequence[Any]) -> list[Outcome | None]:
        """Like `batch`, but it may give None for a record that every release has read the same way."""
        return self._outcomes(records, self._encode)

    def __call__(self, record: Any) -> list[Sample]:
        """The record's samples. A bad record is a RecordError."""
        (outcome,) = self.batch([record])
        if isinstance(outcome, RecordError):
            raise outcome
        return outcome


class IdentityDataTransform(_BatchedTransform):
    """For records that hold `input_ids`. With a tokenizer, the ids must be its own.

    `labels` are aligned with the ids, with -100 where masked. `loss_mask`, `completion_mask` and `assistant_masks` are
    folded into them, and tokens whose `attention_mask` is 0 are removed. If every token is a target, the sample has no
    `labels`, and so is split like plain text.

    A packed row gives each of its samples. Its boundaries are in `seq_lengths`, `seq_lens`, `cu_seqlens`, `cu_seq_lens`
    or `seq_start_id`; where `position_ids` start again; or where the number in `seq_idx`, `document_ids` or
    `attention_mask` changes.
    """

    def __init__(self, tokenizer: Any = None) -> None:
        super().__init__()
        self.columns: list[str] | None = TOKEN_COLUMNS
        self.tokenizer = tokenizer
        self._id_limit = 2**31 if tokenizer is None else len(tokenizer)
        self._encoder = None if tokenizer is None else Encoder(tokenizer)

    def fingerprint(self) -> str:
        return fingerprint("identity", TRANSFORM_VERSION, self._id_limit)

    def read(self, record: Any) -> list[Sample]:
        """Return a record's samples, without counting anything in `record_warnings`."""
        check_record(record)
        return self._read(record, set())

    def _read(self, record: Mapping[str, Any], notes: set[str]) -> list[Sample]:
        column = find_column(record, "text")
        source = None if column is None else (column, record[column], f"data=text data.text_key={column}")
        return self.read_beside(record, notes, source, "data=text data.text_key=input_ids")

    def read_beside(
        self, record: Mapping[str, Any], notes: set[str], source: tuple[str, Any, str] | None, trust: str
    ) -> list[Sample]:
        """Return the samples of a record that may also hold its text, and check that the ids match that text.

        source: the column that the ids may come from, its text, and the setting that would read it instead.
        trust: the setting that accepts the ids unchecked, for the error message.
        """
        samples = read_tokenised(record, self._id_limit, notes)
        used = _TOKEN_NAMES
        if source is not None and isinstance(source[1], str) and source[1].strip():
            column, text, instead = source
            used = used | {column.strip().lower()}
            notes.add(note("ids_used", column, instead))
            ids = np.concatenate([sample["input_ids"] for sample in samples] or [[]])
            if len(ids) and self._encoder is not None and not are_ids_of(text, ids, self._encoder):
                raise RecordError(
                    f"its input_ids do not spell its {column}, so they come from another tokenizer. Set tokenizer.name "
                    f"to that one, or {instead} to tokenise anew. If the two are unrelated, set {trust}."
                )
        for name in column_names(record):
            if name.strip().lower() not in used:
                notes.add(note(unused_kind(record, name), name))
        return samples


@lru_cache(maxsize=256)
def _column_notes(columns: tuple[Any, ...], used: str) -> list[str]:
    others = [note("other_column", name) for name in column_names(dict.fromkeys(columns)) if name != used]
    return [note("column", f"{used} → text"), *others]


class _Document(NamedTuple):
    """A text that is not tokenised as it stands, and where the special tokens begin that are to be spelt."""

    text: str
    literals: tuple[int, ...]


class PlaintextTransform(_BatchedTransform):
    """One document a record: the tokenizer's start token if it adds one, the text, and end-of-text, each once.

    The text is in the column `text_key`, in which a dot leads into a column. Unset, it is in `text`, or in a record's
    only column if that is so for most of the first 100 of its file. Blank text gives no sample; a null, a number or
    half a surrogate pair is a bad record.
    A record with `input_ids` is read as `IdentityDataTransform` reads it, unless `text_key` names its text.
    """

    def __init__(self, tokenizer: Any, text_key: str | None = None, special_tokens: str = "auto") -> None:
        if text_key is not None and (not isinstance(text_key, str) or not text_key):
            raise ConfigError(
                f"data.text_key={text_key!r} must be a column's name; quote one that looks like a number."
            )
        super().__init__()
        self._encoder, self.specials = Encoder(tokenizer), SpecialTokens(tokenizer, special_tokens)
        self._identity = IdentityDataTransform(tokenizer)
        self._start, self._end = self._encoder.frame()
        self._start_text = "".join(tokenizer.convert_ids_to_tokens(self._start))
        self.tokenizer, self.text_key = tokenizer, text_key
        # For records that no file's reader has checked: the one column that may stand for the text, or "" for none.
        self.lone_column: str | None = None
        self.columns: list[str] | None = ["text", *TOKEN_COLUMNS] if text_key in (None, "input_ids") else [text_key]
        self.optional_columns = self.optional_columns if len(self.columns) > 1 else ()
        self._head, _, self._path = (text_key or "").partition(".")
        self.columns += [self._head] * bool(self._path)

    def fingerprint(self) -> str:
        options = self.text_key, self._start, *self.specials.identity
        return fingerprint("text", TRANSFORM_VERSION, tokenizer_fingerprint(self.tokenizer), *options)

    def reread(self, records: Sequence[Any]) -> list[Outcome | None]:
        return self._outcomes(
            records, lambda texts: [None if isinstance(x, str) else self._encode([x])[0] for x in texts]
        )

    def _read(self, record: Mapping[str, Any], notes: set[str]) -> str | _Document | list[Sample]:
        column = find_column(record, self.text_key or "text")
        if column is None and self._path and (head := find_column(record, self._head)) is not None:
            column = f"{head}.{self._path}"
            record = {
                **{key: each for key, each in record.items() if key != head},
                column: dig(record[head], self._path),
            }
        if is_tokenised(record) and (self.text_key is None or column in (None, "input_ids")):
            source = (column, record[column], f"data.text_key={column}") if column and not self.text_key else None
            return self._identity.read_beside(record, notes, source, "data.text_key=input_ids")
        if column is None:
            names = column_names(record)
            # A reader that was given `columns` may hand over `labels` alone, from a file that has more.
            if self.text_key is not None or len(names) != 1 or names[0].lower() in TOKEN_COLUMNS:
                wanted = self.text_key or "text"
                raise RecordError(
                    f"it has no column {wanted}; {list_columns(record)}. Set data.text_key.{suggest(wanted, names)}"
                )
            column = names[0]
            if self.lone_column is not None:
                check_lone_column({column: None}, lambda: self.lone_column)
            if is_from_csv(record) and column.strip().lower() not in _TEXT_HEADERS:
                notes.add(note("lone_column", repr(column[:60])))
        text = record.get(column)
        if not isinstance(text, str):
            found = "null" if text is None else f"of type {type(text).__name__}"
            hint = " For conversations, use data=chat." if isinstance(text, list) else ""
            raise RecordError(f"its column {column} is {found}, not text.{hint}")
        check_unicode(text)
        notes.update(_column_notes(tuple(record), column))
        trimmed = self.specials.up_to_own_end(text, notes) if text[-1:].isspace() else text
        if (literals := self.specials.in_document(trimmed, self._start_text, notes)) or len(trimmed) < len(text):
            return _Document(trimmed, literals or ())
        return text if text and not text.isspace() else []

    def _encode(self, texts: list[str | _Document]) -> list[list[Sample]]:
        start, end = self._start, self._end
        samples: list[list[Sample]] = []
        plain = self._encoder.each([text for text in texts if isinstance(text, str)])
        for text in texts:
            ids = next(plain) if isinstance(text, str) else self._encoder.spell(*text)[0]
            if not len(ids):
                samples.append([])
                continue
            first = len(start) if start and ids[: len(start)].tolist() != start else 0
            document = np.empty(first + len(ids) + (ids.item(-1) != end), np.int64)
            document[-1] = end
            document[first : first + len(ids)] = ids
            if first:
                document[:first] = start
            samples.append([{"input_ids": document}])
        return samples


class TextConversationTransform(_BatchedTransform):
    """One sample a conversation, with `labels` on the turns that `train_on` picks; for `each_turn`, a group.

    `chat_template` is what `build_chat_template` takes, or `none` to join a prompt and its completion as they are.
    The keywords are the options of `data=chat`. A record that is left with no target gives no sample, and one with
    `input_ids` is read as `IdentityDataTransform` reads it. `unrendered` counts, by kind, the conversations in which
    the template left data out. A record whose meaning only an option can settle is an `UndecidedRecordError`.
    """

    def __init__(
        self,
        tokenizer: Any,
        chat_template: Any = None,
        *,
        train_on: str = "assistant",
        keys: Mapping[str, str] | None = None,
        on_unrendered: str = "refuse",
        special_tokens: str = "auto",
        template_date: str = TEMPLATE_DATE,
        template_options: Mapping[str, Any] | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        check_choice("data.train_on", train_on, (*TRAIN_ON, EACH_TURN))
        self.has_groups = train_on == EACH_TURN
        self.record_warnings = chat_warnings(on_unrendered)
        self.tokenizer, self.train_on, self.on_unrendered = tokenizer, train_on, on_unrendered
        self.keys, self.roles = check_keys(keys), check_roles(roles)
        self.chat_reader = ConversationReader(self.keys, self.roles)
        if not any(map(self.keys.get, ("messages", "prompt", "completion", "chosen"))):
            self.optional_columns = (*self.optional_columns, EVENTS)
        # Read every column: chat files are narrow, and an error must be able to list what is there.
        self.columns: list[str] | None = None
        self.unrendered: Counter[str] = Counter()
        self._encoder, self.specials = Encoder(tokenizer), SpecialTokens(tokenizer, special_tokens)
        self._identity = IdentityDataTransform(tokenizer)
        self.closes_last_answer = True
        self.template, self._joins = None, chat_template == NO_TEMPLATE
        # Without a template, bare pairs and tokenised records still work, so the error waits for a conversation.
        if not self._joins and (chat_template is not None or getattr(tokenizer, "chat_template", None)):
            self.template = build_chat_template(chat_template, tokenizer, date=template_date, options=template_options)
            self.template.check("last" if self.has_groups else train_on)

    def fingerprint(self) -> str:
        template = NO_TEMPLATE if self._joins else self.template and self.template.fingerprint()
        # A run that was refused goes on under `warn`, which gives the same samples.
        on_unrendered = "warn" if self.on_unrendered == "refuse" else self.on_unrendered
        options = [self.train_on, self.keys, on_unrendered, *[self.roles] * bool(self.roles), *self.specials.identity]
        return fingerprint("chat", TRANSFORM_VERSION, tokenizer_fingerprint(self.tokenizer), template, options)

    def _read(self, record: Mapping[str, Any], notes: set[str]) -> Any:
        if is_tokenised(record) and not self._names_its_text(record):
            return self._identity.read_beside(record, notes, self._source_of_ids(record), "+data.keys.messages=false")
        drawn = [self._draw(each, record, notes) for each in self.chat_reader.conversations(record, notes)]
        return tuple(filter(None, drawn)) or []

    def _draw(self, conversation: Conversation, record: Mapping[str, Any], notes: set[str]) -> list[Rendering]:
        """The renderings of one conversation that have a target."""
        notes.update(self.template.notes(conversation) if self.template else conversation.notes)
        if not conversation.messages or conversation.is_rejected:
            return []
        self._check_text(conversation, record, notes)
        joins = self._joins or (self.template is None and conversation.is_pair)
        ends = self._ends_if_templated(conversation, joins, notes)

        def draw(each: Conversation) -> list[Rendering]:
            if joins or ends is not None:
                return [self._join(each, ends)]
            template = self._needed_template()
            if closes := self.closes_last_answer and template.leaves_last_answer_open:
                notes.add(note("closed"))
            if self.has_groups:
                return template.render_turns(each, closes)
            return [template.render(each, self.train_on, closes)]

        renderings = self._render(draw, [conversation], ends, notes)
        return [each for each in renderings if each.spans]

    def _ends_if_templated(self, conversation: Conversation, joins: bool, notes: set[str]) -> list[str] | None:
        """None, unless the prompt is already templated: then the tokens that may end its answer, beside end-of-text."""
        if self._joins:
            return None if self.specials.mode == "text" else []
        prompts = (content_text(each) for each in conversation.messages if each["role"] == "user")
        if (prompt := next(filter(self.specials.is_templated, prompts), None)) is None:
            return None
        if joins:
            return []
        if is_one_exchange(conversation) and (ends := self._needed_template().ends_of_answer(prompt)):
            notes.add(note("templated_prompt"))
            return ends
        notes.add(note("templated", "prompt"))
        return None

    def _join(self, conversation: Conversation, ends: list[str] | None, even_empty: bool = False) -> Rendering:
        is_templated = self._joins or bool(ends)
        return join_pair(
            conversation,
            self._encoder,
            self.train_on,
            is_templated=is_templated,
            ends=ends or (),
            even_empty=even_empty,
        )

    def _render(
        self,
        draw: Callable[..., list[Rendering]],
        conversations: Sequence[Conversation],
        ends: list[str] | None,
        notes: set[str],
    ) -> list[Rendering]:
        """Draw one record, whose special tokens are text unless it is templated, and count what is left out of it."""
        renderings = self.specials.render(draw, conversations, notes, is_templated=ends is not None)
        if kinds := {kind for each in renderings for kind in each.unrendered}:
            self._report(lost_data(kinds, self.on_unrendered, notes))
        return renderings

    def _needed_template(self) -> ChatTemplate:
        return self.template or build_chat_template(None, self.tokenizer)

    def _check_text(
        self, conversation: Conversation, record: Mapping[str, Any] | None = None, notes: set[str] | None = None
    ) -> None:
        check_text_alone(conversation, record or {}, self.keys, set() if notes is None else notes)

    def _names_its_text(self, record: Mapping[str, Any]) -> bool:
        return any(find_column(record, name) for place in ("messages", "prompt") if (name := self.keys.get(place)))

    def _source_of_ids(self, record: Mapping[str, Any]) -> tuple[str, Any, str] | None:
        if self.keys.get("messages") is False:
            return None
        with suppress(RecordError):
            text = self.chat_reader.conversation(record).text()
            return "conversation", text, "data.keys.messages or data.keys.prompt to its column"
        column = find_column(record, "text")
        return None if column is None else (column, record[column], f"data=text data.text_key={column}")

    def _report(self, kinds: set[str]) -> None:
        self.unrendered.update(kinds)
        if self.on_unrendered == "refuse" and self.record_warnings.refused:
            return
        # Warn at 1, 10, 100 and so on, which shows the scale and keeps the log short.
        if any(str(self.unrendered[kind]).rstrip("0") == "1" for kind in self.record_warnings.unsaid(kinds)):
            logger.warning("%s", unrendered_warning(self.unrendered, "conversations so far in this process"))

    def _encode(self, waiting: list[Any]) -> list[list[Sample]]:
        """Each record waits with the renderings of each of its conversations."""
        encoded = iter(self._encode_each([renderings for own in waiting for renderings in own]))

        def samples_of_next() -> list[Sample]:
            samples = [sample for each in next(encoded) for sample in masked_samples(*each)]
            return [join_group(samples)] if samples and self.has_groups else samples

        return [[sample for _ in own for sample in samples_of_next()] for own in waiting]

    def _encode_each(self, waiting: Sequence[Sequence[Rendering]]) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """The ids and the mask of each record's renderings."""
        texts, spans, _, literals = zip(*(each for own in waiting for each in own), strict=True)
        encoded = iter(self._encoder.encode_spans(texts, spans, literals))
        return [[next(encoded) for _ in own] for own in waiting]


# The options of `data=chat` that go to the transform, with their defaults.
CHAT_OPTIONS: Mapping[str, Any] = TextConversationTransform.__init__.__kwdefaults__ or {}


def build_text_transform(
    kind: str = "text", *, tokenizer: Any = None, chat_template: Any = None, text_key: str | None = None, **options: Any
) -> IdentityDataTransform | PlaintextTransform | TextConversationTransform:
    """The transform for `kind`: text, chat or identity. Called with a record, it gives a list of samples.

    `options` are those of `TextConversationTransform`. Another kind's arguments are not used.
    """
    check_choice("data.kind", kind, ("text", "chat", "identity"))
    for name in options:
        check_choice("An option", name, CHAT_OPTIONS)
    if kind == "identity":
        return IdentityDataTransform(tokenizer)
    if kind == "text":
        return PlaintextTransform(tokenizer, text_key, options.get("special_tokens", "auto"))
    return TextConversationTransform(tokenizer, chat_template, **options)
