import gzip
import json
import os
import re
import sys

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError, MediaError, RecordError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from hyper_parallel.data.indexed.formats import INDEX_PREAMBLE
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.tasks.verify import sources
from tests.data.omni.media import chat, write_album, write_records
from tests.tasks.configs import compose


@pytest.fixture
def verify(tmp_path, cache_dir):
    def verify(*overrides):
        summary = run_job(compose(["task=verify", f"cache_dir={cache_dir}", *overrides]), tmp_path / "run")
        assert json.loads((tmp_path / "run" / "summary.json").read_text()) == summary
        assert summary["exit_code"] == any(each["severity"] == "error" for each in summary["findings"])
        return summary

    return verify


@pytest.fixture(scope="module")
def tokenizer(cache_dir):
    return f"tokenizer.name={demo_tokenizer(cache_dir)}"


def counts(summary):
    return [(each["severity"], each["kind"], each["count"]) for each in summary["findings"]]


def write_pair(prefix, documents, dtype=np.uint16):
    with IndexedWriter(prefix, dtype) as writer:
        for ids in documents:
            writer.add_document(np.array(ids))
    return prefix


def overwrite(path, place, content):
    with open(path, "r+b") as file:
        file.seek(place, os.SEEK_END if place < 0 else os.SEEK_SET)
        file.write(content)


def prepare(tmp_path, cache_dir, path, *overrides):
    options = ["task=prepare", f"data.path={path}", f"task.output={tmp_path}/prepared", "task.workers=1", *overrides]
    run_job(compose([*options, f"cache_dir={cache_dir}"]), tmp_path / "preparing")
    return tmp_path / "prepared"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "gpt", "text", "chat", "stream", "omni", "dummy", "blend"])
def test_a_clean_corpus_is_fit_and_all_its_splits_are_read(tmp_path, verify, tokenizer, kind):
    pair = write_pair(tmp_path / "pair", [[1, 2, 3]] * 6)
    text = write_records(tmp_path / "text.jsonl", [{"text": "Some words."}] * 6)
    options = {
        "text": [f"data.path={text}", tokenizer],
        "stream": [f"data.path={text}", tokenizer],
        "chat": [f"data.path={write_records(tmp_path / 'chat.jsonl', [chat('Hi', 'Hello')] * 6)}", tokenizer],
        "omni": [f"data.path={write_album(tmp_path, 6)}"],
        "gpt": [f"data.path={pair}", "packing.seq_len=2", "dataloader.global_batch_size=2"],
        "dummy": ["data.num_samples=6"],
        "blend": [
            f"+data.sources.a={{type:indexed,path:{pair},weight:0}}",
            "+data.sources.b={type:dummy,num_samples:3}",
        ],
    }.get(kind, [f"data.path={pair}"])
    summary = verify(f"data={kind}", *options, "data.split=[1,1,1]")
    assert summary["fit"] and not summary["findings"] and summary["samples"] == (9 if kind == "blend" else 6)


def test_too_few_tokens_for_one_gpt_sample_are_not_fit(tmp_path, verify):
    (finding,) = verify("data=gpt", f"data.path={write_pair(tmp_path / 'pair', [[1, 2, 3]])}")["findings"]
    assert finding["kind"] == "refused" and "a sample takes 513" in finding["examples"][0]


def test_every_damaged_pair_is_reported_and_the_rest_is_read(tmp_path, verify):
    for name in "abcde":
        write_pair(tmp_path / "pairs" / name, [[1, 2, 3]] * 10, np.int32)
    os.truncate(tmp_path / "pairs/a.bin", 8)
    os.remove(tmp_path / "pairs/b.idx")
    overwrite(tmp_path / "pairs/c.idx", INDEX_PREAMBLE.size + 4 * 3, np.int32(999).tobytes())
    overwrite(tmp_path / "pairs/d.bin", 12 * 6, np.int32(-5).tobytes())
    summary = verify(f"data.path={tmp_path}/pairs")
    assert counts(summary) == [("error", "unreadable", 4)] and summary["samples"] == 9 + 9 + 10
    examples = "\n".join(summary["findings"][0]["examples"])
    for words in ("a.bin is truncated", "b.idx is missing", "c.idx is damaged at document 4", "Document 7 of"):
        assert words in examples


