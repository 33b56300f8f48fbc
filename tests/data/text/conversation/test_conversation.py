import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text.conversation import check_keys, read_conversation

Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [Q, A]},
        {"Messages": json.dumps([Q, A])},
        {"messages": [Q | {"tool_calls": None, "name": None}, A | {"tool_calls": []}], "tools": "[]"},
        {"conversations": [{"from": "human", "value": "q"}, {"From": "GPT", "Value": "a"}]},
        {"instruction": "q", "input": "", "output": "a"},
        {"input": "q", "output": "a"},
        {"QUESTION": "q", "Answer": "a"},
        {"prompt": "q", "completion": "a", "messages": None},
        {"prompt": [Q], "completion": [A]},
        {"prompt": [Q], "completion": "a"},
    ],
    ids=str,
)
def test_every_usual_shape_reads_alike_and_is_left_unchanged(record):
    before = copy.deepcopy(record)
    conversation = read_conversation(record)
    assert (conversation.messages, conversation.tools) == ([Q, A], None)
    assert record == before


def test_keys_name_other_columns_and_win_over_the_usual_ones():
    record = {"ask": "q", "reply": "a", "messages": [A], "prompt": "no"}
    assert read_conversation(record, {"prompt": "ask", "completion": "reply"}).messages == [Q, A]
    record = {"log": [{"who": "user", "said": "q"}]}
    assert read_conversation(record, {"messages": "log", "role": "who", "content": "said"}).messages == [Q]


def test_an_instruction_takes_its_input_history_and_system_prompt():
    record = {"instruction": "do", "input": "this", "output": "a", "system": "s", "history": [["q", "a"]]}
    contents = [(message["role"], message["content"]) for message in read_conversation(record).messages]
    assert contents == [("system", "s"), ("user", "q"), ("assistant", "a"), ("user", "do\n\nthis"), ("assistant", "a")]


def test_sharegpt_calls_and_bare_tools_take_the_form_that_templates_read():
    turns = [{"from": "function_call", "value": json.dumps(CALL["function"])}, {"from": "observation", "value": "1"}]
    conversation = read_conversation({"conversations": turns, "tools": '[{"name": "f"}]'})
    result = {"role": "tool", "content": "1", "name": "f"}
    assert conversation.messages == [A | {"content": "", "tool_calls": [CALL]}, result]
    assert conversation.tools == [{"type": "function", "function": {"name": "f"}}]


def test_flags_and_a_prompts_own_answers_are_untrained_also_after_a_system_prompt_is_added():
    messages = [Q, A | {"weight": 0}, A | {"loss": False}, A | {"weight": 1.0}]
    assert read_conversation({"messages": messages, "system": "s"}).untrained == {2, 3}
    assert read_conversation({"prompt": [Q, A, Q], "completion": [A]}).untrained == {0, 1, 2}


def test_media_parts_are_kept_and_a_structured_result_becomes_json():
    parts = [
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"type": "audio", "path": "a.wav", "text": None},
        "q",
    ]
    first, second = read_conversation(
        {"messages": [Q | {"content": parts}, {"role": "tool", "content": [{"é": 1}]}]}
    ).messages
    assert first["content"] == [
        {"type": "image", "url": "a.png"},
        {"type": "audio", "path": "a.wav"},
        {"type": "text", "text": "q"},
    ]
    assert second["content"] == '[{"é": 1}]'


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (
            {"messages": [Q, {"role": "asistant", "content": "a"}]},
            "message 2 has the unknown role 'asistant'.*assistant",
        ),
        ({"messages": [{"content": "a"}]}, "message 1 has no role"),
        ({"messages": [{"role": "user", "body": "q"}]}, "has no content.*role, body"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "weight or loss flag 0.5"),
        ({"messages": [Q | {"content": b"q"}]}, "must be text, not bytes"),
        ({"messages": [Q | {"content": [{"type": "hologram"}]}]}, "hologram"),
        ({"messages": [Q | {"tool_calls": [CALL]}]}, "only an assistant"),
        ({"messages": [A | {"tool_calls": [{"function": {}}]}]}, "no function name"),
        ({"messages": "hello"}, "cannot be read as JSON"),
        ({"messages": [Q], "tools": [1]}, "JSON schemas"),
        ({"title": "t", "body": "b"}, r"its columns are title, body.*data\.keys"),
        ({"Prompt": "q", "PROMPT": "q", "completion": "a"}, "Prompt and PROMPT"),
        ([Q, A], "of type list"),
    ],
)
def test_a_bad_record_names_its_cause(record, cause):
    with pytest.raises(RecordError, match=cause):
        read_conversation(record)


def test_a_misspelt_key_is_refused_with_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean prompt"):
        check_keys({"promt": "q"})


_WORDS = """
messages role content user assistant tool tool_calls function name arguments tools type text image prompt completion
history system weight thinking function_call from value chosen rejected label loss_mask parts tool_use tool_result input
reasoning candidates functionCall function_calls functions chat_template_kwargs human tool_call toolSpec inlineData
"""
WORDS = st.sampled_from(_WORDS.split())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@given(st.lists(st.dictionaries(WORDS, JSON, max_size=3), max_size=3), st.dictionaries(WORDS, JSON, max_size=3))
def test_any_json_is_read_or_refused_as_a_record(extras, columns):
    for record in ({"messages": [A | extra for extra in extras]} | columns, {"prompt": "q", "answer": "a"} | columns):
        try:
            messages = read_conversation(record).messages
        except RecordError:
            continue
        assert all(isinstance(message["content"], str | list) for message in messages)
