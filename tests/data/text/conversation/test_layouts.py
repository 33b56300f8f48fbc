"""Traces as each agent writes them give one typed conversation, and what fits no form is refused."""

import copy
import json

import pytest

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.text import build_text_transform
from hyper_parallel.data.text.conversation import ConversationReader, read_conversation
from hyper_parallel.data.text.conversation.form import content_text


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def outline(conversation):
    """A line for each message: `~` marks an untrained answer, `?` reasoning and `!` a call."""
    lines = []
    for at, each in enumerate(conversation.messages):
        role = each["name"] if each["role"] == "tool" else each["role"][0]
        calls = [
            f"!{x['function']['name']}{json.dumps(x['function']['arguments'])}" for x in each.get("tool_calls", ())
        ]
        words = [*["?" + each.get("reasoning_content", "")] * ("reasoning_content" in each), content_text(each), *calls]
        lines.append("~" * (role == "a" and at in conversation.untrained) + f"{role}: " + " ".join(filter(None, words)))
    return lines


def outlines(record, **options):
    before = copy.deepcopy(record)
    read = list(map(outline, ConversationReader(**options).conversations(record)))
    assert record == before
    return read


def text(words, kind="text"):
    return {"type": kind, "text": words}


def event(uuid, parent, role, content, identity=None, **more):
    message = says(role, content, id=identity)
    return {"type": role, "sessionId": "s", "uuid": uuid, "parentUuid": parent, "message": message, **more}