def test_a_pair_is_read_in_bounded_parts_and_a_late_id_is_found(tmp_path, verify, monkeypatch):
    sizes, read = [], IndexedDataset.read_tokens
    monkeypatch.setattr(sources, "TOKENS_PER_READ", 50)
    monkeypatch.setattr(
        IndexedDataset, "read_tokens", lambda *given: sizes.append(sum(given[3] - given[2])) or read(*given)
    )
    pair = write_pair(tmp_path / "pair", [[1, 2]] * 40 + [[1] * 333 + [77], [], [4]])
    summary = verify(f"data.path={pair}", "model.vocab_size=77")
    assert max(sizes) <= 50 and sum(sizes) == summary["tokens"] == 415
    assert counts(summary) == [("error", "vocabulary", 1), ("warning", "no_target", 2)]
    assert summary["findings"][0]["examples"] == [f"record 41 of {pair}.bin holds the id 77"]


def test_each_vocabulary_that_an_id_is_beyond_is_named(tmp_path, cache_dir, verify, tokenizer):
    folder = prepare(
        tmp_path, cache_dir, write_records(tmp_path / "t.jsonl", [{"text": "Words."}] * 3), "data=text", tokenizer
    )
    assert verify(f"data.path={folder}", tokenizer)["findings"] == []
    overwrite(next(folder.glob("*.bin")), -2, np.uint16(60_000).tobytes())
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 50_000}))
    findings = verify(f"data.path={folder}", tokenizer, "model=pretrained", f"model.name={tmp_path}/model")["findings"]
    assert sorted(each["detail"].split()[1] for each in findings) == ["manifest", "model", "tokenizer"]
    assert all(each["examples"][0].startswith(f"record 3 of {tmp_path}/t.jsonl") for each in findings)


def test_another_tokenizer_than_the_manifests_is_an_error(tmp_path, cache_dir, verify, tokenizer):
    text = write_records(tmp_path / "t.jsonl", [{"text": "Words."}])
    folder = prepare(tmp_path, cache_dir, text, "data=text", tokenizer)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"vocab_fingerprint": "other"}))
    assert verify(f"data.path={folder}")["fit"]
    assert counts(verify(f"data.path={folder}", tokenizer)) == [("error", "tokenizer", 1)]
    sources = [f"+data.sources.a={{type:indexed,path:{folder}}}", "+data.sources.b={type:indexed}"]
    assert counts(verify("data=blend", *sources)) == [("error", "tokenizer", 1)]


def test_a_prepared_folders_skipped_records_are_a_warning_and_a_damaged_mask_an_error(
    tmp_path, cache_dir, verify, tokenizer
):
    path = write_records(tmp_path / "c.jsonl", [chat("Hi", "Hello"), {"messages": 5}, chat("Hi", "Hello")])
    folder = prepare(tmp_path, cache_dir, path, "data=chat", tokenizer, "data.on_error=skip")
    assert counts(verify(f"data.path={folder}")) == [("warning", "no_target", 1), ("warning", "skipped_at_prepare", 1)]
    overwrite(next(folder.glob("*.mask")), -4, np.int32(1).tobytes())
    assert counts(verify(f"data.path={folder}"))[0] == ("error", "unreadable", 1)


@pytest.mark.parametrize(
    ("options", "severity"),
    [([], "error"), (["data.on_error=skip"], "warning"), (["data.on_error=skip", "data.max_skipped=7"], "error")],
)
def test_bad_records_are_counted_with_a_few_places(tmp_path, verify, tokenizer, options, severity, capsys):
    path = tmp_path / "[red]\x1b.jsonl"
    path.write_text('{"text": "Good."}\n{"text": \n{"text": 5}\n' * 4)
    summary = verify("data=text", f"data.path={tmp_path}/*.jsonl", tokenizer, "task.examples=3", *options)
    assert counts(summary) == [(severity, "bad_record", 8)] and summary["samples"] == 4 and not summary["fit"]
    assert [each.partition(":")[0] for each in summary["findings"][0]["examples"]] == [
        f"line {n} of {path}" for n in (2, 3, 5)
    ]
    shown = capsys.readouterr().out
    assert r"[red]\x1b.jsonl" in shown and "and 5 more" in shown and ("NOT fit" in shown) == (severity == "error")


