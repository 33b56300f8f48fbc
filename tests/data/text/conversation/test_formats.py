"""One conversation as each vendor and framework writes it must give the ids and labels of OpenAI's form."""

import copy
import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text import build_text_transform
from hyper_parallel.data.text.conversation import read_conversation, read_preference
from tests.data.text.corpora import open_corpus, samples_of, stock, targets_of, write_lines


def says(role, content, **more):
    return {"role": role, "content": content, **more}


SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "Tide height."}
TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
PORTS = [{"port": "Leith"}, {"port": "Oban"}]
SYSTEM, ASKED, ANSWERED = says("system", "Be brief."), says("user", "Tide?"), says("assistant", "High.")
RESULTS = [says("tool", '{"m": 2}'), says("tool", '{"m": 3}')]
CALLS = [{"type": "function", "function": {"name": "tide", "arguments": port}} for port in PORTS]
OPENAI = {"tools": TOOLS, "messages": [SYSTEM, ASKED, says("assistant", "Wait.", tool_calls=CALLS), *RESULTS, ANSWERED]}
WITH_TOOLS = {
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "messages": [
            ASKED,
            says(
                "assistant",
                [
                    {"type": "text", "text": "Wait."},
                    *({"type": "tool_use", "id": "t", "name": "tide", "input": port} for port in PORTS),
                ],
            ),
            says(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "t", "content": '{"m": 2}', "is_error": False},
                    {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": '{"m": 3}'}]},
                ],
            ),
            ANSWERED,
        ],
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [TOOLS[0]["function"]]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {
                "role": "model",
                "parts": [{"text": "Wait."}, *({"functionCall": {"name": "tide", "args": port}} for port in PORTS)],
            },
            {"parts": [{"functionResponse": {"name": "tide", "response": {"m": m}}} for m in (2, 3)]},
            {"role": "model", "parts": [{"text": "High."}]},
        ],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            says("user", [{"text": "Tide?"}]),
            says(
                "assistant",
                [
                    {"text": "Wait."},
                    *({"toolUse": {"toolUseId": "t", "name": "tide", "input": port}} for port in PORTS),
                ],
            ),
            says("user", [{"toolResult": {"toolUseId": "t", "content": [{"json": {"m": m}}]}} for m in (2, 3)]),
            says("assistant", [{"text": "High."}]),
        ],
    },
    "responses": {
        "tools": TOOLS,
        "input": [
            SYSTEM | {"role": "developer"},
            says("user", [{"type": "input_text", "text": "Tide?"}], type="message"),
        ],
        "output": [
            says("assistant", [{"type": "output_text", "text": "Wait.", "annotations": []}], type="message"),
            *(
                {"type": "function_call", "call_id": "c", "name": "tide", "arguments": json.dumps(port)}
                for port in PORTS
            ),
            *({"type": "function_call_output", "call_id": "c", "output": each["content"]} for each in RESULTS),
            ANSWERED,
        ],
    },
    "swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            *(SYSTEM, ASKED, says("assistant", "Wait.")),
            *(says("tool_call", json.dumps(call["function"])) for call in CALLS),
            *(each | {"role": "tool_response"} for each in RESULTS),
            ANSWERED,
        ],
    },
    "llama-factory": {
        "tools": json.dumps(TOOLS),
        "messages": [
            *(
                says(each["role"], [{"type": "text", "value": each["content"]}], loss_weight=0.0)
                for each in (SYSTEM, ASKED)
            ),
            says(
                "assistant",
                [
                    {"type": "text", "value": "Wait."},
                    *({"type": "tool_call", "value": json.dumps(call["function"])} for call in CALLS),
                ],
            ),
            *(says("tool", [{"type": "text", "value": each["content"]}]) for each in RESULTS),
            ANSWERED,
        ],
    },
    "olmo": {
        "messages": [
            *(SYSTEM | {"functions": json.dumps(TOOLS)}, ASKED | {"functions": None}),
            says("assistant", "Wait.", function_calls='tide(port="Leith")\ntide(port="Oban")'),
            *(each | {"role": "environment"} for each in RESULTS),
            ANSWERED,
        ]
    },
    "langchain": {
        "tools": TOOLS,
        "messages": [
            *({"type": "system", "content": "Be brief."}, {"type": "human", "data": {"content": "Tide?"}}),
            {
                "type": "ai",
                "content": "Wait.",
                "tool_calls": [{"name": "tide", "args": port, "type": "tool_call"} for port in PORTS],
            },
            *({"type": "tool", "content": each["content"]} for each in RESULTS),
            {"type": "ai", "content": "High."},
        ],
    },
}
Q, A, Q2, A2 = says("user", "q"), says("assistant", "a"), says("user", "r"), says("assistant", "b")
BAD = says("assistant", "bad")