S, Q, A = says("system", "s"), says("user", "q"), says("assistant", "a")
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
CALLING = says("assistant", "w", reasoning_content="r", tool_calls=[CALL])
RESULT = says("tool", "1", tool_call_id="c")
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}
THINKING = {"type": "thinking", "thinking": "r", "signature": "x"}
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [text("r", "summary_text")], "encrypted_content": "x"},
    says("assistant", [text("w", "output_text")], type="message"),
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"x": 1}'},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
    {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"},
    says("assistant", [text("a", "output_text")], type="message"),
]
STEPS = [
    *({"source": "system", "message": "s"}, {"source": "user", "message": "q"}),
    {
        **{"source": "agent", "message": "w", "reasoning_content": "r"},
        "tool_calls": [{"tool_call_id": "c", "function_name": "f", "arguments": {"x": 1}}],
        "observation": {"results": [{"content": "1"}]},
    },
    {"source": "agent", "message": "a"},
]
METADATA = {"tool_call_id": "c", "function_name": "f", "model_response": {"choices": [{"message": CALLING}]}}
LAYOUTS = {
    "responses": {"instructions": "s", "input": "q", "output": ITEMS},
    "responses as input alone": {"input": [S, Q, *ITEMS]},
    "responses as JSON": {"instructions": "s", "input": json.dumps([Q]), "output": json.dumps(ITEMS)},
    "responses of a batch": {"body": {"instructions": "s", "input": "q"}, "response": {"body": {"output": ITEMS}}},
    "atif": {"schema_version": "ATIF-v1.7", "steps": STEPS},
    "atif in a column": {"trajectory": json.dumps({"steps": STEPS}), "reward": 1},
    "swe-agent": {
        "trajectory": [{"action": "f", "observation": "1", "response": "w", "thought": "w"}],
        "history": [S, Q, CALLING | {"thought": "w", "action": "f"}, says("tool", "1", tool_call_ids=["c"]), A],
    },
    "swe-agent in a table": {
        "trajectory": [
            {"role": "system", "text": None, "system_prompt": "s", "mask": False},
            {"role": "user", "text": "q", "system_prompt": None, "mask": False},
            *(CALLING | {"mask": True}, RESULT, {"role": "ai", "text": "a", "mask": True}),
        ]
    },
    "mini-swe-agent": {
        "messages": [S, Q, {"object": "response", "output": ITEMS[:3]}, *ITEMS[3:], says("exit", "Submitted")]
    },
    "openhands": {
        "instruction": "q",
        "history": [
            {"id": 0, "source": "agent", "action": "system", "message": "s", "args": {"content": "s"}},
            {"id": 1, "source": "user", "action": "message", "message": "q", "args": {"content": "q"}},
            {"id": 2, "source": "environment", "observation": "agent_state_changed", "content": ""},
            {"id": 3, "source": "agent", "action": "run", "args": {"command": "f"}, "tool_call_metadata": METADATA},
            {"id": 4, "source": "agent", "observation": "run", "content": "1", "tool_call_metadata": METADATA},
            {"id": 5, "source": "agent", "action": "message", "args": {"content": "a"}},
        ],
    },
    "openhands sdk": {
        "events": [
            {"kind": "SystemPromptEvent", "source": "agent", "system_prompt": text("s"), "tools": [{"kind": "Tool"}]},
            {"kind": "MessageEvent", "source": "user", "llm_message": says("user", [text("q")])},
            {"kind": "ConversationStateUpdateEvent", "source": "environment", "key": "k", "value": "v"},
            {"kind": "ActionEvent", "source": "agent", "thought": [text("w")], "reasoning_content": "r"}
            | {"tool_call": {"id": "c", **CALL["function"]}},
            {"kind": "ObservationEvent", "source": "environment", "observation": {"content": [text("1")]}},
            {"kind": "MessageEvent", "source": "agent", "llm_message": A},
        ]
    },
    "claude code": {
        "system": "s",
        "events": [
            *({"type": "summary", "summary": "A chat"}, event("1", None, "user", "q")),
            *(
                event(f"2{at}", f"2{at - 1}" if at else "1", "assistant", [each], "m")
                for at, each in enumerate([THINKING, text("w"), USE])
            ),
            {"type": "system", "subtype": "hook", "content": "Ran.", "uuid": "3", "parentUuid": "22"},
            event("4", "3", "user", [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]),
            event("5", "4", "assistant", [text("API Error")], isApiErrorMessage=True),
            event("6", "5", "assistant", [text("a")], "n"),
        ],
    },
    "codex": {
        "events": [
            {"type": "session_meta", "payload": {"id": "s", "base_instructions": {"text": "s"}}},
            {"type": "event_msg", "payload": {"type": "user_message", "message": "q"}},
            *({"type": "response_item", "payload": each} for each in (Q, *ITEMS)),
            {"type": "event_msg", "payload": {"type": "agent_message", "message": "a"}},
        ]
    },
    "wrapped messages": {"messages": [{"type": "message", "message": each} for each in (S, Q, CALLING, RESULT, A)]},
    "anthropic with a server's tool": {
        "system": "s",
        "messages": [
            Q,
            says(
                "assistant",
                [
                    *(THINKING, text("w"), USE | {"type": "server_tool_use"}),
                    *({"type": "mcp_tool_result", "tool_use_id": "c", "content": [text("1")]}, text("a")),
                ],
            ),
        ],
    },
    "langchain": {
        "messages": [
            {
                "lc": 1,
                "type": "constructor",
                "id": ["langchain", "schema", "messages", f"{name}Message"],
                "kwargs": each,
            }
            for name, each in [
                *(("System", {"content": "s"}), ("Human", {"content": "q", "additional_kwargs": {}})),
                (
                    "AI",
                    {"content": [text("w"), USE], "additional_kwargs": {"reasoning_content": "r"}}
                    | {"tool_calls": [{"name": "f", "args": {"x": 1}, "id": "c", "type": "tool_call"}]},
                ),
                *(("Tool", {"content": "1", "tool_call_id": "c"}), ("AI", {"content": "a"})),
            ]
        ]
    },
    "harmony": {
        "messages": [
            says("system", [{"type": "system_content", "reasoning_effort": "High"}]),
            *(says("developer", [{"type": "developer_content", "instructions": "s"}]), Q),
            *(says("assistant", [text("r")], channel="analysis"), says("assistant", "w", channel="commentary")),
            says("assistant", [text('{"x": 1}')], channel="commentary", recipient="functions.f"),
            {"author": {"role": "tool", "name": "functions.f"}, "content": "1", "channel": "commentary"},
            A | {"channel": "final"},
        ]
    },
    "calls as messages": {
        "messages": [
            *(S, Q, says("assistant", "w", reasoning_details=[text("r", "reasoning.text")])),
            *({"role": "tool_call", "name": "f", "args": {"x": 1}}, {"role": "tool_result", "output": "1"}, A),
        ]
    },
    "bare blocks of private spelling": {
        "events": [
            *(
                S,
                {"type": "user", "content": "q"},
                {"author": "fisher", "content": {"role": "model", "parts": [THINKING, text("w")]}},
            ),
            {"type": "tool_use", "tool_name": "f", "tool_input": {"x": 1}},
            *({"type": "tool_result", "tool_name": "f", "tool_output": "1"}, {"type": "assistant", "content": "a"}),
        ]
    },
    "results inside calls": {
        "messages": [
            *(S, {"type": "user", "content": "q"}),
            {"type": "gemini", "content": "w", "thoughts": [{"subject": "", "description": "r"}]}
            | {"toolCalls": [{"id": "c", "name": "f", "args": {"x": 1}, "result": "1"}]},
            {"type": "gemini", "content": "a"},
        ]
    },
}


