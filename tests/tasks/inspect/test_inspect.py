import itertools
import json
import re
import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import yaml

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from hyper_parallel.data.indexed.mapped_pairs import MappedPairs
from hyper_parallel.data.omni.demo import demo_processor, draw_shape, write_tone, write_video
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.tasks.inspect.rows import RowViewer
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.feed import over_epochs
from tests.data.omni.media import chat, noise, write_records
from tests.runs import SMALL, read_metrics
from tests.tasks.configs import compose

LENGTHS = np.random.default_rng(0).integers(2, 40, 60)
FIRSTS = 1 + np.cumsum(LENGTHS) - LENGTHS
SHAPE = ["packing.seq_len=24", "packing.window=16", "dataloader.global_batch_size=8", "dataloader.micro_batch_size=2"]
PLAIN = "type:indexed,path:{folder}/plain"
RAW = "type:stream,kind:identity,path:{folder}/masked.jsonl"
GPT = ["data=gpt", "data.path={folder}/plain", "data.eod_mask_loss=true", f"data.eod_id={FIRSTS[5]}"]
CUT = "packing.oversized=cut"
STREAM = ["data=stream", "data.kind=identity", "data.path={folder}/masked.jsonl", CUT]
CASES = {
    "direct": ["data.path={folder}/plain"],
    "oversized": ["data.path={folder}/plain", "packing.oversized=single", "packing.balance=window"],
    "concat": ["data.path={folder}/plain", "packing=concat", "dataloader.drop_last=true"],
    "sharded": ["data.path={folder}/plain", "dataloader.data_sharding=true"],
    "masks": ["data=chat", "data.path={folder}/masked.jsonl", CUT],
    "exchange": ["data=chat", "data.path={folder}/masked.jsonl", "data.cache=false", "packing.oversized=split"],
    "stream": STREAM,
    "workers": [*STREAM, "dataloader.num_workers=1"],
    "blend": ["data=blend", "+data.sources.a={{" + PLAIN + "}}", "+data.sources.b={{" + RAW + "}}", CUT],
    "gpt": GPT,
    "lockstep": ["data.path={folder}/plain", "packing.balance=lockstep", "packing.attention_ratio=4"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each token has its own id, which tells its record and its place there."""
    folder = tmp_path_factory.mktemp("corpus")
    documents = [np.arange(first, first + length) for first, length in zip(FIRSTS, LENGTHS, strict=True)]
    with IndexedWriter(folder / "plain", np.uint16) as writer:
        for ids in documents:
            writer.add_document(ids)
    records = [{"input_ids": ids.tolist(), "labels": np.where(ids % 5 < 2, -100, ids).tolist()} for ids in documents]
    write_records(folder / "masked.jsonl", records)
    return folder


@pytest.fixture
def inspect(tmp_path, cache_dir, monkeypatch):
    def inspect(*overrides):
        overrides = ["task=inspect", f"cache_dir={cache_dir}", *overrides]
        cfg = compose(overrides)
        with monkeypatch.context() as patch:
            patch.setattr("hyper_parallel.trainer.run_settings.compose_config", compose)
            return run_job(cfg, tmp_path / "inspected")

    return inspect


def train(folder, *overrides):
    run_job(compose([*SMALL, *overrides]), folder)


def settings(folder, case):
    return [each.format(folder=folder) for each in (*CASES[case], *SHAPE)]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_step_of_two_epochs_is_what_the_ranks_loader_delivers(folder, cache_dir, case):
    cfg = compose([*settings(folder, case), f"cache_dir={cache_dir}"])
    with hp.build_dataloader(cfg, dp_rank=1, dp_size=2) as loader:
        delivered = list(over_epochs(loader, 2))
        steps = loader.step
    rows, epochs = [], set()
    with hp.build_dataloader(cfg, dp_rank=1, dp_size=2) as loader:
        replay, viewer = Simulator(loader), RowViewer(loader, LoaderParts(cfg))
        for block in itertools.takewhile(lambda block: block.start.step < steps, replay.blocks(loader.cursor)):
            for step in range(block.start.step + 1, block.start.step + block.steps + 1):
                found = replay.read(block, step)
                for ours, theirs in zip(found.batches, delivered[2 * step - 2 : 2 * step], strict=True):
                    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
                rows += viewer.rows(found)
                epochs.add(found.epoch)
    assert epochs == {0, 1} and len(rows) == 2 * len(delivered)
    assert not any("pack_fn" in note for note in viewer.notes)
    for number, row in enumerate(rows):
        batch, place = delivered[number // 2], number % 2
        ids, labels = (batch[key][place, : row.tokens].tolist() for key in ("input_ids", "labels"))
        if case == "gpt" and (following := int(batch["next_token"][place])) != -100:
            ids, labels = [*ids, following], [*labels, following]
        assert row.tokens == batch["packing_length"][place]
        assert [token for sample in row.samples for token in sample.ids] == ids
        assert [token for sample in row.samples for token in sample.targets] == [label != -100 for label in labels]
        for sample in row.samples:
            first = FIRSTS[sample.origin.record - 1]
            assert sample.ids.tolist() == list(range(first + sample.start, first + sample.stop))[: len(sample.ids)]
            assert sample.origin.source in (("a", "b") if case == "blend" else (None,))
            is_raw = case in ("masks", "exchange", "stream", "workers")
            assert sample.origin.file.endswith("masked.jsonl" if is_raw or sample.origin.source == "b" else "plain.bin")
    if case == "direct":
        assert any(not row.samples for row in rows)
    if case == "oversized":
        assert any(row.tokens > 24 for row in rows)


@pytest.mark.parametrize("case", ["direct", "gpt"])
def test_no_earlier_payload_is_read_where_lengths_are_known(folder, inspect, monkeypatch, case):
    read, tokens = [], MappedPairs.tokens
    monkeypatch.setattr(IndexedDataset, "fingerprint", lambda _: case)
    monkeypatch.setattr(MappedPairs, "tokens", lambda *given: read.append(len(ids := tokens(*given))) or ids)
    summary = inspect(*settings(folder, case), "task.step=100", "task.dp_size=4", "task.dp_rank=3")
    assert summary["epoch"] > 10
    if case == "gpt":
        assert read.pop(0) <= 64  # some documents' last tokens, to check data.eod_id
    # The rank's two rows twice, and with eod_mask_loss the step's eight for their targets.
    assert 0 < sum(read) <= (4 + 8 * (case == "gpt")) * 25


def test_the_exchange_route_says_that_it_reads(folder, inspect):
    assert "one process read it" in inspect(*settings(folder, "stream"), "task.step=9")["facts"][-1]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.marked = [], "", []
        with open(path, encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_endtag(self, tag):
        self.tags.append(f"/{tag}")

    def handle_data(self, data):
        self.text += data
        if self.tags[-1:] == ["mark"]:
            self.marked.append(data)


def test_the_datas_text_and_names_stay_text(tmp_path, inspect, cache_dir, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    nasty = "<script>x</script>[red]r[/red]\x1b[2J\x9b\r\u202e\u2066⟧"
    (tmp_path / "data").mkdir()
    write_records(tmp_path / "data" / "<i>[b]\x1b\u202e\n.jsonl", [chat(f"Q {nasty}", f"你好 {nasty}")])
    source = f"type:chat,path:{tmp_path}/data"
    summary = inspect("data=blend", f"+data.sources.a={{{source}}}", f"tokenizer.name={demo_tokenizer(cache_dir)}")
    shown, page = capsys.readouterr().out, Page(summary["page"])
    written = r"<script>x</script>[red]r[/red]\x1b[2J\x9b\r\u202e\u2066"
    assert rf"⟦你好 {written}\u27e7<|im_end|>⟧" in shown and r"<i>[b]\x1b\u202e↵.jsonl (source a)" in shown
    assert page.marked[1:] == [f"你好 {written}⟧<|im_end|>"] and not {"script", "i"} & {*page.tags}
    assert not re.search("[\x1b\x9b\r\u202e\u2066]", shown + page.text)


def test_the_terminal_is_bounded_and_the_page_is_whole(inspect, capsys):
    summary = inspect("data=dummy", "packing.seq_len=8192", "data.max_length=2000", "dataloader.global_batch_size=12")
    shown, page = capsys.readouterr().out, Page(summary["page"])
    assert len(shown) < 25_000 and "4 more rows" in shown and summary["page"] in shown
    assert sum(len(text.split()) for text in page.marked[1:]) == summary["targets"]


def test_media_are_thumbnails_and_labels_and_a_lost_one_is_told(tmp_path, inspect, cache_dir, capsys):
    noise(600, 300).save(tmp_path / "a.png")
    noise(56, 56).save(tmp_path / "b.png")
    write_video(tmp_path / "v.mp4", [draw_shape("red", "circle", (56, 56))] * 8, 4)
    records = [
        chat("<image><video>?", "Both.", images=["a.png"], videos=["v.mp4"]),
        chat("<image>?", "B.", images=["b.png"]),
    ]
    options = ["data=omni", f"data.path={write_records(tmp_path / 'r.jsonl', records)}", "data.on_error=skip"]
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:200])
    summary = inspect(*options, "dataloader.global_batch_size=1")
    shown, samples = capsys.readouterr().out, {each["record"]: each for each in summary["rows"][0]["samples"]}
    assert samples[1]["media"] == [
        f"image, 600 x 300: {tmp_path}/a.png",
        f"video, 4 frames of 56 x 56: {tmp_path}/v.mp4",
    ]
    assert samples[2]["lost"] and "became padding" in shown and "⟨video," in shown
    assert Page(summary["page"]).tags.count("img") == 5


def test_a_sound_is_drawn_as_its_waveform(tmp_path, inspect, cache_dir):
    write_tone(tmp_path / "t.wav", 220, 1.0)
    path = write_records(tmp_path / "r.jsonl", [chat("<audio>?", "Low.", audios=["t.wav"])])
    summary = inspect("data=omni", f"data.path={path}", f"tokenizer.name={demo_processor(cache_dir, 'audio')}")
    assert summary["rows"][0]["samples"][0]["media"] == [f"audio, 1.0 s: {tmp_path}/t.wav"]
    assert Page(summary["page"]).tags.count("img") == 1


def reversed_row(samples, seq_len):
    return [sample["input_ids"] for sample in reversed(samples)]


def test_a_users_own_rows_are_shown_as_samples_with_a_note(inspect, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_rows", sys.modules[__name__])
    summary = inspect(*SMALL, "dataloader.pack_fn._target_=own_rows.reversed_row", "dataloader.collate_fn=null")
    assert any("pack_fn" in note for note in summary["notes"])
    assert sum(sample["targets"] for row in summary["rows"] for sample in row["samples"]) == summary["targets"]


@pytest.mark.parametrize("wrong", ["task.step=0", "task.dp_rank=1", "task.dp_size=0", "task.run=nowhere"])
def test_a_wrong_option_is_named(inspect, wrong):
    with pytest.raises(ConfigError, match=wrong):
        inspect(*SMALL, wrong)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Steps 1 to 4 at 6 rows, then 5 to 12 at 4 rows in the same folder, less step 7."""
    run = tmp_path_factory.mktemp("run")
    train(run, "model=none", "train.max_steps=4")
    later = ["dataloader.global_batch_size=4", "train.skip_steps=[7]", "train.max_steps=12", "train.save_every=5"]
    train(run, "model=none", *later, "train.keep_checkpoints=null")
    return run


def test_a_resumed_runs_steps_come_from_its_checkpoints(resumed, inspect):
    for metrics in read_metrics(resumed)[4::2]:
        summary = inspect(f"task.run={resumed}", f"task.step={metrics['step']}")
        assert sum(row["tokens"] for row in summary["rows"]) == metrics["tokens"] and len(summary["rows"]) == 4
        assert "arrives exactly" in summary["facts"][-1] and len(summary["notes"]) == 1


def test_a_step_from_before_a_change_comes_from_the_history_of_a_run_or_of_a_bare_state(resumed, tmp_path, inspect):
    state = json.loads(max(resumed.glob("checkpoints/*/manifest.json")).read_text())["loader"]
    (tmp_path / "state.json").write_text(json.dumps(state))
    for step in (3, 6):
        rows = inspect(f"task.run={resumed}", f"task.step={step}")["rows"]
        assert sum(row["tokens"] for row in rows) == read_metrics(resumed, "tokens")[step - 1]
        assert inspect(*SMALL, f"task.state={tmp_path}/state.json", f"task.step={step}")["rows"] == rows


@pytest.mark.parametrize("override", ["dataloader.global_batch_size=24", "seed=5", "sampler=single"])
def test_an_override_wins_even_if_it_is_the_default_and_is_told_apart_from_the_run(resumed, inspect, override):
    summary = inspect(f"task.run={resumed}", "task.step=6", override)
    assert "NOT what the run trained on" in summary["notes"][0]
    assert summary["rows"] == inspect(*SMALL, "dataloader.global_batch_size=4", "task.step=6", override)["rows"]


def test_naming_the_runs_own_kind_of_data_keeps_its_saved_options(resumed, inspect):
    assert inspect(f"task.run={resumed}", "task.step=6", "data=dummy") == inspect(f"task.run={resumed}", "task.step=6")


def test_a_skipped_step_is_shown_and_leaves_the_other_steps_unchanged(tmp_path, inspect):
    train(tmp_path / "all", "model=none", "train.max_steps=5")
    train(tmp_path / "less", "model=none", "train.max_steps=5", "train.skip_steps=[3]")
    hashes = read_metrics(tmp_path / "all", "row_hash")
    assert read_metrics(tmp_path / "less", "row_hash") == hashes[:2] + hashes[3:]
    for step in (3, 4):
        whole, less = (inspect(f"task.run={tmp_path / name}", f"task.step={step}") for name in ("all", "less"))
        assert whole["rows"] == less["rows"] and any("skip_steps" in note for note in less["notes"]) == (step == 3)


def test_a_run_resumed_into_a_new_folder_with_other_weights_is_exact(tmp_path, inspect):
    def blend(weight):
        sources = [
            f"+data.sources.{name}={{type:dummy,max_length:30,weight:{w}}}" for name, w in (("a", 1), ("b", weight))
        ]
        return ["data=blend", *sources, *SHAPE, "model=none"]

    run_job(compose([*blend(1), "train.max_steps=3"]), tmp_path / "first")
    run_job(compose([*blend(9), "train.max_steps=9", f"train.resume={tmp_path}/first"]), tmp_path / "second")
    summary = inspect(f"task.run={tmp_path}/second", "task.step=8")
    assert "first/checkpoints" in summary["facts"][1] and "arrives exactly" in summary["facts"][-1]
    other = inspect(f"task.run={tmp_path}/second", "task.step=8", "data=blend", "+data.sources.b={type:dummy,weight:1}")
    assert "NOT" in other["notes"][0] and other["rows"] != summary["rows"]
    with pytest.raises(ConfigError, match="begins at step 4"):
        inspect(f"task.run={tmp_path}/second", "task.step=2")
    shutil.rmtree(tmp_path / "first")
    assert inspect(f"task.run={tmp_path}/second", "task.step=8")["rows"] == summary["rows"]


def edited(run, tmp_path, **changes):
    copy = shutil.copytree(run, tmp_path / "copy")
    config = yaml.safe_load((copy / "config.yaml").read_text())
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        node = config
        for parent in parents:
            node = node[parent]
        node[key] = value
    (copy / "config.yaml").write_text(yaml.safe_dump(config))
    return copy


def test_the_runs_ranks_are_the_default(resumed, tmp_path, inspect):
    copy = edited(resumed, tmp_path, **{"parallel.tp": 2})
    (copy / "summary.json").write_text(json.dumps({"ranks": 4}))
    assert inspect(f"task.run={copy}", "task.step=13", "task.dp_rank=1")["dp_size"] == 2


def test_a_logged_step_has_the_ranks_that_trained_it_whatever_the_last_start_had(resumed, tmp_path, inspect):
    copy = edited(resumed, tmp_path)
    lines = [line | {"dp_size": 4} if line["step"] == 6 else line for line in read_metrics(copy)]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (copy / "summary.json").write_text(json.dumps({"ranks": 2}))
    assert [inspect(f"task.run={copy}", f"task.step={step}")["dp_size"] for step in (5, 6)] == [1, 4]
    assert "had 4 ranks" in " ".join(inspect(f"task.run={copy}", "task.step=6", "task.dp_size=2")["notes"])


@pytest.mark.parametrize(
    "change",
    [
        {"plugins": ["theirs"]},
        {"dataloader.metadata_fn": {"_target_": "theirs.length"}},
        {"dataloader.metadata_fn": {"_target_": "hyper_parallel.data.logger.os.getcwd"}},
        {"data.model_assets.tokenizer.trust_remote_code": True},
    ],
)
def test_a_runs_own_code_is_loaded_only_on_request(resumed, tmp_path, inspect, monkeypatch, change):
    (tmp_path / "theirs.py").write_text("def length(sample): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "theirs", raising=False)
    copy = edited(resumed, tmp_path, **change)
    with pytest.raises(ConfigError, match=r"task\.trust_run=true"):
        inspect(f"task.run={copy}", "task.step=6")
    assert "theirs" not in sys.modules
    assert inspect(f"task.run={copy}", "task.step=6", "task.trust_run=true")["step"] == 6
    assert ("theirs" in sys.modules) == ("theirs" in str(change))


def test_a_saved_value_calls_no_resolver(resumed, tmp_path, inspect):
    with pytest.raises(ConfigError, match=re.escape("${oc.env:HOME}")):
        inspect(f"task.run={edited(resumed, tmp_path, **{'packing.balance': '${oc.env:HOME}'})}")
