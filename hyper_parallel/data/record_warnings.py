"""Counts what is noticed in records as they are read, such as unused columns, and words the warnings for it.

A note is a string of a kind and its subjects, so that counts of notes can be sent between processes and saved as JSON.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hyper_parallel.data.errors import RecordError, UndecidedRecordError, check_choice
from hyper_parallel.data.logger import logger, printable

_BETWEEN = "\t"
# Records whose keys are data would otherwise give a note each.
MAX_NOTES = 1000
# A loss of data beyond this share is warned of.
NOTABLE_SHARE = 0.01
_MOST_LISTED, _MOST_TOLD = 12, 100
_UNUSED_KEY = "If one is a flag or holds data, rename it to a key that docs/chat.md lists."


UNRENDERED_ADVICE = "To keep all of it, set data.model_assets.chat_template to another template, such as chatml."
# What a template leaves out of a conversation rightly, since it does the same when the model is served.
EARLIER_REASONING = "earlier reasoning"
# The kinds of note about records whose meaning only an option can settle. The last is data that a template leaves out.
UNDECIDED = (
    *(
        "rival",
        "rated",
        "elsewhere",
        "as_json",
        "unknown_flag",
        "unread_turns",
        "no_media",
        "lone_column",
        "unread_media",
        "unread_mask",
    ),
    *("unread_option", "zero_label", "templated", "unread_media_option", "lost"),
)


class Wording(NamedTuple):
    """The message for one kind of note.

    `text` is a format string. `{0}`, `{1}`, ... are a note's subjects, `{records}` is its count, and `{all}` lists the
    subjects of all notes of the kind. `{total}` adds them up, where each is a number in one record.
    """

    text: str
    is_warning: bool = True


WORDINGS = {
    "column": Wording("Columns: {all}.", False),
    "other_column": Wording("Unused columns: {all}.", False),
    "unused": Wording("Unused columns, which are not trained on: {all}. To use one, name it in data.keys."),
    "unread_media": Wording(
        "Columns that look like media, and are not read beside a record's other media: {all}. "
        "Name the column to read with +data.keys.images=, videos= or audios=, or set it to false to read no column."
    ),
    "media_option": Wording("Options of media that are followed: {all}.", False),
    "unread_media_option": Wording(
        "Media have the option {0} in {records}, which cannot be followed for them under this processor. "
        "To train without it, add it to data.ignore_media_options=[{0}]."
    ),
    "frame_list": Wording(
        "A video is given as its frames in {records}: data.fps a second, unless its part says.", False
    ),
    "grounded": Wording("Names and boxes are filled in from the column objects in {records}.", False),
    "video_marker": Wording("The marker <image> stands for a video in {records}.", False),
    "rival": Wording(
        "The columns {0} and {1} could both be the {2}, and differ in {records}. "
        "Choose with +data.keys.{2}={0} or +data.keys.{2}={1}."
    ),
    "replaced": Wording("The column {0} takes the place of the messages' own last answer in {records}."),
    "rejected_column": Wording("Rejected answers are unused, and never trained on: {all}."),
    "rejected": Wording(
        "The column {0} marks the answer as rejected in {records}, which are not trained on. "
        "If it means something else, set +data.keys.label=false."
    ),
    "equal": Wording("The chosen and the rejected answer are the same in {records}, which are left out."),
    "rated": Wording(
        "The column {0} rates the only answer in {records}, so bad answers would be trained on too. For the best of "
        "each prompt, gather its answers in one record, as lists under responses and scores; to train on every "
        "record, set +data.keys.score=false."
    ),
    "ranked": Wording("Several answers are ranked in {records}.", False),
    "tied": Wording("Pairs of answers that tie are left out: {total} in {records}."),
    "unranked": Wording("An answer has no rank, or no other to be compared with, in {records}, and is left out."),
    "no_best": Wording("A prompt has no best answer in {records}, since all tie or have no rank, and is left out."),
    "joined": Wording(
        "The prompt and the answers are bare texts in {records}, and are joined without the tokenizer's chat "
        "template. To make conversations of them, set data.model_assets.chat_template=tokenizer."
    ),
    "other_turns": Wording(
        "The two sides go on with turns that are not the assistant's in {records}. Those are targets too, "
        "as is all that follows the shared history."
    ),
    "zero_label": Wording(
        "The column {0} is 0 in {records}, which may mark a rejected answer or be a class. To leave those records "
        "out, set +data.keys.label={0}; to train on them, +data.keys.label=false."
    ),
    "message_key": Wording(f"Keys of messages that are not used: {{all}}. {_UNUSED_KEY}"),
    "call_key": Wording(f"Keys of tool calls that are not used: {{all}}. {_UNUSED_KEY}"),
    "part_key": Wording("Keys of content parts that are not used: {all}. A flag counts only on a whole message."),
    "part": Wording("Content parts that hold no text, and are left out: {all}."),
    "option": Wording("Entries of chat_template_kwargs that the chat template does not read: {all}."),
    "unread_option": Wording("The chat template does not read these data.template_options: {all}. Unset them."),
    "as_json": Wording(
        "A list or an object stands in {1} of {records}, and is not plainly an answer. To take the text out of a "
        "column, give a path, such as +data.keys.{0}={1}.0 or {1}.text; to train on its JSON, set +data.keys.{0}={1}."
    ),
    "unknown_flag": Wording(
        "The key {0} of messages may keep answers out of the loss in {records}. If true means to train on a turn, set "
        "+data.keys.train={0}; if it means not to, +data.keys.masked={0}; if it is no flag, +data.keys.train=false."
    ),
    "unread_turns": Wording(
        "The column {0} holds messages beside a prompt and its answer in {records}. To train on those messages, set "
        "+data.keys.messages={0}; on the prompt and its answer, +data.keys.messages=false."
    ),
    "no_media": Wording(
        "There is {0} in {records}, and the model would be given no {1}. For media, use data=omni, with "
        "data.pairs=true for pairs; to train on the text alone, set +data.keys.{1}s=false."
    ),
    "event": Wording("Events that hold no message, and are passed over: {all}.", False),
    "alternating": Wording("Messages that are bare texts are taken as the user's and the assistant's in turn.", False),
    "no_prompt": Wording("The prompt is empty in {records}. If another column holds it, set +data.keys.prompt=."),
    "elsewhere": Wording(
        "The column {0} is empty in {records} whose unused column {1} holds text. If that is the {2}, set "
        "+data.keys.{2}={1}; to leave the {2} empty, +data.keys.{2}={0}."
    ),
    "closed": Wording("The chat template leaves a last answer open, so its stop token is added in {records}.", False),
    "templated": Wording(
        "A message is already templated in {records}, and the chat template would wrap it twice. To join a prompt and "
        "its completion as they are, set data.model_assets.chat_template=none; if the markup is ordinary text, set "
        "data.special_tokens=text."
    ),
    "own_end": Wording("White space after a document's own end-of-text is dropped in {records}.", False),
    "templated_prompt": Wording("The prompt is already templated in {records}, and is not wrapped again.", False),
    "special": Wording(
        "Records hold special tokens, which are spelt as ordinary text: {all}. "
        "If they are meant as those tokens, set data.special_tokens=keep."
    ),
    "earlier_reasoning": Wording(
        "The chat template drops the reasoning of earlier turns in {records}, as it does when serving. "
        "data.train_on=each_turn trains on that too.",
        False,
    ),
    "lone_column": Wording(
        "The first line of a CSV, {0}, may be a document, or the header of {records}. If it is a document, set "
        "data.csv_header_line=0; if it is the header, set data.text_key to it."
    ),
    "ids_used": Wording("In {records} with both {0} and input_ids, the input_ids are used. To tokenise anew, set {1}."),
    "token_column": Wording(
        "Arrays beside input_ids that are not used, and reach no model: {all}. If one is a mask, name it loss_mask."
    ),
    "unread_mask": Wording(
        "The column {0} looks like a loss mask in {records}, in which every token would be a target. If it is one, "
        "rename it loss_mask; to train on every token and pass it on as a field, set +fields.{0}=token."
    ),
    "packed": Wording("Rows that are already packed are taken apart at their boundaries: {all}.", False),
    "plain_labels": Wording("Every token is a target in {records}, which are read as plain text and split.", False),
}


def note(kind: str, *subjects: object) -> str:
    return _BETWEEN.join([kind, *(" ".join(str(subject).split())[:80] for subject in subjects)])


def kind_of(noted: str) -> str:
    return noted.partition(_BETWEEN)[0]


def subject_of(noted: str) -> str:
    return noted.partition(_BETWEEN)[2]


class RecordWarnings:
    """How many records had each note, for one transform.

    `said` holds the notes that were reported at the start of the run. Once it is set, any other note is logged when it
    first occurs.

    `refused` are the kinds of note that stop a run. A record with one raises, unless `is_quiet` says that the caller
    adds up the counts, and then asks for their `refusal`.
    """

    def __init__(self, refused: tuple[str, ...] = ()) -> None:
        self.refused = tuple(kind + _BETWEEN for kind in refused)
        self.counts: Counter[str] = Counter()
        self.said: set[str] | None = None
        self.is_quiet = False

    def add(self, notes: Collection[str]) -> None:
        counts = self.counts
        if self.refused and not self.is_quiet and (refusal := self.refusal(dict.fromkeys(notes, 1))):
            raise UndecidedRecordError(refusal)
        for each in notes:
            if each in counts:
                counts[each] += 1
            elif len(counts) < MAX_NOTES or kind_of(each) in (*UNDECIDED, "special"):
                counts[each] = 1
                if self.said is not None and len(counts) < _MOST_TOLD and self.unsaid([each]):
                    for remark in remarks({each: 1}):
                        if remark.is_warning:
                            logger.warning("Further into the data, and not counted beyond the first: %s", remark.text)

    def refusal(self, counts: Mapping[str, int]) -> str | None:
        """Why records with these counts of notes cannot be trained on, and what to set; or None if they can."""
        if not (refused := {each: count for each, count in counts.items() if each.startswith(self.refused)}):
            return None
        causes = [remark.text for remark in remarks(refused)]
        if lost := sorted(each for each in refused if kind_of(each) == "lost"):
            kinds = ", ".join(f"{subject_of(each)} in {_records(refused[each])}" for each in lost)
            causes.append(
                f"The chat template leaves out {kinds}. {UNRENDERED_ADVICE} "
                "To train on the rest, set data.on_unrendered=warn."
            )
        return " ".join(causes)

    def unsaid(self, subjects: Iterable[str]) -> list[str]:
        return [] if self.is_quiet else [each for each in subjects if each not in (self.said or ())]


def chat_warnings(on_unrendered: str) -> RecordWarnings:
    """Those of a transform for conversations, under this `data.on_unrendered`."""
    check_choice("data.on_unrendered", on_unrendered, ("refuse", "warn", "error"))
    return RecordWarnings(UNDECIDED if on_unrendered == "refuse" else UNDECIDED[:-1])


def lost_data(unrendered: Collection[str], on_unrendered: str, notes: set[str]) -> set[str]:
    """Note what a template left out of one record, and return the kinds that are a loss of data."""
    if EARLIER_REASONING in unrendered:
        notes.add(note("earlier_reasoning"))
    lost = set(unrendered) - {EARLIER_REASONING}
    if lost and on_unrendered == "error":
        raise RecordError(
            f"the chat template leaves out its {' and '.join(sorted(lost))}. {UNRENDERED_ADVICE} "
            "To train on the rest, set data.on_unrendered=warn."
        )
    notes.update(note("lost", kind) for kind in lost)
    return lost


class Remark(NamedTuple):
    """One message to show, and the number of records that it is about."""

    kind: str
    text: str
    is_warning: bool
    count_of_records: int


def remarks(counts: Mapping[str, int], records: int | None = None) -> list[Remark]:
    """The messages for these counts, in the order of `WORDINGS`. Information true of all `records` has no count."""
    found = []
    for kind, (text, is_warning) in WORDINGS.items():
        own = sorted((each for each in counts if kind_of(each) == kind), key=lambda each: (-counts[each], each))
        if own and "{all}" in text:
            listed = [
                subject_of(each) + f" ({_records(counts[each])})" * (is_warning or counts[each] != records)
                for each in own[:_MOST_LISTED]
            ]
            more = f" and {len(own) - _MOST_LISTED:,} more" * (len(own) > _MOST_LISTED)
            found.append(Remark(kind, printable(text.format(all=", ".join(listed) + more)), is_warning, counts[own[0]]))
            continue
        if own and "{total}" in text:
            count = sum(counts[each] for each in own)
            sentence = text.format(total=f"{total_of(counts, kind):,}", records=_records(count))
            found.append(Remark(kind, sentence, is_warning, count))
            continue
        for each in own[:_MOST_LISTED]:
            sentence = text.format(*each.split(_BETWEEN)[1:], records=_records(counts[each]))
            found.append(Remark(kind, printable(sentence), is_warning, counts[each]))
    return found


def total_of(counts: Mapping[str, int], kind: str) -> int:
    """The sum over all records of a kind of note whose subject is a number."""
    return sum(int(subject_of(each)) * count for each, count in counts.items() if kind_of(each) == kind)


def _records(count: int) -> str:
    return f"{count:,} record{'s' * (count != 1)}"


def unrendered_warning(counts: Mapping[str, int], counted: str = "conversations") -> str:
    """The warning for data that a chat template leaves out. `counts` are by the kind of data."""
    kinds = ", ".join(f"{kind} in {count:,}" for kind, count in sorted(counts.items()))
    return f"The chat template leaves out data, which is not trained on ({counted}: {kinds}). {UNRENDERED_ADVICE}"
