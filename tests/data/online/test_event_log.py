"""Traces in files: lists of messages, whole trajectories, and logs with an event on each line."""

import gzip
import json

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.online import event_log
from hyper_parallel.data.online.files import RecordFiles
from tests.data.text.corpora import CASES, ROUTES, open_corpus, samples_of, targets_of, write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer

CALL = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'
TIDE = CALL.format("tide", '{"port": "Leith"}')
TARGETS = {
    "responses_items.jsonl": [
        [CALL.format("patch", '{"input": "line 3: add a colon"}'), "Done."],
        [CALL.format("web_search", '{"type": "search", "query": "Leith tide"}'), "2 m."],
    ],
    "atif.jsonl": [[f"<think>\nUse the tool.\n</think>\n\nLooking.\n{TIDE}", "It is 2 m."]],
    "event_log.jsonl": [["Cod."]],
    "one_conversation.json": [["Hello"]],
    "bare_lists.jsonl": [["Hello"], ["Bye now"]],
    "flat_tool_call.jsonl": [[TIDE, "2 m."]],
}
Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def targets(tokenizer, tmp_path):
    def read(path, route="stream", **options):
        samples = samples_of(open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer, **options))
        return [targets_of(tokenizer, each) if isinstance(each, dict) else str(each) for each in samples]

    return read


def interleaved(threads):
    """Every thread's question, and then every thread's answer."""
    messages = [(at, message) for message in (Q, A) for at in range(threads)]
    events = [{"type": x["role"], "session_id": at, "message": x | {"content": f"{at:03}"}} for at, x in messages]
    return [{"type": "start"}, *events]


@pytest.mark.parametrize("route", ROUTES)
def test_each_case_has_its_right_targets(targets, route):
    paths = [str(CASES / "agents" / name) for name in TARGETS]
    assert [targets(path, route) for path in paths] == list(TARGETS.values())


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("name", ["a.json", "a.traj"])
@pytest.mark.parametrize("whole", [[Q, A], [[Q, A]], {"history": [Q, A], "trajectory": [{"response": "a"}]}], ids=str)
def test_a_file_may_be_one_conversation(targets, tmp_path, whole, name, indent):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / name).write_text(json.dumps(whole, indent=indent))
    assert targets(tmp_path / "runs") == [["a"]]


def test_long_lists_on_their_lines_stay_apart(targets, tmp_path):
    assert targets(write_lines(tmp_path / "a.jsonl", [[Q | {"content": "q" * 9000}, A]] * 2)) == [["a"]] * 2


def test_rows_of_messages_are_gathered_by_their_conversation(targets, tmp_path):
    rows = [each | {"conversation_id": at} for each in (Q, A) for at in range(2)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert targets(tmp_path / "a.json") == targets(write_lines(tmp_path / "a.jsonl", rows)) == [["a"]] * 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_thread_is_a_record_and_reading_resumes_after_any(tmp_path, name):
    data = "".join(json.dumps(each) + "\n" for each in interleaved(3)).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    files = RecordFiles(str(tmp_path / name), block_bytes=64, optional_columns=[event_log.EVENTS])
    read = [each for block in files.blocks for each in files.read_block(block)]
    assert [(files.origin(raw).record, len(raw.data["events"])) for raw, _ in read] == [(1, 3), (2, 2), (3, 2)]
    for at, (_, offset) in enumerate(read):
        assert list(files.read_block(files.blocks[0], offset)) == read[at + 1 :]
    plain = RecordFiles(str(tmp_path / name))
    assert len([each for block in plain.blocks for each in plain.read_block(block)]) == 7


def test_a_bad_line_spoils_its_thread_and_a_huge_log_is_refused(targets, tmp_path, monkeypatch):
    path = write_lines(tmp_path / "a.jsonl", interleaved(2)[1:])
    path.write_text(path.read_text() + '{"type": "assistant", "mess')
    good, bad = targets(path)
    assert good == ["000"] and "bad event at line 5" in bad
    monkeypatch.setattr(event_log, "MAX_LOG_BYTES", 100)
    with pytest.raises(DataError, match="Split it between its threads"):
        targets(path)


@pytest.mark.parametrize(
    "data",
    [
        "data=chat data.path={0}",
        "data=stream data.kind=chat data.path={0}",
        "data=blend +data.sources.a.type=chat +data.sources.a.path={0}",
    ],
)
def test_each_thread_is_trained_once_over_a_resume(tokenizer, tmp_path, data):
    path = write_lines(tmp_path / "a.jsonl", interleaved(12))
    settings = (
        f"{data.format(path)} data.model_assets.chat_template=chatml cache_dir={tmp_path}/cache packing.seq_len=64"
    )
    config = hp.compose_config([*settings.split(), "dataloader.global_batch_size=1", "dataloader.micro_batch_size=1"])
    with hp.build_dataloader(config, tokenizer=tokenizer) as loader:
        batches, state = [next(iter(loader))], loader.state_dict()
    with hp.build_dataloader(config, tokenizer=tokenizer) as loader:
        loader.load_state_dict(state)
        batches += loader
    trained = [each for batch in batches for each in targets_of(tokenizer, {"labels": batch["labels"].flatten()})]
    assert sorted(trained) == [f"{at:03}" for at in range(12)]


@pytest.mark.parametrize("route", ROUTES)
def test_a_document_has_one_end_and_may_lie_inside_a_column(tmp_path, route):
    tokenizer = byte_tokenizer(eos_token="<|im_end|>")

    def read(name, **options):
        dataset = open_corpus("text", CASES / "agents" / name, tmp_path, route, tokenizer=tokenizer, **options)
        return [tokenizer.decode(each["input_ids"]) for each in samples_of(dataset)]

    assert read("ends_in_eos_newline.jsonl") == [
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>"
    ]
    assert read("pretrain_role.jsonl", text_key="messages.0.content") == ["The tide turns twice a day.<|im_end|>"]


def test_an_array_of_rows_is_not_taken_for_one_conversation(targets, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([each | {"ticket_id": at} for at in range(2) for each in (Q, A)]))
    (refusal,) = targets(tmp_path / "a.json")
    assert "'ticket_id' may tell 2 conversations apart" in refusal


def test_a_list_of_events_is_read_as_its_file_would_be(tokenizer, tmp_path):
    settings = f"data=chat data.model_assets.chat_template=chatml cache_dir={tmp_path} packing.seq_len=64"
    with hp.build_dataloader(
        hp.compose_config(settings.split()), dataset=interleaved(3), tokenizer=tokenizer
    ) as loader:
        assert [targets_of(tokenizer, each) for each in samples_of(loader.source)] == [["000"], ["001"], ["002"]]