@pytest.fixture(scope="module")
def chat(tokenizer):
    return lambda **keys: build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml", keys=keys)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_conversation_and_the_same_sample(chat, name):
    assert outlines(LAYOUTS[name]) == [["s: s", "u: q", 'a: ?r w !f{"x": 1}', "f: 1", "a: a"]]
    transform = chat()
    (sample,), (usual,) = transform(LAYOUTS[name]), transform({"messages": [S, Q, CALLING, RESULT, A]})
    assert sample["labels"].tolist() == usual["labels"].tolist()


@pytest.mark.parametrize(
    ("call", "output", "expected"),
    [
        ({"type": "custom_tool_call", "name": "p", "input": "x"}, {"output": "1"}, ['a: !p{"input": "x"}', "p: 1"]),
        (
            {"type": "shell_call", "action": {"n": 1}},
            {"output": [{"a": 1}]},
            ['a: !shell{"n": 1}', 'shell: [{"a": 1}]'],
        ),
        ({"type": "apply_patch_call", "operation": {}}, {"status": "ok"}, ["a: !apply_patch{}", "apply_patch: ok"]),
        ({"type": "mcp_call", "name": "f", "arguments": "{}", "error": "No."}, None, ["a: !f{}", "f: No."]),
        (
            {"type": "file_search_call", "queries": ["x"], "results": [{"text": "1"}]},
            None,
            ['a: !file_search{"queries": ["x"]}', 'file_search: [{"text": "1"}]'],
        ),
        (
            {"type": "code_interpreter_call", "code": "1", "container_id": "k", "outputs": None, "status": "completed"},
            None,
            ['a: !code_interpreter{"code": "1"}', "code_interpreter: completed"],
        ),
    ],
    ids=lambda each: str(each)[:28],
)
def test_every_kind_of_call_is_a_call_with_its_result(call, output, expected):
    items = [
        call | {"call_id": "c"},
        *([output | {"type": f"{call['type']}_output", "call_id": "c"}] if output else []),
    ]
    assert outlines({"input": "q", "output": [*items, A]}) == [["u: q", *expected, "a: a"]]


def test_a_screenshot_is_an_image_and_a_vendors_tools_are_functions():
    screenshot = {"type": "computer_screenshot", "image_url": "a.png"}
    items = [
        {"type": "computer_call", "call_id": "c", "action": {"type": "wait"}, "pending_safety_checks": []},
        {"type": "computer_call_output", "call_id": "c", "output": screenshot},
    ]
    tools = [{"type": "computer_use_preview"}, {"type": "custom", "name": "p"}, {"type": "function", "name": "f"}]
    conversation = read_conversation({"input": "q", "output": items, "tools": tools})
    assert conversation.messages[-1]["content"] == [{"type": "image", "url": "a.png"}]
    functions = [(x["function"]["name"], list(x["function"]["parameters"]["properties"])) for x in conversation.tools]
    assert functions == [("computer", []), ("p", ["input"]), ("f", [])]


def test_the_answer_of_a_logged_request_is_its_only_target():
    record = {"request": {"messages": [Q, A, Q]}, "response": {"id": "x", "choices": [{"message": A}]}}
    assert outlines(record) == [["u: q", "~a: a", "u: q", "a: a"]]


def test_subagents_and_attempts_are_conversations_and_what_no_model_wrote_is_no_target():
    copied = [
        STEPS[1],
        STEPS[3] | {"is_copied_context": True, "observation": {"results": [{"content": "o"}]}},
        STEPS[3],
    ]
    read = outlines({"steps": STEPS[1::2], "subagent_trajectories": [{"steps": copied}]})
    assert read == [["u: q", "a: a"], ["u: q", "~a: a", "u: o", "a: a"]]
    attempts = [{"history": [Q, A]}, {"history": [Q, A | {"is_demo": True}, says("user", "o"), A]}]
    assert outlines({"attempts": attempts}) == read


