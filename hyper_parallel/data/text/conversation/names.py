"""The names that vendors and frameworks give to columns, roles and parts."""

import re

from hyper_parallel.data.constants import MODALITY, ROLE_SUPPORTED

# What `data.keys` can name, and the columns that are tried, in order, where it does not. A dot leads into a column.
USUAL_KEYS = {
    "messages": (
        *("messages", "conversations", "conversation", "input.messages", "body.messages", "request.contents"),
        *("contents", "dialog", "dialogue", "turns", "chat"),
    ),
    "tools": ("tools", "functions", "toolConfig.tools", "input.tools", "body.tools", "request.tools"),
    "system": (
        *("system", "system_prompt", "system_message", "systemInstruction", "system_instruction"),
        *("request.systemInstruction", "request.system_instruction"),
    ),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "solution", "answer"),
    "reasoning": ("reasoning_content", "thinking", "reasoning"),
    "chosen": ("chosen", "preferred_output", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
    "label": ("label", "kto_tag"),
    "mask": ("loss_mask", "message_mask", "turn_mask"),
    "template_options": ("chat_template_kwargs",),
    "role": ("role", "from", "speaker", "author"),
    "content": ("content", "value", "text", "parts", "message", "refusal"),
    # A message's flag of a private name: one that is true where it is trained on, and one that is true where it is not.
    "train": (),
    "masked": (),
}
MEDIA_KEYS = tuple(f"{modality}s" for modality in sorted(MODALITY))
# Common words, which are taken for messages only in a record that has no prompt and completion.
LOOSE_MESSAGES = ("contents", "dialog", "dialogue", "turns", "chat")
# An instruction says what to do with these, so the prompt holds both.
QUESTIONS = ("question", "query", "problem")
# Beside messages that hold answers of their own, these are what the answers are graded by.
REFERENCE_ANSWERS = ("solution", "answer")
# In a column of reasoning, these are a setting, and not reasoning.
REASONING_SETTINGS = ("on", "off", "true", "false", "none", "minimal", "low", "medium", "high")

# The content of such a message is a call. The second kind continues the assistant's turn before it.
CALL_ROLES = ("function_call", "function-call")
JOINED_CALL_ROLES = ("tool_call", "tool_calls")
ROLES = {role: role for role in ROLE_SUPPORTED} | {
    alias: role
    for role, aliases in {
        "system": ("developer",),
        "user": ("human", "prompter"),
        "assistant": ("gpt", "model", "bot", "ai", "chatbot", "chatgpt", "bing", "bard"),
        "tool": (
            *("observation", "function", "function_response", "function-response", "function_result", "ipython"),
            *("tool_response", "tool_result", "environment"),
        ),
    }.items()
    for alias in aliases
}
ROLES |= dict.fromkeys((*CALL_ROLES, *JOINED_CALL_ROLES), "assistant")
# A template that knows one of these by name is given it.
TEMPLATE_ROLES = ("environment",)
# The keys of an object that holds a whole exchange.
PAIR_KEYS = {
    "system": ("system",),
    "user": ("human", "user", "input", "prompt", "question", "query", "instruction"),
    "assistant": ("assistant", "gpt", "bot", "ai", "model", "output", "response", "completion", "answer"),
}

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each flag of a message, with the value that keeps it out of the loss.
LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "train", "loss_mask", "training", "trainable"), False),
    **dict.fromkeys(("loss_weight", "loss_scale", "step_loss_mask"), False),
    "masked": True,
}
# Any other flag says what it means only if its name is one of these words, between words that change nothing.
FLAG_WORDS = ("train", "trained", "training", "trainable", "loss", "learn", "supervise", "supervised")
FLAG_NEGATIONS = ("no", "not", "non", "dont", "skip", "ignore", "exclude", "disable", "without")
FLAG_FILLERS = (
    *("do", "is", "has", "should", "use", "used", "compute", "calculate", "calc", "apply", "enable", "include", "with"),
    *("on", "in", "for", "from", "this", "turn", "message", "need", "needs", "require", "requires", "to"),
)
# A key of a message in whose name a word begins with one of these may well decide its loss.
FLAG_NAME = re.compile(r"\b(train|loss|mask|weight|learn|supervis|label|target|ignore|skip|exclude|keep)")
# These flags are known to say something else.
OTHER_FLAGS = ("toxic", "redacted", "end_turn", "partial", "is_error", "example", "is_final", "synthetic", "deleted")
# A key that says something about a turn, and so does not hold its text.
ABOUT_A_TURN = re.compile(
    r"(?i)(.*_)?(id|name|type|kind|role|agent|model|provider|api|reason|status|phase|time|date|timestamp|at|lang"
    r"|language|channel|recipient|signature|version|country|state|ip|hash|source|object|tier|fingerprint)"
    r"|.*(?-i:Id|Name|Reason|Signature)"
)
# An object with one of these keys holds an answer, or several, and is not itself the answer.
HOLDERS = ("messages", "conversations", "choices", "candidates", "completions", "responses", "replies", "tool_calls")
ANSWER_KEYS = ("text", "content", "value", "response", "completion", "output", "generation", "parts")
MERITS = ("score", "rank", "rating", "reward", "preferenceLabel")
CALLS_KEYS = ("tool_calls", "function_call", "toolCalls")
# Calls and schemas that a message holds as text, for a template that prints them as they are.
WRITTEN_CALLS, WRITTEN_TOOLS = "function_calls", ("functions", "tools")
# Keys that say nothing which could be trained on.
BOOKKEEPING = (
    *("id", "type", "index", "status", "tool_call_id", "cache_control"),
    *("signature", "thoughtSignature", "thought_signature"),
)

CALL_NAMES = ("name", "toolName", "tool_name", "function")
CALL_ARGUMENTS = ("arguments", "parameters", "args", "input")
CALL_IDS = ("call_id", "toolUseId", "tool_use_id", "toolCallId", "tool_call_id", "id")
RESULT_BODIES = ("content", "output", "response", "result", "value")
TEXT_BODIES = ("text", "value", "content", "thinking", "reasoning", "refusal", "summary", "reasoningText")

# What a part is, by its `type`; or with none, as Gemini and Bedrock write it, by the key that holds its data.
PART_KINDS = {
    name: kind
    for kind, names in {
        "text": ("text", "input_text", "output_text", "refusal"),
        "reasoning": ("thinking", "reasoning", "reasoning_text", "summary_text", "reasoningContent"),
        "call": ("tool_use", "tool_call", "tool-call", "function_call", "functionCall", "toolUse"),
        "result": (
            *("tool_result", "tool-result", "tool_response", "toolResult"),
            *("function_call_output", "function_response", "functionResponse"),
        ),
        "json": ("json",),
        "tools": ("tools",),
        "hidden": ("redacted_thinking", "cachePoint"),
        "file": ("inlineData", "inline_data", "fileData", "file_data"),
        **{modality: (modality, f"{modality}_url", f"input_{modality}") for modality in MODALITY},
    }.items()
    for name in names
}
# Where a vendor's part keeps its medium, and what data=omni calls that.
MEDIA_SOURCES = {
    **dict.fromkeys(("source.data", "source.bytes", "data"), "base64"),
    **dict.fromkeys(("source.url", "source.s3Location.uri", "fileUri", "file_uri", "value", "content"), "url"),
    "source.path": "path",
}

TOOL_GROUPS = ("functionDeclarations", "function_declarations", "toolSpec")
TOOL_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema")
