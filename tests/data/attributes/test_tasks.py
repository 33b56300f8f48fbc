"""Attributes from the command line: preparing them, planning with them, and training on a store's."""

import pytest

import hyper_parallel as hp
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.tasks.plan.table import one_line
from tests.corpus import take_steps, tokens_of
from tests.data.attributes.corpora import config, length, quality, record, write_corpus, write_rows
from tests.object_store import store as store

pytest.importorskip("duckdb")

GOOD = [n for n in range(100) if quality(n) > 0.5]
SMALL = ("packing.seq_len=16", "dataloader.global_batch_size=4")


def tokens(numbers):
    return sorted(n + 1 for n in numbers for _ in range(length(n)))


@pytest.mark.parametrize("report", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_plan_shows_what_each_where_keeps(tmp_path, capsys, report):
    write_corpus(tmp_path, make=lambda n: record(n) | {"odd": n % 2 == 1 or None})
    cfg = hp.compose_config(["data=blend", "task=plan", f"task.report={report}", f"cache_dir={tmp_path}/cache", *SMALL])
    pairs = {"type": "indexed", "path": f"{tmp_path}/pairs", "attributes": f"{tmp_path}/scores/*.parquet"}
    cfg.data.sources = {
        "web": pairs | {"where": "quality > 0.5 or '<b>' = ''", "repeats": 2},
        "raw": {"type": "stream", "path": f"{tmp_path}/jsonl", "where": "odd"},
    }
    cfg.phases = [{"start": 200, "where": {"web": "odd"}}]
    summary = run_job(cfg, tmp_path / "plan")
    raw, web, later = summary["selections"]
    assert [web[name] for name in ("documents", "all_documents", "pass_documents")] == [49, 100, 98]
    assert [web[name] for name in ("tokens", "pass_tokens")] == [len(tokens(GOOD)), len(tokens(GOOD * 2))]
    assert (later["documents"], later["nulls"], raw["documents"] * 2) == (50, 50, raw["all_documents"])
    shown = " ".join(capsys.readouterr().out.split())
    assert f"49 49.0% {web['tokens']}" in shown and "web from token 200 leaves out 50 documents" in shown
    assert f"web keeps 49 documents (49.0%) and {web['tokens']} tokens" in one_line(summary)
    assert not report or "web: quality &gt; 0.5 or &#39;&lt;b&gt;" in (tmp_path / "plan/plan.html").read_text()


@pytest.mark.exhaustive
def test_kept_columns_choose_the_documents_of_a_prepared_folder(tmp_path):
    write_corpus(tmp_path)
    prepare = "task=prepare", f"task.output={tmp_path}/out", "task.keep_columns=[quality]", "task.workers=1"
    run_job(config(tmp_path, "cached", *prepare), tmp_path / "job")
    cfg = config(tmp_path, "pairs", *SMALL, path=f"{tmp_path}/out", attributes=None, where="quality > 0.5")
    with hp.build_dataloader(cfg) as loader:
        assert tokens_of(take_steps(loader)) == tokens(GOOD)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tokens_and_attributes_may_lie_in_a_store(tmp_path, store):
    write_rows(write_corpus(tmp_path / "local") / "tags" / "all.jsonl.gz", [{"even": n % 2 == 0} for n in range(100)])
    url, output = store.upload(tmp_path / "local"), store.url()
    prepare = "task=prepare", f"task.output={output}", "task.keep_columns=[quality]", "task.workers=1"
    run_job(config(tmp_path, "cached", *prepare, *store.overrides, path=f"{url}/parquet"), tmp_path / "job")
    for path, attributes in ((f"{url}/pairs", [f"{url}/scores", f"{url}/tags"]), (output, f"{url}/tags/*.gz")):
        options = {"path": path, "attributes": attributes, "where": "quality > 0.5 and even"}
        with hp.build_dataloader(config(tmp_path, "pairs", *SMALL, *store.overrides, **options)) as loader:
            assert tokens_of(take_steps(loader)) == tokens(n for n in GOOD if n % 2 == 0)


@pytest.mark.parametrize(
    ("where", "attributes", "fault"),
    [("quality > 0.5", "scores", None), ("qualty > 0", "scores", "qualty"), ("n > 0", "scores/s0.parquet", "s1")],
)
def test_verify_finds_a_where_that_training_would_refuse(tmp_path, where, attributes, fault):
    options = {"where": where, "attributes": f"{write_corpus(tmp_path)}/{attributes}"}
    summary = run_job(config(tmp_path, "pairs", "task=verify", **options), tmp_path / "job")
    assert summary["fit"] == (fault is None) and (fault or "") in str(summary["findings"])


def test_sources_that_are_given_as_datasets_need_only_their_rules(tmp_path):
    cfg = hp.compose_config(["data=blend", f"cache_dir={tmp_path}", *SMALL])
    cfg.data.sources = {"a": {"where": "quality > 0.5"}, "b": {"repeats": 2}}
    given = {"a": list(map(record, range(100))), "b": list(map(record, range(100, 110)))}
    with hp.build_dataloader(cfg, dataset=given) as loader:
        assert tokens_of(take_steps(loader)) == tokens([*GOOD, *range(100, 110), *range(100, 110)])
