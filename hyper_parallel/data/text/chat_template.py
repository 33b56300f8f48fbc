"""Renders conversations with a chat template, and finds which parts of the text the assistant wrote."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.errors import ConfigError, RecordError, check_choice, suggest
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.record_warnings import EARLIER_REASONING, note
from hyper_parallel.data.text.conversation import TRAIN_ON, Conversation, Message
from hyper_parallel.data.text.conversation.form import content_text
from hyper_parallel.data.text.encoder import Encoder, Span, check_unicode
from hyper_parallel.data.text.template_habits import TemplateHabits
from hyper_parallel.data.text.template_layout import ADVICE, TurnLayout
from hyper_parallel.data.text.template_marks import EARLIER_PREAMBLES, REASONING, TAG, MarkedMessages, tag_pattern
from hyper_parallel.data.text.template_probing import FRAME_MARKS, ProbedTemplate

# What a template that prints today's date is told, so that the same record gives the same tokens on any day.
TEMPLATE_DATE = "2025-01-01"
# Raise it when a conversation would get other text or spans, so that no old cache is served.
MASK_VERSION = 1
MAX_TEMPLATE_BYTES = 1 << 20
# In place of a template: a prompt and its completion are joined as they are.
NO_TEMPLATE = "none"
# The tokenizer's own template, by name: for bare preference pairs, which are otherwise joined.
OWN_TEMPLATE = "tokenizer"
# For `train_on`: a sample for each answer, in which it is the last.
EACH_TURN = "each_turn"

_OPTION = "data.model_assets.chat_template"
# Arguments of apply_chat_template, which a template's variables are passed beside.
_RESERVED = (
    *("messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask", "sanitize_control_tokens"),
)
_SWITCH = re.compile(r"[\w/.-]{1,20}")
_MESSAGE_KEY = re.compile(
    r"""\b(?:\w*message|msg|m|turn|messages\[[^]]*\])(?:\.get\(['"]|\[['"]|\.)(\w+)"""
    r"""|['"](\w+)['"] in \w*(?:message|msg)"""
)
_MOST_VARIANTS = 64
# The variables by which a generation prompt lets the model reason.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


_TOOLS = (
    r"{% set listing %}You can call these tools:{{ '\n' }}<tools>"
    r"{% for tool in tools or [] %}{{ '\n' + tool | tojson }}{% endfor %}{{ '\n' }}</tools>{% endset %}"
    r"{% if tools and messages[0].role != 'system' %}"
    r"{% set messages = [{'role': 'system', 'content': ''}] + messages %}"
    r"{% endif %}"
)
_BODY = (
    r"{% if message['reasoning_content'] %}"
    r"{{ '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' }}{% endif %}"
    r"{{ content }}"
    r"{% if tools and loop.first %}{{ ('\n\n' if content else '') + listing }}{% endif %}"
    r"{% for call in message['tool_calls'] or [] %}"
    r"{{ ('\n' if content or not loop.first else '') + '<tool_call>\n' }}"
    r"{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '\n</tool_call>' }}"
    r"{% endfor %}"
)

BUILT_IN_TEMPLATES = {
    "chatml": (
        _TOOLS + r"{% for message in messages %}{% set content = message['content'] %}"
        r"{{ '<|im_start|>' + message['role'] + '\n' }}" + _BODY + r"{{ '<|im_end|>\n' }}{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "plain": (
        _TOOLS + r"{% for message in messages %}{% set answers = message['role'] == 'assistant' %}"
        r"{% set content = message['content'].removesuffix(eos_token) if answers else message['content'] %}"
        r"{{ ('' if loop.first else '\n\n') + message['role'] | capitalize + ': ' }}"
        + _BODY
        + r"{% if answers %}{{ eos_token }}{% endif %}{% endfor %}"
        r"{% if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"
    ),
}
_BUILT_INS = " or ".join(BUILT_IN_TEMPLATES)


class Rendering(NamedTuple):
    """A conversation's text, its targets as character spans in order, and the kinds of data that were left out.

    literals: where the special tokens begin that are to be spelt as text. None leaves the text to the tokenizer.
    """

    text: str
    spans: list[Span]
    unrendered: frozenset[str] = frozenset()
    literals: tuple[int, ...] | None = None


class _Renderer:
    """Renders conversations with one Jinja source, using what probing has shown about it."""

    def __init__(self, tokenizer: Any, source: str, options: Mapping[str, Any]) -> None:
        self.source, self.probed = source, ProbedTemplate(tokenizer, source, options)
        self.habits = TemplateHabits(self.probed)
        self._end_of_text = tokenizer.eos_token or ""

    @cached_property
    def layout(self) -> TurnLayout:
        return TurnLayout(self.probed)

    @cached_property
    def _source_tags(self) -> re.Pattern[str]:
        return tag_pattern(self.source, FRAME_MARKS)

    @cached_property
    def _layout_tags(self) -> re.Pattern[str]:
        return tag_pattern(self.source, [self._end_of_text, *self.layout.stops, *FRAME_MARKS])

    def _closed(self, text: str, start: int, stop: int, answer: Mapping[str, Any]) -> tuple[str, Span]:
        """The text and the span of its last answer, with the token by which the model would end that answer."""
        layout = self.layout
        end = ("tool_calls" in answer and layout.call_stop) or layout.last_stop or self._end_of_text
        # Anything but white space after the answer is a generation prompt, which the template always writes.
        text = (text[:stop] if text[stop:].strip() else text) + end
        return text, (start, len(text))

    def render(
        self, conversation: Conversation, train_on: str, variables: Mapping[str, Any], closes: bool = False
    ) -> Rendering:
        probed, tools = self.probed, self.probed.tools_of(conversation)
        messages = probed.adapt(conversation)
        text = probed.apply(messages, tools, variables=variables)
        check_unicode(text)
        marked = MarkedMessages(messages, text, self._source_tags if train_on == "all" else self._layout_tags)
        try:
            pieces, unrendered = marked.locate(probed.apply(marked.messages, tools, variables=variables))
        except RecordError:
            pieces, unrendered = None, frozenset()
        if train_on == EACH_TURN:  # each earlier turn has a sample of its own
            unrendered -= {EARLIER_REASONING, EARLIER_PREAMBLES}
        if tools and not probed.renders_tools:
            unrendered |= {"tools"}
        closes = closes and messages[-1]["role"] == "assistant" and not self.layout.closes_last_turn
        if train_on == "all":
            if closes:
                text, _ = self._closed(text, 0, len(text), messages[-1])
            return Rendering(text, [(0, len(text))] if text else [], unrendered)
        if pieces is None:
            raise RecordError(f"the chat template rewrites its text in a way that cannot be followed. {ADVICE}")
        # A turn with nothing of its content or calls in the text is no answer, whatever the template puts there.
        trained = {piece.message for piece in pieces if piece.kind != REASONING} - conversation.untrained
        if train_on in ("last", EACH_TURN):
            trained &= {max((at for at, each in enumerate(messages) if each["role"] == "assistant"), default=-1)}
        spans = self.layout.spans(text, pieces, messages)
        targets = [(start, stop) for start, stop, index in spans if index in trained]
        if closes and len(messages) - 1 in trained:
            text, targets[-1] = self._closed(text, *targets[-1], messages[-1])
        return Rendering(text, targets, unrendered)

    def prompt(self, conversation: Conversation, count: int, variables: Mapping[str, Any]) -> str:
        probed = self.probed
        history = probed.adapt(conversation._replace(messages=conversation.messages[:count]))
        return probed.apply(history, probed.tools_of(conversation), True, variables)

    def render_turn(self, conversation: Conversation, variables: Mapping[str, Any], closes: bool) -> Rendering | None:
        """The generation prompt and then the last answer. None if that has reasoning, which the prompt rules out."""
        rendering, (*history, answer) = self.render(conversation, EACH_TURN, variables, closes), conversation.messages
        if not rendering.spans or not history or history[-1]["role"] == "assistant":
            return rendering
        text, ((start, stop), *later), unrendered, _ = rendering
        reasons = "reasoning_content" in answer and "reasoning" not in unrendered
        reasons = reasons or any(tag in content_text(answer) for tag in (FRAME_MARKS[1], "</think>"))
        prompt = self.prompt(conversation, len(history), variables)
        if (found := self.layout.after_prompt(text, (start, stop), prompt, reasons)) is None:
            return None
        shift = len(found[0]) - len(text)
        spans = [(found[1], stop + shift), *((first + shift, last + shift) for first, last in later)]
        return Rendering(found[0], spans, unrendered)


class ChatTemplate:
    """Renders conversations as `tokenizer.apply_chat_template` does, and finds the assistant's part.

    `tokenizer` may be a processor. `template` is Jinja source, or None for the tokenizer's or processor's own.
    `date` is what the template takes for today, and `options` are further variables of the template.
    `source` is the template as a tokenizer's `chat_template` would hold it.

    A conversation is first rearranged where the template could not hold it: see `template_habits.py`.

    It needs no generation tags, and costs two renderings and one tokenisation however many turns there are.
    A target runs from after a turn's header and generation prompt through its end-of-turn token. In the rarer cases:

    - With no end-of-turn token (GLM), the model stops by writing the next turn's opening token, so that is a target.
      `closes` adds it after a last answer too, or end-of-text if turns open with no token.
    - A header that is repeated inside a turn (gpt-oss, after reasoning) is written by the model, so it is a target.
    - A turn with no header or no end (DeepSeek-V3's first template, at a second round of calls) is a RecordError.
    - A turn of which nothing is printed is no target, since it would teach the model to answer with silence.
    - A special token's text in the data moves no mask. `special_tokens.py` decides whether it becomes that token.
    - A token across the start of a target is a target, unless all it holds of the target is white space.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        *,
        date: str = TEMPLATE_DATE,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = _text_tokenizer(tokenizer)
        self.encoder = Encoder(self.tokenizer)
        self.options = _check_options(options)
        day = _check_date(date)
        given = template or getattr(tokenizer, "chat_template", None) or getattr(self.tokenizer, "chat_template", None)
        if not given:
            raise ConfigError(
                f"The tokenizer has no chat template, as is usual for a base model. Set {_OPTION} to a built-in one "
                f"({_BUILT_INS}), or to a .jinja file."
            )
        # A tokenizer may hold several, of which `tool_use` serves the conversations that have tools.
        named = given if isinstance(given, Mapping) else {"default": given}
        if not isinstance(named.get("default"), str):
            raise ConfigError(f"The chat template must be Jinja source, or hold one named default. Set {_OPTION}.")
        self.source = given
        self._renderers = [
            _Renderer(self.tokenizer, with_date(named[name], day), self.options)
            for name in ("default", "tool_use")
            if name in named
        ]
        self._variants: dict[str, _Renderer] = {}
        self.rearranges = True
        sources = " ".join(renderer.source for renderer in self._renderers)
        keys = {key for found in _MESSAGE_KEY.findall(sources) for key in found}
        self._read_keys = {note("message_key", key) for key in keys}
        self._variables = set(re.findall(r"\w+", sources)).difference(_RESERVED)
        self._unread_options = {note("unread_option", name) for name in self.options if name not in self._variables}
        self._escaped = None
        # A release of transformers that lacks this setting still keeps it among the tokenizer's arguments.
        saved = getattr(self.tokenizer, "init_kwargs", {}).get("sanitize_control_tokens")
        if getattr(self.tokenizer, "sanitize_control_tokens", saved):
            self._escaped = tag_pattern("", filter(str.strip, self.tokenizer.get_added_vocab()))

    def check(self, train_on: str = "assistant") -> None:
        """Raise now if no conversation could be masked with this template."""
        check_choice("data.train_on", train_on, TRAIN_ON)
        layouts = [] if train_on == "all" else [renderer.layout for renderer in self._renderers]
        if not self.tokenizer.eos_token and not all(each.closes_last_turn or each.last_stop for each in layouts):
            raise ConfigError(
                "The chat template ends an answer with no token, and the tokenizer has no end-of-text, so the model "
                f"could not learn to stop. Set {_OPTION} to another, such as chatml."
            )

    @cached_property
    def leaves_last_answer_open(self) -> bool:
        """Whether nothing ends a conversation's last answer, which then would not teach the model to stop."""
        try:
            return False in [renderer.layout.closes_last_turn for renderer in self._renderers]
        except ConfigError:
            return False

    def ends_of_turn(self) -> list[str]:
        """The texts at which generation should stop. There are none if the template's turns cannot be told apart."""
        try:
            return list(dict.fromkeys(stop for renderer in self._renderers for stop in renderer.layout.final_stops))
        except ConfigError:
            return []

    def render(self, conversation: Conversation, train_on: str = "assistant", closes: bool = False) -> Rendering:
        """Return the conversation's text and its target spans. `closes` ends a last answer that is left open.

        Raises a `RecordError` if the template refuses the conversation, or if its targets cannot be found for certain.
        """
        if train_on not in TRAIN_ON:
            check_choice("data.train_on", train_on, TRAIN_ON)
        if not conversation.messages:
            return Rendering("", [])
        renderer, variables = self._choose(conversation)
        arranged, origins = self._arrange(renderer, conversation)
        if origins and train_on == "last":  # the last answer may have become several turns
            last = max((at for at, each in enumerate(conversation.messages) if each["role"] == "assistant"), default=-1)
            earlier = {at for at, origin in enumerate(origins) if origin != last}
            arranged, train_on = arranged._replace(untrained=arranged.untrained | earlier), "assistant"
        rendering = renderer.render(arranged, train_on, variables, closes)
        return rendering._replace(spans=[]) if conversation.is_rejected else rendering

    def fitted_messages(self, conversation: Conversation) -> list[Message]:
        """The messages that `render` gives the template."""
        renderer, _ = self._choose(conversation)
        return renderer.probed.adapt(self._arrange(renderer, conversation)[0])

    def _arrange(self, renderer: _Renderer, conversation: Conversation) -> tuple[Conversation, list[int] | None]:
        return renderer.habits.arrange(conversation) if self.rearranges else (conversation, None)

    def render_turns(self, conversation: Conversation, closes: bool = False) -> list[Rendering]:
        """For each answer that is trained on, the prompt that the model was given, and then that answer."""
        renderer, variables = self._choose(conversation)
        if not self.rearranges:
            return [renderer.render(each, EACH_TURN, variables, closes) for each in _up_to_answers(conversation)]
        return [self._render_turn(each, closes) for each in _up_to_answers(renderer.habits.in_order(conversation)[0])]

    def _render_turn(self, conversation: Conversation, closes: bool) -> Rendering:
        renderer, variables = self._choose(conversation)
        if rendering := renderer.render_turn(renderer.habits.with_reasoning(conversation), variables, closes):
            return rendering
        # An answer with reasoning was written with reasoning switched on, unless the user says otherwise.
        switches = self._variables.intersection(_THINKING_SWITCHES)
        if switches and switches.isdisjoint({*variables, *self.options}):
            options = {**variables, **dict.fromkeys(switches, True)}
            return self._render_turn(conversation._replace(options=options), closes)
        raise RecordError(
            f"message {len(conversation.messages)} has reasoning, and the template's generation prompt leaves no place "
            "for it. Switch reasoning on in data.template_options, or set data.train_on=assistant."
        )

    def render_prompt(self, conversation: Conversation, count: int) -> str:
        """The text that a model would be given in order to answer the first `count` messages."""
        renderer, variables = self._choose(conversation)
        arranged, origins = self._arrange(renderer, conversation)
        return renderer.prompt(arranged, sum(each < count for each in origins) if origins else count, variables)

    def _choose(self, conversation: Conversation) -> tuple[_Renderer, dict[str, Any]]:
        """The renderer for a conversation, and those of the conversation's variables that the template reads."""
        if self._escaped and (found := self._escaped.search(str((conversation.messages, conversation.tools)))):
            raise RecordError(
                f"it holds the special token {found[0]}, and the tokenizer is set to sanitize_control_tokens, "
                "under which targets cannot be found."
            )
        variables = {name: each for name, each in (conversation.options or {}).items() if name in self._variables}
        return self._renderer(bool(conversation.tools), variables), variables

    def _renderer(self, has_tools: bool, variables: Mapping[str, Any]) -> _Renderer:
        """The renderer that was probed with these variables.

        A short value, such as enable_thinking=false, may change how turns open, so each combination of them is probed.
        Longer values are taken to be plain text.
        """
        renderer = self._renderers[-has_tools]
        switches = {name: each for name, each in variables.items() if _SWITCH.fullmatch(str(each))}
        if not switches:
            return renderer
        key = repr([has_tools, sorted(switches.items())])
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            try:
                self._variants[key] = _Renderer(self.tokenizer, renderer.source, self.options | switches)
            except ConfigError as error:
                raise RecordError(f"its chat_template_kwargs do not suit the template. {error}") from None
        return self._variants[key]

    def notes(self, conversation: Conversation) -> set[str]:
        """The conversation's notes under this template, which may read keys and options that others ignore."""
        notes = self._unread_options | (conversation.notes - self._read_keys)
        for name, value in (conversation.options or {}).items():
            if name not in self._variables and value != "":
                notes.add(note("option", name))
        return notes

    @cached_property
    def markup(self) -> str | None:
        """The header that opens an answer, or None if ordinary text could contain it too."""
        try:
            header = self._renderers[0].layout.header.strip()
        except ConfigError:
            return None
        return header if re.search(TAG, header) else None

    def ends_of_answer(self, prompt: str) -> list[str] | None:
        """If a templated prompt ends in an open answer, the tokens that may close that answer, the usual one first."""
        if self.markup is None or self.markup not in prompt:
            return None
        layout, answer = self._renderers[0].layout, prompt.rpartition(self.markup)[2]
        return None if any(stop in answer for stop in layout.stops) else [layout.last_stop, *layout.stops]

    def encode(self, conversation: Conversation, train_on: str = "assistant") -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which of them are targets. Special tokens in the data are read as the tokenizer reads them."""
        text, spans, *_ = self.render(conversation, train_on)
        return self.encoder.encode_spans([text], [spans])[0]

    def fingerprint(self) -> str:
        """A digest of what decides the text and the targets."""
        sources = [renderer.source for renderer in self._renderers]
        return fingerprint(MASK_VERSION, sources, self.options, self.tokenizer.special_tokens_map, bool(self._escaped))


def _up_to_answers(conversation: Conversation) -> list[Conversation]:
    return [
        conversation._replace(messages=conversation.messages[: at + 1])
        for at, message in enumerate(conversation.messages)
        if message["role"] == "assistant" and at not in conversation.untrained
    ]


def build_chat_template(
    chat_template: Any, tokenizer: Any, *, date: str = TEMPLATE_DATE, options: Mapping[str, Any] | None = None
) -> ChatTemplate:
    """Build a `ChatTemplate` for a tokenizer.

    `chat_template` is None or `tokenizer` for the tokenizer's own, `chatml` or `plain` for a built-in one, the path of
    a `.jinja` file, Jinja source, or a `ChatTemplate`.
    """
    if isinstance(chat_template, ChatTemplate):
        if options or date != TEMPLATE_DATE:
            raise ConfigError(
                f"data.template_date and data.template_options do not reach a template that {_OPTION} has built. "
                "Give them to it as date and options."
            )
        return chat_template
    source = None if chat_template in (None, OWN_TEMPLATE) else _read_source(chat_template, _text_tokenizer(tokenizer))
    return ChatTemplate(tokenizer, source, date=date, options=options)


def templates_of(transform: Any) -> list[Any] | None:
    """For `Vocabulary.chat_templates`: the source of a transform's `template`, if it has one."""
    template = getattr(transform, "template", None)
    return [template.source] if isinstance(template, ChatTemplate) else None


def _text_tokenizer(tokenizer: Any) -> Any:
    return tokenizer if hasattr(tokenizer, "convert_ids_to_tokens") else getattr(tokenizer, "tokenizer", tokenizer)


def _read_source(given: Any, tokenizer: Any) -> Any:
    if isinstance(given, Mapping):  # a tokenizer's several templates, by name
        return given
    if not isinstance(given, str | Path):
        raise ConfigError(f"{_OPTION} must be a name, a file, Jinja source or a ChatTemplate, not {given!r:.80}.")
    given = str(given)
    if given in BUILT_IN_TEMPLATES:
        start = "".join(tokenizer.convert_ids_to_tokens(Encoder(tokenizer).start_ids)) if tokenizer else ""
        if given == "plain" and tokenizer and not tokenizer.eos_token:
            raise ConfigError(f"{_OPTION}=plain ends answers with end-of-text, which the tokenizer lacks. Use chatml.")
        return ("{{ " + json.dumps(start) + " }}" if start else "") + BUILT_IN_TEMPLATES[given]
    if "{{" in given or "{%" in given:
        return given
    try:
        path = Path(given).expanduser()
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ConfigError(f"{_OPTION}={given} is over the limit of {MAX_TEMPLATE_BYTES:,} bytes for a template.")
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{_OPTION}={given} is neither a built-in template ({_BUILT_INS}) nor a readable UTF-8 file "
            f"({getattr(error, 'strerror', error)}).{suggest(given, BUILT_IN_TEMPLATES)}"
        ) from None
    if not source.strip():
        raise ConfigError(f"{_OPTION}={given} is an empty file.")
    return source


def _check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ConfigError(f"data.template_options={options!r} must be a mapping, such as {{enable_thinking: false}}.")
    for name in options or {}:
        if name in _RESERVED:
            raise ConfigError(f"data.template_options cannot set {name}.")
    return dict(options or {})


def _check_date(date: str) -> datetime.date:
    try:
        return datetime.date.today() if date == "today" else datetime.date.fromisoformat(str(date))
    except ValueError:
        raise ConfigError(f"data.template_date={date} must be a date such as {TEMPLATE_DATE}, or today.") from None


def with_date(source: str, day: datetime.date) -> str:
    """Make `strftime_now` give a fixed day. This takes a macro, because templates cannot be passed a function."""
    if "strftime_now" not in source:
        return source
    codes = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"}
    codes |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in codes.items())
    # Jinja drops the one line break after a block, so the source starts a line as it did.
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def is_one_exchange(conversation: Conversation) -> bool:
    """Whether it is one prompt and one answer, with no tools."""
    messages = conversation.messages
    is_pair = [each["role"] for each in messages] == ["user", "assistant"]
    return is_pair and not conversation.tools and "tool_calls" not in messages[1]


