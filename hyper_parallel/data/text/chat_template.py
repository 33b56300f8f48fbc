"""A chat template, and which parts of its output are the assistant's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.text.conversation import Conversation
from hyper_parallel.data.text.encoder import Encoder, Span, check_unicode

TEMPLATE_DATE = "2025-01-01"
BUILT_IN_TEMPLATES = {
    "chatml": "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}",
    "plain": "{% for m in messages %}{{ m.role | capitalize + ': ' + m.content + eos_token + '\n' }}{% endfor %}",
}


class Rendering(NamedTuple):
    text: str
    spans: list[Span]
    unrendered: frozenset[str] = frozenset()


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, template: str | None = None, *, date: str = TEMPLATE_DATE, options: Any = None
    ) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.encoder = Encoder(self.tokenizer)
        self.source = template or tokenizer.chat_template
        if not self.source:
            raise ConfigError(
                "The tokenizer has no chat template. Set data.model_assets.chat_template=chatml or plain."
            )
        probe = [{"role": "user", "content": "probe"}]
        self._wants_parts = "probe" not in self._apply(probe, None)

    def _apply(self, messages: list[Any], tools: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, tools, chat_template=self.source, tokenize=False)

    def render(self, conversation: Conversation, train_on: str = "assistant") -> Rendering:
        messages = conversation.messages
        if self._wants_parts:
            messages = [
                m | {"content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
                for m in messages
            ]
        text = self._apply(messages, conversation.tools)
        check_unicode(text)
        if train_on == "all":
            return Rendering(text, [(0, len(text))])
        spans = []
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant" and message["content"] and index not in conversation.untrained:
                before, through = (self._apply(messages[:stop], conversation.tools) for stop in (index, index + 1))
                content = message["content"]
                content = content if isinstance(content, str) else content[0]["text"]
                start = through.rfind(content.strip(), len(before))
                if start < 0 or not text.startswith(through):
                    raise RecordError("the template renders its turns in a way that cannot be followed.")
                spans.append((start, len(through.rstrip())))
        return Rendering(text, spans[-1:] if train_on == "last" else spans)

    def encode(self, conversation: Conversation, train_on: str = "assistant") -> tuple[np.ndarray, np.ndarray]:
        text, spans, _ = self.render(conversation, train_on)
        return self.encoder.encode_spans([text], [spans])[0]

    def fingerprint(self) -> str:
        return fingerprint(0, self.source)


def build_chat_template(
    chat_template: Any, tokenizer: Any, *, date: str = TEMPLATE_DATE, options: Mapping[str, Any] | None = None
) -> ChatTemplate:
    if isinstance(chat_template, ChatTemplate):
        return chat_template
    if chat_template is not None:
        chat_template = BUILT_IN_TEMPLATES.get(chat_template) or Path(chat_template).read_text()
    return ChatTemplate(tokenizer, chat_template, date=date, options=options)