def test_a_log_has_a_conversation_for_each_branch_and_side_chain_and_trains_each_answer_once():
    events = [
        *(event("1", None, "user", "q"), event("2", "1", "assistant", "a")),
        *(event("s1", None, "user", "side", isSidechain=True), event("3", "2", "user", "r")),
        *(event("s2", "s1", "assistant", "done", isSidechain=True), event("4", "3", "assistant", "b")),
        *(event("5", "2", "user", "edited"), event("6", "5", "assistant", "c"), event("2", "1", "assistant", "a")),
        *(event("7", None, "user", "summary"), event("8", "7", "assistant", "d", sessionId="resumed")),
    ]
    assert outlines({"events": events}) == [
        ["u: q", "a: a", "u: r", "a: b"],
        ["u: q", "~a: a", "u: edited", "a: c"],
        ["u: summary", "a: d"],
        ["u: side", "a: done"],
    ]


def test_parallel_calls_fork_in_a_log_and_are_one_turn():
    def result(uuid, parent, identity):
        return event(uuid, parent, "user", [{"type": "tool_result", "tool_use_id": identity, "content": identity}])

    events = [
        *(event("1", None, "user", "q"), event("2", "1", "assistant", [USE], "m")),
        event("3", "2", "assistant", [USE | {"id": "d", "name": "g"}], "m"),
        *(result("4", "3", "d"), result("5", "2", "c"), event("6", "4", "assistant", "a")),
    ]
    assert outlines({"events": events}) == [["u: q", 'a: !f{"x": 1} !g{"x": 1}', "f: c", "g: d", "a: a"]]


def test_a_context_that_codex_has_summarised_begins_a_conversation():
    events = [{"type": "response_item", "payload": each} for each in (Q, A, Q, A)]
    events.insert(2, {"type": "compacted", "payload": {"replacement_history": [says("user", "summary"), A]}})
    assert outlines({"events": events}) == [["u: q", "a: a"], ["u: summary", "~a: a", "u: q", "a: a"]]


OTHER = CALL | {"id": "d", "function": {"name": "g", "arguments": "{}"}}
TWO_CALLS = says("assistant", None, tool_calls=[CALL, OTHER])


@pytest.mark.parametrize(
    "turns",
    [
        [TWO_CALLS, says("tool", "2", tool_call_id="d"), RESULT],
        [TWO_CALLS, says("tool", "2", name="g"), says("tool", "1", name="f")],
        [TWO_CALLS, says("tool", "1"), says("tool", "2")],
        [*(says("assistant", "", tool_calls=[each]) for each in (CALL, OTHER)), says("tool", "2", call_id="d"), RESULT],
    ],
)
def test_results_are_tied_to_their_calls_by_id_or_name_or_place(turns):
    assert outlines({"messages": turns}) == [['a: !f{"x": 1} !g{}', "f: 1", "g: 2"]]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [Q, TWO_CALLS, says("tool", "2", tool_call_id="d")]}, "call 'c' has no result"),
        ({"messages": [Q, CALLING, RESULT, says("tool", "2", tool_call_id="e")]}, "id 'e' answers no call"),
        ({"input": "q", "output": [A, {"type": "hologram", "beam": 1}]}, "its output holds messages"),
        ({"input": [Q, {"type": "item_reference", "id": "x"}], "output": [A]}, "message 2 is of type item_reference"),
        ({"input": "q", "output": ITEMS, "previous_response_id": "x"}, "previous_response_id"),
        ({"prompt": "q", "response": {"choices": [{"message": A}] * 2}}, "holds 2 choices"),
        ({"prompt": "q", "response": {"result": {"turn": A}}}, "its response holds messages"),
        ({"messages": [Q, says("assistant", {"turns": [A]})]}, "message 2 has a content that holds messages"),
        ({"messages": [Q, says("assistant", "", reply="Cod.")]}, "message 2 is empty, and its unused key reply"),
        ({"messages": [says("user", [text("") | {"body": "q"}]), A]}, "message 1 is empty, and its unused key body"),
        ({"events": [event("2", "1", "assistant", "a")]}, "has answers and no question"),
        ({"messages": [Q, {"role": "assistant", "thought": "r", "action": "ls"}]}, "its unused key action"),
        ({"messages": [Q, says("assistant", [text("a") | {"train": False}, text("b")])]}, "only some of its parts"),
        ({"steps": [*STEPS, {"source": "oracle", "message": "x"}]}, "step 5 has the source 'oracle'"),
        ({"events": [Q, {"type": "tool.execution", "data": {}}, A]}, "event 2 is of type 'tool.execution'"),
    ],
)
def test_what_fits_no_form_is_refused_by_its_item(record, cause):
    with pytest.raises(RecordError, match=cause):
        read_conversation(record)


