"""The one form into which every layout is read, and from which every template is rendered.

Messages are typed dicts, because Jinja and processors read dicts, and a plain chat then needs no conversion.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, NotRequired, TypedDict

# A part's `type` is text, image, video or audio. Text is under `text`. A medium is under `path`, `url`, `bytes`,
# `base64` or its type's name, and any other key is an option that the record gave it, such as `fps`.
Part = dict[str, Any]
Content = str | list[Part]


class Function(TypedDict):
    name: str
    arguments: Mapping[str, Any]


class Call(TypedDict):
    id: NotRequired[str]
    type: str
    function: Function


class Turn(TypedDict):
    """A message's own keys. Only an assistant has reasoning and calls.

    Results have the role tool. They come in the order of their calls, with each call's `name` and its id, if any.
    """

    role: str
    content: Content
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Call]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


# A `Turn`, with any further key of the record's, which a template may read.
Message = dict[str, Any]


class Conversation(NamedTuple):
    """Messages in the form that chat templates read.

    A message has a `role` (system, user, assistant or tool) and a `content`: a string, or a list of parts whose `type`
    is text, image, video or audio. It may have `reasoning_content`, `tool_calls` with parsed arguments, and any other
    key of the record's. Results follow in the order of their calls.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    # Messages that the record keeps out of the loss: by a flag, or as part of a prompt.
    untrained: frozenset[int] = frozenset()
    # A bare prompt and completion, which mean something without a template too.
    is_pair: bool = False
    # Messages with tool calls whose content is "" because they had none. Some templates tell the two apart.
    contentless: frozenset[int] = frozenset()
    # The record's label marks its answer as bad, so nothing of it is a target.
    is_rejected: bool = False
    # The record's own variables for the template.
    options: Mapping[str, Any] | None = None
    # By message, the record's word for its role, for a template that knows that word.
    own_roles: Mapping[int, str] | None = None
    # How the record was understood: see data/record_warnings.py.
    notes: frozenset[str] = frozenset()

    def text(self) -> str:
        """The reasoning and the content of all messages, with line breaks between them."""
        texts = []
        for message in self.messages:
            texts += [message["reasoning_content"]] if "reasoning_content" in message else []
            texts.append(content_text(message))
        return "\n".join(texts)


class Preference(NamedTuple):
    """Two whole conversations whose first `shared` messages are the same, and are untrained."""

    chosen: Conversation
    rejected: Conversation
    shared: int


class View(NamedTuple):
    """One conversation of a record, as a record of plain columns with the `data.keys` that it needs."""

    record: Mapping[str, Any]
    keys: Mapping[str, Any] = MappingProxyType({})
    notes: tuple[str, ...] = ()


def content_text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