@pytest.fixture(scope="module")
def chat(tokenizer):
    return lambda **options: build_text_transform("chat", tokenizer=tokenizer, **{"chat_template": "chatml"} | options)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_parallel_calls_in_any_dialect_are_openais_and_leave_nothing_unused(chat, name):
    transform, record = chat(), copy.deepcopy(WITH_TOOLS[name])
    np.testing.assert_equal(transform(record), transform(OPENAI))
    assert record == WITH_TOOLS[name] and not transform.unrendered
    assert all(each.startswith("column") for each in transform.record_warnings.counts)


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"conversation": [["q", "a"], ["r", "b"]]}, {}),
        ({"conversation": [{"input": "q", "output": "a"}, {"User": "r", "Bot": "b"}]}, {}),
        ({"conversations": {"from": ["human", "gpt"] * 2, "value": list("qarb")}}, {}),
        ({"messages": str([Q, A, Q2, A2])}, {}),
        (
            {"dialog": [{"speaker": role, "text": text} for role, text in zip([1, 2] * 2, "qarb", strict=True)]},
            {"roles": {1: "user", 2: "assistant"}},
        ),
        ({"log": {"turns": [Q, A, Q2, A2]}}, {"keys": {"messages": "log.turns"}}),
        ({"log": json.dumps({"turns": [Q, A, Q2, A2]})}, {"keys": {"messages": "log.turns"}}),
        ({"data": list("qarb")}, {"keys": {"messages": "data"}}),
        (
            {"history": [["q", "a"]], "query": "r", "answers": {"text": ["b"]}},
            {"keys": {"completion": "answers.text.0"}},
        ),
        ({"messages": [Q, A, Q2, A2], "answer": "42", "chosen": [Q, A, Q2, A2], "rejected": [Q, A, Q2, BAD]}, {}),
        ({"messages": [Q, A, Q2, A2], "label": 1, "reasoning": "off"}, {}),
        ({"messages": [Q, A, Q2, A2], "label": False}, {"keys": {"label": False}}),
    ],
    ids=str,
)
def test_two_exchanges_in_any_shape(chat, record, options):
    np.testing.assert_equal(chat(**options)(record), chat()({"messages": [Q, A, Q2, A2]}))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [Q, A, Q2], "chosen": [A2], "rejected": [BAD]},
        {"prompt": "q", "chosen": [Q, A, Q2, A2], "rejected": [Q, A, Q2, BAD]},
        {"chosen": [Q, A, Q2, A2], "rejected": [Q, A, Q2, BAD]},
        {
            side: f"\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant: {last}"
            for side, last in (("chosen", "b"), ("rejected", "bad"))
        },
        {"history": [["q", "a"]], "instruction": "r", "chosen": "b", "rejected": "bad", "response": "bad"},
        {"messages": [Q, A, Q2, BAD], "chosen": "b", "rejected": "bad"},
        {"messages": [Q, A | {"loss": False}, Q2, A2], "rejected_response": "bad"},
        {"input": {"messages": [Q, A, Q2]}, "preferred_output": [A2], "non_preferred_output": [BAD]},
        {"contents": [Q, A, Q2], "completions": [{"score": 0, "completion": BAD}, {"score": 1.0, "completion": A2}]},
        {
            "messages": [
                Q,
                A,
                Q2,
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": "b", "preferenceLabel": "preferred"},
                        {"content": "bad", "preferenceLabel": "non-preferred"},
                    ],
                },
            ]
        },
    ],
    ids=str,
)
def test_a_preference_has_one_history_and_only_its_chosen_answer_is_trained(record):
    chosen, rejected, shared = read_preference(record)
    assert (chosen.messages, rejected.messages, shared) == ([Q, A, Q2, A2], [Q, A, Q2, BAD], 3)
    assert chosen.untrained == rejected.untrained == {0, 1, 2}
    trained = read_conversation(record)
    assert trained.messages == chosen.messages and 1 in trained.untrained and 3 not in trained.untrained


def test_a_record_with_one_answer_is_no_preference():
    with pytest.raises(RecordError, match=r"data\.keys\.rejected"):
        read_preference({"prompt": "q", "completion": "a"})


@pytest.mark.parametrize("label", [{"label": False}, {"label": "FALSE"}, {"label": 0}, {"kto_tag": False}])
@pytest.mark.parametrize("options", [{}, {"train_on": "all"}, {"chat_template": "none"}])
def test_a_rejected_answer_is_never_trained(chat, label, options):
    assert chat(**options)({"prompt": "q", "completion": "a"} | label) == []