def flagged(key, *values):
    return {"messages": [turn for value in values for turn in (Q, A | {key: value})]}


@pytest.mark.parametrize(
    ("key", "excluding"), [("do_train", False), ("shouldTrain", 0), ("compute_loss", False), ("no_loss", True)]
)
def test_a_flag_whose_name_says_what_it_means_is_honoured(key, excluding):
    assert read_conversation(flagged(key, excluding, not excluding)).untrained == {1}
    for record in (
        {"steps": [STEPS[1], STEPS[3] | {key: excluding}]},
        {"events": [Q, {"type": "message", "message": A, key: excluding}]},
        {"messages": [Q, says("assistant", [text("a") | {key: excluding}])]},
    ):
        assert read_conversation(record).untrained == {1}


@pytest.mark.parametrize(
    ("record", "choices"),
    [
        (flagged("mask", True, False), {"train=mask": "a", "masked=mask": "a", "train=false": "a a"}),
        (flagged("backprop", False, True), {"train=backprop": "a"}),
        (flagged("meta", {"train": False}, {"train": True}), {"train=meta.train": "a"}),
        (flagged("train_detail", [{"begin": 0}]), {"train=false": "a"}),
        ({"prompt": "q", "answer": ["x", "y"]}, {"completion=answer.0": "x", "completion=answer": '["x", "y"]'}),
        ({"prompt": "q", "answer": {"text": "x", "answer_start": 1}}, {"completion=answer.0": None}),
        ({"prompt": "q", "context": ["x"], "answer": "a"}, {"input=context": "a"}),
        ({"prompt": "q", "answer": "", "target": "two words"}, {"completion=target": "two words"}),
        ({"question": "q", "answer": "b", "trace": [Q, A]}, {"messages=trace": "a", "messages=false": "b"}),
        ({"messages": [says("user", "<image>\nq"), A]}, {"images=false": "a"}),
        ({"messages": [Q, A], "video": "a.mp4"}, {"videos=false": "a"}),
        ({"messages": [Q | {"images": ["a.png"]}, A]}, {"images=false": "a"}),
    ],
    ids=str,
)
def test_what_only_an_option_can_settle_is_refused_until_it_does(chat, tokenizer, record, choices):
    with pytest.raises(RecordError) as error:
        chat()(record)
    for choice, expected in choices.items():
        assert f"+data.keys.{choice}" in str(error.value)
        key, value = choice.split("=")
        if expected is not None:
            (sample,) = chat(**{key: value != "false" and value})(record)
            assert (
                tokenizer.decode(sample["labels"][sample["labels"] >= 0]).replace("<|im_end|>", " ") == expected + " "
            )


@pytest.mark.parametrize(
    "record",
    [
        flagged("toxic", True, False),
        {"messages": [Q, says("assistant", [{"type": "redacted_thinking", "data": "x"}]), A]},
        {"prompt": "q", "answer": {"name": "Cod", "fins": [1, 2], "type": "phone_call"}},
        {"prompt": "q", "answer": [{"entity": "Cod", "text": "cod"}]},
        {"prompt": "q", "answer": {"question": "Fish?", "choices": ["Cod", "Oak"]}},
        {"messages": [says("user", "Why does my <video> not play?"), A], "image": "python:3.12"},
        {"messages": [Q, says("assistant", "", name="bot", timestamp="1 May"), A]},
    ],
    ids=str,
)
def test_a_structured_answer_and_what_only_looks_like_a_flag_or_media_need_no_option(chat, record):
    assert len(chat()(record)) == 1


def rows(*keys):
    """A table of messages: a question and its answer for each set of keys."""
    return {
        "events": [says(role, f"{role[0]}{at}", **own) for at, own in enumerate(keys) for role in ("user", "assistant")]
    }


