"""Small files in the shapes of real ones, each of which was once misread or refused, on every route."""

import pytest

from hyper_parallel.data.errors import RecordError
from tests.data.text.corpora import CASES, ROUTES, open_corpus, samples_of, stock, targets_of

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Leith"}}\n</tool_call>'
OLMO_CALL = '<function_calls>tide(port="Leith")</function_calls>'
BRIEF = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>"
RESULT = "<|im_start|>tool\n2 m<|im_end|>"
# The file and its template; each sample's targets; what the first sample holds; and what is said at the start.
CHATS = [
    ("preference_history.jsonl", "chatml", [["Elm."], ["Cod."]], "Oak.", "never trained on: rejected (2 records)"),
    ("messages_then_completion.jsonl", "chatml", [["Elm."]], "Oak.", "completion → completion"),
    ("openai_preference.jsonl", "chatml", [["Cod."]], "Name a fish.", "input.messages → messages"),
    ("kto_label.jsonl", "chatml", [["4"]], "2+2?", "label marks the answer as rejected in 1 record"),
    ("mask_flags.jsonl", "chatml", [["4"]] * 4, "assistant\n5", "loss_mask → mask (1 record)"),
    ("call_args.jsonl", "chatml", [[CALL]], "Tide height.", "tools → tools"),
    ("olmo_function_calls.jsonl", "olmo3_instruct", [[OLMO_CALL, "Two metres."]], "tools. <functions>[{", OLMO_CALL),
    ("olmo_function_calls.jsonl", "chatml", [[CALL, "Two metres."]], "Tide height.", "⟦<tool_call>"),
    ("environment_role.jsonl", "olmo3_instruct", [["Checking.", "Two metres."]], "environment\n2 m", "⟦Checking."),
    ("environment_role.jsonl", "olmo3_think", [["Checking.", "Two metres."]], "environment\n2 m", "⟦Checking."),
    ("swift_roles.jsonl", "chatml", [[CALL, "Two metres."]], RESULT, "tools → tools"),
    ("gemini.jsonl", "chatml", [["Hello"]], BRIEF, "systemInstruction → system"),
    ("bedrock.jsonl", "chatml", [["Hello"]], BRIEF, "not trained on: schemaVersion"),
    (
        "anthropic_blocks.jsonl",
        "chatml",
        [[f"<think>\nLook it up.\n</think>\n\n{CALL}", "Two metres."]],
        RESULT,
        "⟦<think>",
    ),
    ("value_parts.jsonl", "chatml", [["<think>\nGreet.\n</think>\n\nHello"]], "user\nHi", "messages → messages"),
    ("turn_pairs.jsonl", "chatml", [["Hello"]], "user\nHi<", "conversation → messages"),
    ("number_answer.jsonl", "chatml", [["4"]], "2+2?", "answer → completion"),
    ("instruction_and_question.jsonl", "chatml", [["Lima"]], "one word.\n\nCapital of Peru?", "question → prompt"),
    ("empty_cell.csv", "chatml", [["Hi"]], "user\nSay hi<", "instruction → prompt"),
    (
        "reasoning_column.jsonl",
        "qwen3",
        [["<think>\nAdd them.\n</think>\n\n4"]],
        "2+2?",
        "reasoning_content → reasoning",
    ),
    (
        "template_kwargs.jsonl",
        "gptoss",
        [["<|channel|>final<|message|>4<|return|>"]],
        "Reasoning: low",
        "chat_template_kwargs → ",
    ),
    ("already_templated.jsonl", "chatml", [["Hello"]], "Hi<|im_end|>\n<|im_start|>assistant\nH", "not wrapped"),
    ("already_templated.jsonl", "none", [["Hello"]], "Hi<|im_end|>\n<|im_start|>assistant\nHello</s>", "⟧"),
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("name", "template", "targets", "held", "said"), CHATS, ids=[f"{x[0]}-{x[1]}" for x in CHATS])
def test_a_conversation_is_read_as_its_writer_meant(
    tokenizer, tmp_path, logged, route, name, template, targets, held, said
):
    template = template if template in ("chatml", "none") else stock(template)
    samples = samples_of(
        open_corpus("chat", CASES / name, tmp_path, route, tokenizer=tokenizer, chat_template=template)
    )
    assert [targets_of(tokenizer, sample) for sample in samples] == targets
    assert held in tokenizer.decode(samples[0]["input_ids"])
    assert sum(said in message for message in logged) == 1


@pytest.fixture(params=ROUTES)
def documents(request, tokenizer, tmp_path):
    def read(name, **options):
        samples = samples_of(open_corpus("text", CASES / name, tmp_path, request.param, tokenizer=tokenizer, **options))
        return [each if isinstance(each, RecordError) else tokenizer.decode(each["input_ids"][:-1]) for each in samples]

    return read


@pytest.mark.parametrize("route", ROUTES)
def test_a_packed_row_is_its_samples(tmp_path, route):
    samples = samples_of(open_corpus("text", CASES / "already_packed.jsonl", tmp_path, route))
    assert [sample["input_ids"].tolist() for sample in samples] == [[11, 12, 13], [21, 22, 23]]


def test_a_record_that_has_lost_its_text_is_bad(documents, logged):
    read = documents("missing_text.jsonl", on_error="skip")
    assert [each for each in read if isinstance(each, str)] == ["first", "last"]
    said = " ".join(map(str, [*read, *logged]))
    assert "line 2 of" in said and "line 3 of" in said and "its only column is error" in said


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("kind", "name", "said"),
    [
        ("text", "no_header.csv", "'first document here', may be a document, or the header of 2 records"),
        ("chat", "solution_and_response.jsonl", "=response or +data.keys.completion=solution"),
    ],
)
def test_a_file_with_two_readings_is_refused(tokenizer, tmp_path, route, kind, name, said):
    options = {"chat_template": "chatml"} if kind == "chat" else {}
    assert said in open_corpus(kind, CASES / name, tmp_path, route, tokenizer=tokenizer, **options).refusal


def test_an_option_says_whether_a_first_line_is_a_document(documents):
    assert documents("no_header.csv", text_key="first document here") == ["second document", "third document"]
    assert documents("no_header.csv", csv_header_line=0) == ["first document here", "second document", "third document"]


def test_a_document_is_a_line_a_paragraph_or_the_file(documents):
    text = (CASES / "verse.txt").read_text()
    assert documents("verse.txt", document="file") == [text]
    assert documents("verse.txt", document="paragraph") == text.strip().split("\n\n")
    assert documents("verse.txt") == list(filter(None, text.splitlines()))
