"""A prompt and its completion as one text, with no chat template."""

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.text.chat_template import NO_TEMPLATE, Rendering
from hyper_parallel.data.text.conversation import Conversation
from hyper_parallel.data.text.conversation.turns import content_text
from hyper_parallel.data.text.encoder import Encoder, check_unicode


def join_pair(
    conversation: Conversation, encoder: Encoder, train_on: str, *, is_templated: bool, even_empty: bool = False
) -> Rendering:
    """Between the tokenizer's start token and end-of-text, each once.

    is_templated: a template may have been applied to the texts, and have put a line break after end-of-text.
    even_empty: a blank completion still has a target, which is to end at once.
    """
    messages = conversation.messages
    if (
        [each["role"] for each in messages] != ["user", "assistant"]
        or conversation.tools
        or "tool_calls" in messages[1]
    ):
        raise RecordError(
            f"it is more than a prompt and a completion, which is all that data.model_assets.chat_template="
            f"{NO_TEMPLATE} can join. Set a template, such as chatml."
        )
    prompt, completion = map(content_text, messages)
    lost = frozenset(["reasoning"] * ("reasoning_content" in messages[1]))
    check_unicode(prompt + completion)
    start_ids, end_id = encoder.frame()
    start, end = ("".join(encoder.tokenizer.convert_ids_to_tokens(ids)) for ids in (start_ids, [end_id]))
    if is_templated and completion.rstrip().endswith(end):
        completion = completion.rstrip()
    prompt, completion = start + prompt.removeprefix(start), completion.removesuffix(end)
    text = prompt + completion + end
    if train_on == "all":
        return Rendering(text, [(0, len(text))], lost)
    is_trained = (even_empty or completion.strip()) and 1 not in conversation.untrained
    return Rendering(text, [(len(prompt), len(text))] if is_trained else [], lost)