ONE, TWO = ["u: u0", "a: a0"], ["u: u1", "a: a1"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (lambda at: {"session_id": 0, "conversation_id": at}, [ONE, TWO]),
        (lambda at: {"conversation_id": 0, "session_id": at}, [ONE, TWO]),
        (lambda at: {"metadata": {"session_id": at}}, [ONE, TWO]),
        (lambda at: {"trace_id": at}, [ONE, TWO]),
        (lambda at: {"trace_id": at, "session_id": 0}, [ONE + TWO]),
        (lambda at: {"ticket": at, "conversation_id": 0}, [ONE + TWO]),
        (lambda at: {"turn": at, "user": "ann"}, [ONE + TWO]),
    ],
)
def test_every_key_that_names_a_thread_counts(keys, expected):
    assert outlines(rows(keys(0), keys(1))) == expected


@pytest.mark.parametrize(
    "record",
    [
        rows({"id": 1}, {"id": 2}),
        rows({"ticket": "a"}, {"ticket": "b"}),
        {"events": [S, Q, A, S, Q, A]},
        {"events": [Q | {"turn": 0}, A | {"turn": 1}] * 2},
    ],
)
def test_a_log_that_looks_like_several_conversations_and_names_none_is_refused(record):
    with pytest.raises(RecordError, match="conversation_id of their own"):
        outlines(record)


@pytest.mark.parametrize(
    ("key", "values"), [("turn", [9, 10]), ("created_at", ["2025-01-01 09:00", "2025-01-02 08:00"])]
)
def test_the_rows_of_a_table_are_put_in_order(key, values):
    assert outlines({"events": [A | {key: values[1]}, Q | {key: values[0]}]}) == [["u: q", "a: a"]]


def test_a_streamed_message_counts_once():
    kinds = ("message_start", "message_update", "message_end", "turn_end")
    assert outlines({"events": [Q, *({"type": kind, "message": A} for kind in kinds)]}) == [["u: q", "a: a"]]
    said = [{"partial": each, "content": {"role": "model", "parts": [{"text": "a"}]}} for each in (True, False)]
    assert outlines({"events": [Q, *said]}) == [["u: q", "a: a"]]


@pytest.mark.parametrize(
    "turns",
    [
        [says("assistant", None, tool_call=CALL), RESULT],
        [
            says(
                "assistant", "", toolInvocations=[{"toolCallId": "c", "toolName": "f", "args": {"x": 1}, "result": "1"}]
            )
        ],
        [says("assistant", [USE]), says("tool", [{"type": "tool_call_response", "id": "c", "response": "1"}])],
        [says("assistant", [USE]), says("tool", [{"type": "tool-result", "output": {"type": "text", "value": "1"}}])],
    ],
)
def test_other_spellings_of_calls_results_and_text_are_read(turns):
    answer = says("assistant", [text({"value": "a", "annotations": []})])
    assert outlines({"messages": [Q, *turns, answer]}) == [["u: q", 'a: !f{"x": 1}', "f: 1", "a: a"]]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [Q, A | {"invoked": [{"step": USE}]}]}, "call under its unused key invoked"),
        ({"messages": [Q, says("assistant", None, blocks=[text("a")])]}, "unused key blocks holds text"),
        ({"body": {"messages": [Q]}, "response": {"body": {"error": {"message": "Busy"}}}}, "API's error.*Busy"),
        *(
            ({"prompt": "q", "response": response}, "not plainly an answer")
            for response in (
                {"error": {"message": "Busy"}},
                {"model": "m", "response": "a", "done": True},
                {"id": "x", "object": "text_completion", "choices": [{"text": "a"}]},
                [{"choices": [{"delta": {"content": "a"}}]}],
                {"generations": [[{"text": "a"}]]},
                [{"thought": "r", "action": "f", "observation": "1"}],
                [{"model": "m", "msg": "a"}, {"model": "n", "msg": "b"}],
            )
        ),
    ],
)
def test_no_call_is_dropped_and_no_envelope_is_trained_as_an_answer(chat, record, cause):
    with pytest.raises(RecordError, match=cause):
        chat()(record)


def test_a_records_own_events_are_one_conversation_whatever_their_keys():
    assert outlines(rows({"task": 1}, {"task": 2}) | {"app": "x"}) == [ONE + TWO]


def test_an_agents_notices_are_no_messages():
    failed = says("assistant", [text("cut")], stopReason="error", errorMessage="Busy")
    assert outlines({"events": [Q, {"type": "message", "message": failed}, A]}) == [["u: q", "a: a"]]
    assert outlines({"messages": [Q, {"type": "info", "content": "x", "timestamp": "t"}, A]}) == [["u: q", "a: a"]]
