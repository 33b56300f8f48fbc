"""Fill-in-the-middle. Every token has its own id, apart from the end of a document and the three markers."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.mixture.fim import _move_middles
from hyper_parallel.tasks.cli import run_job
from tests.corpus import rows_of
from tests.shards import write_shard
from tests.stored.cases import HERE
from tests.tasks.configs import compose

EOD, PREFIX, MIDDLE, SUFFIX, FIRST = 1, 70_001, 70_002, 70_003, 100
MARKERS = f"[{PREFIX},{MIDDLE},{SUFFIX}]"
DATA = {
    "indexed": ["data=indexed", "data.path=code"],
    "stream": ["data=stream", "data.path=code.jsonl"],
}
TOKENIZER = f"tokenizer.name={HERE}/v1/tokenizer"


def make_documents(count=90):
    """Of every length up to a few rows."""
    edges = FIRST + np.cumsum([0, *(number % 45 for number in range(count))])
    return [[*range(start, stop), EOD] for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)]


DOCUMENTS = make_documents()
TOKENS = sorted(token for document in DOCUMENTS for token in document)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fim")
    write_shard(folder / "code", DOCUMENTS)
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2 w3"}]
    for name, record in (
        ("text", {"text": "w4 w5 w6 w7 w8 w9", "score": [1] * 7}),
        ("chat", {"messages": turns}),
        ("pairs", {"prompt": turns[:1], "chosen": turns[1:], "rejected": [turns[1] | {"content": "w5"}]}),
    ):
        (folder / f"{name}.jsonl").write_text((json.dumps(record) + "\n") * 8)
    return folder


@pytest.fixture(autouse=True)
def in_folder(files, monkeypatch):
    monkeypatch.chdir(files)


def configure(*overrides, fim=f"rate:0.6,tokens:{MARKERS}"):
    sizes = ["cache_dir=cache", "packing.seq_len=16", "dataloader.global_batch_size=4", "dataloader.device=cpu"]
    return compose([*sizes, *[f"+data.fim={{{fim}}}"] * bool(fim), *overrides])


def samples_in(batch):
    for row, positions in zip(rows_of(batch), batch["position_ids"].tolist(), strict=True):
        starts = [at for at in range(len(row)) if not positions[at]]
        yield from (list(row[start:stop]) for start, stop in zip(starts, [*starts[1:], len(row)], strict=False))


def run(cfg, state=None, most=None, ranks=1):
    """Each step's samples to the end of the epoch, and the last rank's loader."""
    by_rank = []
    for rank in range(ranks):
        with hp.build_dataloader(cfg, dp_rank=rank, dp_size=ranks) as loader:
            if state is not None:
                loader.load_state_dict(state)
            steps = islice(loader.steps(), most)
            by_rank.append([[sample for batch in step for sample in samples_in(batch)] for step in steps])
    return [sorted(sample for part in parts for sample in part) for parts in zip(*by_rank, strict=True)], loader


def restore(sample):
    """The span that a sample was made from. It must have all three markers or none."""
    if not {PREFIX, MIDDLE, SUFFIX} & {*sample}:
        return sample
    end = sample[-1:] if sample[-1] == EOD else []
    suffix, middle = sample.index(SUFFIX), sample.index(MIDDLE)
    assert sample[0] == PREFIX and suffix < middle
    return sample[1:suffix] + sample[middle + 1 : len(sample) - len(end)] + sample[suffix + 1 : middle] + end


def check_whole(steps):
    samples = [sample for step in steps for sample in step]
    spans = list(map(restore, samples))
    assert sorted(token for span in spans for token in span) == TOKENS
    for span in spans:
        words = span[: len(span) - (span[-1] == EOD)]
        assert EOD not in words and (np.diff(words) == 1).all()
    return samples


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("indexed", []),
        ("indexed", ["packing.strategy=concat"]),
        ("stream", ["packing.strategy=concat", "dataloader.sampler_type=single"]),
        *(
            pytest.param(data, [option], marks=pytest.mark.exhaustive)
            for data in DATA
            for option in (
                "packing.strategy=greedy",
                "packing.strategy=none",
                "packing.balance=lockstep",
                "packing.balance=window",
                "packing.pad_multiple=4",
                "dataloader.num_workers=1",
                "dataloader.provenance=true",
            )
        ),
    ],
)
def test_each_piece_is_rearranged_whole_through_changes_of_row_length_and_ranks(data, options):
    cfg = configure(*DATA[data], *options, "phases=[{start:500,seq_len:8},{start:1200,seq_len:32}]")
    steps, loader = run(cfg)
    samples, stats = check_whole(steps), loader.stats
    assert stats.tokens == stats.tokens_read == loader.tokens_seen["data"] == sum(map(len, samples))
    assert stats.targets == stats.tokens - len(samples) and not stats.dropped_tokens
    head, loader = run(cfg, most=12, ranks=2)
    assert head + run(cfg, loader.state_dict())[0] == steps


def test_the_rates_are_met_and_each_pass_chooses_and_cuts_anew_alike_on_both_routes():
    def passes(*data, fim=f"rate:0.6,spm_rate:0.25,tokens:{MARKERS}"):
        cfg = configure(*data, "packing.seq_len=48", fim=fim)
        first, loader = run(cfg)
        return [{tuple(each) for each in check_whole(own)} for own in (first, run(cfg, loader.state_dict())[0])]

    first, second = passes(*DATA["indexed"])
    moved = [sample for sample in (*first, *second) if sample[0] == PREFIX and len(sample) > 12]
    assert 0.5 < len(moved) / 144 < 0.7 and len({*moved}) > 0.95 * len(moved)
    assert 0.15 < np.mean([sample[1] == SUFFIX for sample in moved]) < 0.45
    assert passes("data=text", "data.path=code.jsonl", "data.cache=false") == [first, second]
    in_spm = passes(*DATA["indexed"], fim=f"rate:1,spm_rate:1,tokens:{MARKERS}")[0]
    assert all(sample[:2] == (PREFIX, SUFFIX) for sample in in_spm)


@pytest.mark.parametrize("data", DATA)
def test_origins_name_the_document_of_each_rearranged_piece(data):
    with hp.build_dataloader(configure(*DATA[data], "dataloader.provenance=true")) as loader:
        pairs = [pair for batch in loader for pair in zip(samples_in(batch), loader.origins(batch), strict=True)]
    assert any(PREFIX in sample for sample, _ in pairs)
    assert all({*restore(sample)} <= {*DOCUMENTS[origin.record - 1]} for sample, origin in pairs)


def test_markers_may_lie_above_the_largest_id_of_records_that_came_with_no_tokenizer():
    steps, loader = run(configure("data=text", "data.path=code.jsonl"))
    assert check_whole(steps) and loader.source.vocab_size == SUFFIX + 1


def test_it_may_begin_and_end_on_resume():
    steps, state = [], None
    for fim, most in ((None, 6), (f"rate:1,tokens:{MARKERS}", 6), (None, None)):
        more, loader = run(configure(*DATA["indexed"], fim=fim), state, most)
        assert {sample[0] == PREFIX for step in more for sample in step} == {bool(fim)}
        steps, state = steps + more, loader.state_dict()
    check_whole(steps)


def test_a_document_that_fits_only_without_its_markers_is_split_and_not_dropped():
    steps, _ = run(configure(*DATA["indexed"], "packing.oversized=drop", fim=f"rate:1,tokens:{MARKERS}"))
    kept = sorted(token for step in steps for sample in step for token in restore(sample))
    assert kept == sorted(token for document in DOCUMENTS if len(document) <= 16 for token in document)


def test_names_go_by_the_tokenizer_and_a_blend_rearranges_one_source_and_none_of_its_validation():
    text = "{type:text,path:text.jsonl,split:[3,1],fim:{rate:1,spm_rate:0,tokens:[w30,w31,w32]}}"
    cfg = configure("data=blend", f"+data.sources={{a:{text},b:{{type:chat,path:chat.jsonl}}}}", TOKENIZER, fim=None)
    with hp.build_dataloader(cfg) as loader, hp.build_dataloader(cfg, "valid") as valid:
        batches, plain = list(loader), next(samples_in(next(iter(valid))))
    samples = [sample for batch in batches for sample in samples_in(batch)]
    markers = list(loader.source.opened["a"].fim[2:5])
    moved = [sample for sample in samples if markers[0] in sample]
    assert len(moved) == 6 and all(sample[-1] == plain[-1] for sample in moved)
    assert all(Counter(sample) == Counter(plain + markers) for sample in moved)
    assert sum(int((batch["labels"] >= 0).sum()) for batch in batches) == loader.stats.targets
    assert loader.stats.to_dict()["sources"]["a"]["passes"] == 1


@pytest.mark.slow
def test_inspect_locate_plan_and_verify_name_the_documents_own_tokens(tmp_path):
    def task(name, *overrides):
        cfg = configure(*DATA["indexed"], f"task={name}", *overrides, fim=f"rate:1,tokens:{MARKERS}")
        return run_job(cfg, tmp_path / name)

    steps, loader = run(configure(*DATA["indexed"], fim=f"rate:1,tokens:{MARKERS}"))
    shown = task("inspect", "task.step=3")
    samples = [sample for row in shown["rows"] for sample in row["samples"]]
    spans = sorted(DOCUMENTS[each["record"] - 1][each["start"] : each["stop"]] for each in samples)
    assert spans == sorted(map(restore, steps[2])) and not shown["notes"][1:]
    assert sum(row["tokens"] for row in shown["rows"]) == shown["tokens"] == sum(map(len, steps[2]))
    found = task("locate", "task.file=code.bin", "task.record=30")["pieces"]
    assert sorted((piece["start"], piece["stop"]) for piece in found) == [(0, 13), (13, 26), (26, 30)]
    assert task("plan", "task.report=false")["tokens"] == loader.stats.tokens
    assert task("verify")["fit"]


@pytest.mark.parametrize(
    ("overrides", "fim", "message"),
    [
        (["data=chat", "data.path=chat.jsonl", TOKENIZER], "tokens:[5,6,7]", "this has chats"),
        (["data=stream", "data.kind=chat", "data.path=chat.jsonl", TOKENIZER], "tokens:[5,6,7]", "this has chats"),
        (["data=preference", "data.path=pairs.jsonl", TOKENIZER], "tokens:[5,6,7]", "this has pairs"),
        pytest.param(["data=omni"], "tokens:[5,6,7]", "this has media", marks=pytest.mark.exhaustive),
        (["data=gpt", "data.path=code", "data.eod_id=1"], "tokens:[5,6,7]", "data=gpt gives windows"),
        (["data=text", "data.path=text.jsonl", TOKENIZER, "+fields.score=token"], "tokens:[5,6,7]", "also have score"),
        (["data=blend"], "tokens:[5,6,7]", "data.sources.NAME.fim"),
        ([*DATA["indexed"], "packing.share_prefixes=true"], "tokens:[5,6,7]", "share_prefixes"),
        ([*DATA["indexed"], "phases=[{start:9,seq_len:3}]"], "tokens:[5,6,7]", "a seq_len of 3"),
        (DATA["indexed"], "tokens:[a,b,c]", "no tokenizer is known"),
        ([*DATA["indexed"], TOKENIZER], "tokens:[w1,w2,nope]", "nope, which is no token"),
        ([*DATA["indexed"], TOKENIZER], f"tokens:{MARKERS}", "the vocabulary has"),
        (DATA["indexed"], "tokens:[5,5,7]", "three different"),
        (DATA["indexed"], "rate:2,tokens:[5,6,7]", "at most 1"),
        (DATA["indexed"], "rte:1", "Did you mean rate"),
    ],
)
def test_it_is_refused_by_name_where_it_has_no_meaning(overrides, fim, message):
    with pytest.raises(ConfigError, match=message):
        hp.build_dataloader(configure(*overrides, fim=fim))


def test_the_compiled_rearrangement_equals_its_source_and_leaves_both_ends_in_place():
    tokens, offsets, ids = np.array([8, 10, 11, 12, 13, 9, 20]), np.array([0, 6, 7]), np.array([[1, 2, 3, 8, 9]] * 2)
    for function in (_move_middles, _move_middles.py_func):
        function(
            tokens, offsets, np.array([True, False]), np.array([[0.3, 0], [0.7, 0]]), ids, out := np.empty(10, int)
        )
        assert out.tolist() == [8, 1, 10, 3, 13, 2, 11, 12, 9, 20]