def test_damaged_and_missing_files_hide_no_other(tmp_path, verify, tokenizer):
    (tmp_path / "a.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Good."}\n' * 3)[:-12])
    write_records(tmp_path / "c.jsonl", [{"text": "Good."}, {"text": 5}])
    paths = f"{{train:[{tmp_path}/a.parquet,{tmp_path}/gone.jsonl,{tmp_path}/b.jsonl.gz],test:{tmp_path}/c.jsonl}}"
    assert counts(verify("data=text", f"data.path={paths}", tokenizer)) == [
        ("error", "unreadable", 3),
        ("error", "bad_record", 1),
    ]


@pytest.mark.slow
def test_a_cache_is_not_trusted(tmp_path, cache_dir, verify):
    path = tmp_path / "ids.jsonl"
    write_records(path, [{"input_ids": [1, 2, 3]}] * 20_000)
    options = ["data=text", f"data.path={path}", f"cache_dir={tmp_path}/cache"]
    hp.build_dataloader(compose(options)).close()
    before = path.stat()
    overwrite(path, 25 * 7_777, b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (finding,) = verify(*options)["findings"]
    assert finding["examples"][0].startswith("line 7778 of")


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("null", ("error", "too_long", 1)),
        ("cut", ("warning", "no_target_kept", 1)),
        ("drop", ("warning", "too_long", 1)),
        ("error", ("error", "too_long", 1)),
        ("split", None),
    ],
)
def test_samples_with_no_target_are_found_before_and_after_truncation(tmp_path, verify, tokenizer, policy, expected):
    path = write_records(tmp_path / "c.jsonl", [chat("Hi", "Hello"), chat("Unanswered"), chat("Long. " * 50, "Yes")])
    summary = verify("data=chat", f"data.path={path}", tokenizer, "packing.seq_len=40", f"packing.oversized={policy}")
    assert set(counts(summary)) == {("warning", "no_target", 1), expected} - {None}


def test_a_corpus_with_no_target_left_is_unfit(tmp_path, verify, tokenizer):
    path = write_records(tmp_path / "c.jsonl", [chat("Long. " * 50, "Yes")])
    summary = verify("data=chat", f"data.path={path}", tokenizer, "packing.seq_len=40", "packing.oversized=cut")
    assert counts(summary)[0] == ("error", "nothing_to_train", 1)


def test_missing_media_and_media_with_a_sound_header_but_no_body_are_found(tmp_path, verify):
    path = write_album(tmp_path, 6)
    os.remove(tmp_path / "0-0.png")
    os.truncate(tmp_path / "3-0.png", 200)
    summary = verify("data=omni", f"data.path={path}")
    assert counts(summary) == [("error", "media", 2)] and summary["samples"] == 4
    assert [each.split()[1] for each in summary["findings"][0]["examples"]] == ["1", "4"]


def fragile(record):
    return {"input_ids": np.array(record["ids"])}