@pytest.mark.parametrize("template", ["chatml", "qwen3", "gptoss"])
@pytest.mark.parametrize(
    "record",
    [
        {"contents": [Q, {"role": "model", "parts": [{"text": "Hmm.", "thought": True}, {"text": "a"}]}]},
        {
            "messages": [
                Q,
                says("assistant", [{"reasoningContent": {"reasoningText": {"text": "Hmm."}}}, {"text": "a"}]),
            ]
        },
        {"messages": [Q, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]}, A]},
        {"prompt": "q", "thinking": "Hmm.", "response": "a"},
    ],
    ids=str,
)
def test_reasoning_is_a_target_wherever_it_stands(chat, tokenizer, record, template):
    (sample,) = chat(chat_template=template if template == "chatml" else stock(template))(record)
    (target,) = targets_of(tokenizer, sample)
    assert target.count("Hmm.") == 1 and target.removesuffix("<|return|>").endswith(("\na", ">a"))


def test_a_records_own_switches_and_texts_reach_the_template(chat, tokenizer):
    transform = chat(chat_template=stock("gptoss"), template_options={"reasoning_effort": "high"})
    settings = [{}, {"reasoning_effort": "low", "model_identity": "You are a tide table."}, '{"tokenize": true}']
    plain, low, odd = (
        tokenizer.decode(transform({"messages": [Q, A], "chat_template_kwargs": each})[0]["input_ids"])
        for each in settings
    )
    assert "Reasoning: high" in plain == odd and "Reasoning: low" in low and "You are a tide table." in low
    assert transform.record_warnings.counts["option\ttokenize"] == 1


@pytest.mark.parametrize(
    ("part", "medium"),
    [
        (
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
            {"base64": "AAAA"},
        ),
        ({"inlineData": {"mimeType": "image/png", "data": "AAAA"}}, {"base64": "AAAA"}),
        ({"image": {"format": "png", "source": {"s3Location": {"uri": "s3://b/a.png"}}}}, {"url": "s3://b/a.png"}),
        ({"type": "input_image", "image_url": "a.png"}, {"url": "a.png"}),
    ],
)
def test_a_vendors_image_is_an_image(part, medium):
    assert read_conversation({"messages": [says("user", [part])]}).messages[0]["content"] == [
        {"type": "image"} | medium
    ]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("records", "targets"),
    [
        ([{"question": 7, "answer": 4}, {"question": 8, "answer": None}], ["4"]),
        ([{"question": "q", "answer": {"x": 1.5, "y": [True]}}], ['{"x": 1.5, "y": [true]}']),
        ([{"prompt": [Q], "chosen": A, "rejected": BAD}], ["a"]),
        ([{"messages": [Q, text], "label": label} for text, label in ((BAD, False), (A, True))], ["a"]),
        (
            [{"messages": None, "prompt": "q", "output": "b"}, {"messages": [Q, A], "prompt": None, "output": None}],
            ["b", "a"],
        ),
        ([{"messages": [Q, BAD, Q, A], "loss_mask": [0, 1], "system": None}], ["a"]),
    ],
    ids=str,
)
def test_a_value_means_the_same_in_every_format(tokenizer, tmp_path, ending, records, targets):
    path = tmp_path / f"a.{ending}"
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif ending == "csv":
        cells = [
            [json.dumps(each) if isinstance(each, list | dict) else each for each in row.values()] for row in records
        ]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(records[0]), *cells])
    else:
        write_lines(path, records)
    samples = samples_of(open_corpus("chat", path, tmp_path, "stream", tokenizer=tokenizer))
    assert [target for sample in samples for target in targets_of(tokenizer, sample)] == targets


def test_a_trajectory_keeps_its_targets_beside_the_answer_that_grades_it(chat):
    np.testing.assert_equal(chat()({"messages": [Q, A, Q2], "answer": "42"}), chat()({"messages": [Q, A, Q2]}))


@pytest.mark.parametrize(
    ("record", "options", "cause"),
    [
        ({"instruction": "q", "output": ["good", "bad"]}, {}, r"completion=output\.0"),
        ({"messages": [says("narrator", "q")]}, {}, r"data\.roles"),
        ({"messages": [Q, A], "loss_mask": [0, 0.5]}, {}, "cannot weigh"),
        ({"messages": [Q, A | {"loss_weight": 0.5}]}, {}, "loss flag 0.5"),
        ({"messages": [Q, A], "ok": "maybe"}, {"keys": {"label": "ok"}}, "not true or false"),
        ({"input": {"turns": [Q]}}, {"keys": {"messages": "input.messages"}}, r"no column input\.messages"),
        ({"messages": [Q, A, Q2, A2]}, {"chat_template": "none"}, "more than a prompt and a completion"),
    ],
)
def test_what_cannot_be_honoured_is_refused(chat, record, options, cause):
    with pytest.raises(RecordError, match=cause):
        chat(**options)(record)


def test_roles_are_checked_and_are_in_the_fingerprint(chat):
    assert chat(roles={}).fingerprint() == chat().fingerprint() != chat(roles={"agent": "assistant"}).fingerprint()
    with pytest.raises(ConfigError, match="Did you mean assistant"):
        chat(roles={"agent": "asistant"})