def join_pair(
    conversation: Conversation,
    encoder: Encoder,
    train_on: str,
    *,
    is_templated: bool,
    ends: Sequence[str] = (),
    even_empty: bool = False,
) -> Rendering:
    """Join a prompt and its completion with no template, between one start token and one end-of-text.

    is_templated: the texts may already be templated, and so may have a line break after end-of-text.
    ends: the tokens that may end the completion in place of end-of-text. The first is added if it has none.
    even_empty: a blank completion still has a target, namely its end-of-text.
    """
    messages = conversation.messages
    if not is_one_exchange(conversation):
        raise RecordError(
            f"it is more than a prompt and a completion, which is all that data.model_assets.chat_template="
            f"{NO_TEMPLATE} can join. Set a template, such as chatml."
        )
    prompt, completion = map(content_text, messages)
    lost = frozenset(["reasoning"] * ("reasoning_content" in messages[1]))
    check_unicode(prompt + completion)
    start_ids, end_id = encoder.frame()
    start, end = ("".join(encoder.tokenizer.convert_ids_to_tokens(ids)) for ids in (start_ids, [end_id]))
    end = next(filter(completion.rstrip().endswith, filter(None, [*ends, end])), next(filter(None, ends), end))
    if is_templated and completion.rstrip().endswith(end):
        completion = completion.rstrip()
    prompt, completion = start + prompt.removeprefix(start), completion.removesuffix(end)
    text = prompt + completion + end
    if train_on == "all":
        return Rendering(text, [(0, len(text))], lost)
    is_trained = (even_empty or completion.strip()) and 1 not in conversation.untrained
    return Rendering(text, [(len(prompt), len(text))] if is_trained else [], lost)