def test_a_fault_in_a_users_transform_is_traced_to_its_record(tmp_path, verify, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_transform", sys.modules[__name__])
    path = write_records(tmp_path / "r.jsonl", [{"ids": [1, 2]}, {"other": 1}, {"ids": [1, -7]}, {"ids": [1, 2]}])
    summary = verify("data=text", f"data.path={path}", "data.data_transform={_target_:own_transform.fragile}")
    assert counts(summary) == [("error", "bad_record", 1), ("error", "transform", 1)] and summary["samples"] == 2
    assert summary["findings"][1]["examples"] == [f"line 2 of {path}: KeyError: 'ids'"]


def test_data_that_the_template_leaves_out_is_an_error_unless_it_is_allowed(tmp_path, verify, tokenizer):
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    path = write_records(tmp_path / "c.jsonl", [chat("Hi", "Hello", tools=tools), chat("Hi", "Hello")])
    template = f"data.model_assets.chat_template={tmp_path}/plain.jinja"
    given = "data=chat", f"data.path={path}", tokenizer, template
    assert counts(verify(*given, "data.on_unrendered=warn")) == [("warning", "unrendered", 1)]
    assert ("error", "refused", 1) in counts(verify(*given, "data.on_error=skip"))


def test_an_empty_pair_among_others_is_no_fault_and_a_link_adds_no_sample(tmp_path, verify):
    write_pair(tmp_path / "pairs/v3/a", [[1, 2, 3]])
    write_pair(tmp_path / "pairs/v3/empty", [])
    (tmp_path / "pairs/latest").symlink_to("v3")
    summary = verify(f"data.path={tmp_path}/pairs")
    assert summary["findings"] == [] and summary["samples"] == 1


def test_a_list_that_a_run_would_refuse_is_not_called_fit(tmp_path, verify):
    pair = write_pair(tmp_path / "a", [[1, 2, 3]])
    with pytest.raises(ConfigError, match="twice"):
        verify(f"data.path=[{pair},{pair}.bin]")
    assert verify("data=gpt", f"data.path=[1,{pair},2,{pair}]")["samples"] == 1


def refusing(record):
    raise MediaError("the scan is torn.") if record["torn"] else RecordError("its image caption is empty.")


def test_the_kind_of_a_bad_record_comes_from_its_errors_type_and_not_its_words(tmp_path, verify):
    path = write_records(tmp_path / "r.jsonl", [{"torn": True}, {"torn": False}, {"torn": False}])
    summary = verify("data=text", f"data.path={path}", f"data.data_transform={{_target_:{__name__}.refusing}}")
    assert counts(summary) == [("error", "bad_record", 2), ("error", "media", 1)]


class OwnRecords:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 1:
            raise RecordError("it is torn.")
        return {"input_ids": [1, -7 if index == 2 else 2]}


def test_each_bad_record_of_a_users_dataset_is_placed_once(verify):
    (finding,) = verify("data=dummy", "data.type=null", f"data._target_={__name__}.OwnRecords")["findings"]
    assert finding["examples"] == [
        "record 2 of the dataset: it is torn.",
        "record 3 of the dataset: its input_ids hold the negative id -7.",
    ]


@pytest.mark.parametrize(
    ("override", "kind", "cause"),
    [
        ("packing=concat", "refused", "record|line"),
        ("data.split=[1,99]", "refused", "gives train none of the 3"),
        ("dataloader.drop_last=true", "refused", "drop_last"),
        ("packing.seq_len=8 packing.oversized=cut", "mostly_lost", "packing.seq_len=40 would keep"),
    ],
)
def test_data_that_training_refuses_or_mostly_drops_is_not_fit(verify, tmp_path, override, kind, cause):
    records = [{"input_ids": [5] * size, "labels": [-100] * (size - 2) + [5, 5]} for size in (4, 30, 40)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = ["data=chat", f"data.path={tmp_path}/a.jsonl"]
    assert verify(*options)["fit"]
    error = verify(*options, *override.split())["findings"][0]
    assert (error["severity"], error["kind"]) == ("error", kind) and re.search(cause, error["examples"][0])


def test_what_would_be_said_of_the_records_is_a_warning(verify, tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('{"problem": "2+2?", "solution": "4", "grade": "5"}')
    summary = verify("data=chat", f"data.path={tmp_path}/a.jsonl", tokenizer)
    assert (
        counts(summary) == [("warning", "misread", 1)] and "not trained on: grade" in summary["findings"][0]["detail"]
    )


def test_the_whole_recipe_is_judged(verify, tmp_path):
    pair = write_pair(tmp_path / "pair", [[1, 2, 3], [1] * 30, [1, 2]])
    options, phases = (
        [f"data.path={pair}", "packing.seq_len=32", "packing.oversized=error"],
        "phases=[{start:9,seq_len:8}]",
    )
    assert verify(*options)["fit"] and counts(verify(*options, phases)) == [("error", "too_long", 1)]
    assert verify(*options, phases, "data.exclude=[{file:pair.bin,record:2}]")["findings"] == []
    for more, cause in (
        (["data.exclude=[{file:other.bin}]"], "name nothing"),
        (["data.max_passes=1", "train.max_tokens=1000"], "cannot be met"),
        ([f"++data.path={{train:{pair},valid:{pair}}}"], "held-out data would be trained on"),
    ):
        (finding,) = verify(*options, *more)["findings"]
        assert finding["kind"] == "refused" and cause in finding["examples"][0]
