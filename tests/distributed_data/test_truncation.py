import pytest

import hyper_parallel as hp
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.tasks.cli import run_job
from tests.data.text.corpora import write_lines
from tests.tasks.configs import compose


def record(length, prompt):
    return {"input_ids": [5] * length, "labels": [-100] * prompt + [5] * (length - prompt)}


# At 16 tokens a row, one is cut by 4 and one has no target left: 44 of 140 tokens.
RECORDS = [record(20, 1), record(40, 30), *[record(10, 1)] * 8]
WARNING = (
    "cuts 1 (10.0%) and drops 1 (10.0%), so that 31.4% of the tokens are never trained on. packing.seq_len=40 would"
)


@pytest.fixture
def options(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", RECORDS)
    shape = ["packing.seq_len=16", "packing.oversized=cut", "dataloader.global_batch_size=8"]
    return [f"data.path={path}", f"cache_dir={tmp_path}/cache", *shape]


@pytest.mark.parametrize("route", [["data=chat"], ["data=chat", "data.cache=false"], ["data=stream"]], ids=str)
def test_a_loss_is_foreseen_once_and_is_what_happens(options, logged, route):
    with hp.build_dataloader(hp.compose_config([*route, *options])) as loader:
        assert sum(WARNING in message for message in logged) == 1
        list(loader)
    assert sum("never trained on" in message for message in logged) == 1
    assert (loader.stats.dropped_tokens, loader.stats.tokens_read) == (44, 140)


def test_a_blend_names_the_source(options, logged):
    path = options.pop(0).partition("=")[2]
    hp.build_dataloader(hp.compose_config(["data=blend", f"+data.sources.talk={{type:chat,path:{path}}}", *options]))
    assert sum(message.startswith("Source talk: ") and WARNING in message for message in logged) == 1


def test_a_dataset_that_is_measured_as_it_is_read_is_judged_by_its_first_window(logged):
    with PackingDataLoader(RECORDS, planner=Planner(seq_len=16, oversized="cut"), global_batch_size=2) as loader:
        list(loader), list(loader)
    assert len(logged) == 1 and WARNING in logged[0]


def test_split_text_and_a_loss_of_under_a_hundredth_are_no_cause_to_warn(logged):
    for records in ([{"input_ids": [5] * 99}], [record(17, 1), *[record(10, 1)] * 100]):
        with PackingDataLoader(records, planner=Planner(seq_len=16, oversized="cut"), global_batch_size=2) as loader:
            list(loader)
    assert logged == []


def test_plan_and_inspect_show_the_loss(options, tmp_path):
    plan = run_job(compose(["task=plan", "task.report=false", "data=chat", *options]), tmp_path / "plan")
    inspected = run_job(
        compose(["task=inspect", "data=chat", *options, "dataloader.global_batch_size=9"]), tmp_path / "inspect"
    )
    assert WARNING in plan["notes"][0] and WARNING in inspected["notes"][0]
    assert "4 more tokens cut off and dropped" in (tmp_path / "inspect/inspect.html").read_text()
