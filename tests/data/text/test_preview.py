import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.text.corpora import ROUTES, open_corpus, samples_of, write_lines

CALL = {"function": {"name": "f", "arguments": {"x": 1}, "cost": 2}}
RECORD = {
    "messages": [
        {"role": "user", "name": "Ann", "content": "Hi \x1b[2J⟧</s>"},
        {"role": "assistant", "content": "Hello", "mood": "glad", "tool_calls": [CALL]},
    ],
    "score": 3,
}
SAID = [
    "messages → messages",
    "not trained on: score (3 records)",
    "messages that are not used: mood (3 records), name (3 records)",
    "calls that are not used: cost (3 records)",
    "as ordinary text: </s> (3 records)",
    "user\\nHi \\x1b[2J\\u27e7</s><|im_end|>\\n<|im_start|>assistant\\n⟦Hello",
]


@pytest.mark.parametrize("route", ROUTES)
def test_all_is_said_once_by_rank_zero_with_a_cold_or_a_warm_cache(tokenizer, tmp_path, logged, monkeypatch, route):
    path = write_lines(tmp_path / "a.jsonl", [RECORD] * 3)
    for _ in range(2):
        logged.clear()
        samples_of(open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer))
        open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer, split=[1, 1], split_name="valid")
        assert [" ".join(logged).count(each) for each in SAID] == [1] * len(SAID)
    logged.clear()
    monkeypatch.setenv("RANK", "1")
    samples_of(open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer))
    assert logged == []


@pytest.mark.parametrize("route", ROUTES)
def test_what_the_first_records_do_not_show_is_still_said_once(tokenizer, tmp_path, logged, route):
    plain = {"prompt": "q", "completion": "a"}
    path = write_lines(tmp_path / "a.jsonl", [plain] * 520 + [plain | {"hint": "h"}] * 2)
    samples_of(open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer, chat_template="none"))
    assert sum("not trained on: hint" in message for message in logged) == 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_tables_unread_columns_and_its_empty_records_are_told(tokenizer, tmp_path, logged, route):
    pq.write_table(pa.table({"title": ["a", "b"], "text": ["yes", " "]}), tmp_path / "a.parquet")
    open_corpus("text", tmp_path / "a.parquet", tmp_path, route, tokenizer=tokenizer)
    said = " ".join(logged)
    assert "Unused columns: title." in said and "yes⟦</s>⟧" in said and "1 of 2 records (50.0%) are dropped" in said
