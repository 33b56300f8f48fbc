"""The tasks on pairs, turns, fields and shared prefixes."""

from itertools import islice

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.build import build_loop_loader
from tests.data.text.corpora import write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer
from tests.group_records import KINDS, group_records
from tests.tasks.configs import compose


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    byte_tokenizer().save_pretrained(folder / "tokenizer")

    def settings(kind, *more):
        name, *options = KINDS[kind]
        if not (path := folder / f"{kind}.jsonl").exists():
            write_lines(path, group_records(kind))
        options += [f"data={name}", f"data.path={path}", f"tokenizer.name={folder}/tokenizer", f"cache_dir={folder}"]
        options += ["data.model_assets.chat_template=chatml", "+fields.number=sample"]
        return [*options, "dataloader.global_batch_size=2", "packing.oversized=cut", *more]

    return settings


# At this length some groups are cut or dropped, and others fit only when they share.
@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(("kind", "seq_len"), [("pairs", 80), ("turns", 100)])
def test_plan_and_verify_count_what_the_loader_delivers(tmp_path, settings, kind, seq_len, share, capsys):
    options = settings(kind, f"packing.seq_len={seq_len}", f"packing.share_prefixes={share}")
    with hp.build_dataloader(hp.compose_config(options)) as loader:
        targets = sum(len(loader.get_batch(batch)[1]["number"]) for batch in loader)
        stats, foreseen = loader.stats, loader.schedule.truncation.found[None]
    assert stats.truncated_samples and bool(stats.shared_tokens) == share
    assert (foreseen.cut, foreseen.dropped) == (stats.truncated_samples, stats.dropped_samples)
    plan = run_job(compose([*options, "task=plan", "task.report=false"]), tmp_path / "plan")
    assert (plan["targets"], plan["shared_tokens"]) == (targets, stats.shared_tokens)
    assert ("Shared tokens" in capsys.readouterr().out) == share
    verified = run_job(compose([*options, "task=verify"]), tmp_path / "verify")
    found = {each["kind"]: each["count"] for each in verified["findings"]}
    assert (verified["targets"], found["truncated"]) == (targets, stats.truncated_samples)


@pytest.mark.parametrize("more", [[], ["packing.share_prefixes=null", "data.cache=false"]], ids=str)
def test_inspect_shows_each_side_of_a_pair_with_its_fields(tmp_path, settings, more, capsys):
    options = settings("pairs", "packing.seq_len=256", "packing.share_prefixes=false", *more)
    with build_loop_loader(hp.compose_config(options)) as loader:
        batches = list(islice(loader, 2))
    summary = run_job(compose([*options, "task=inspect"]), tmp_path)
    for row, batch in zip(summary["rows"], batches, strict=True):
        samples = row["samples"]
        assert [each["part"] for each in samples] == ["chosen", "rejected"] * len(batch["pairs"])
        assert all(each["fields"] == {"number": str(each["record"])} for each in samples)
        assert sum(each["targets"] for each in samples) == len(batch["fields.number"])
        assert row["padding"] == 256 - batch["packing_length"].item() and ("shared" in row) == bool(more)
    printed = capsys.readouterr().out
    assert "⟦High" in printed and "⟦No" in printed and "pack_fn" not in printed


def test_a_past_run_is_inspected_with_its_fields(tmp_path, settings):
    options = settings("pairs", "packing.seq_len=256")
    run_job(compose([*options, "model=none", "train.max_steps=1"]), tmp_path / "run")
    cache = [each for each in options if each.startswith("cache_dir=")]
    past = run_job(compose(["task=inspect", f"task.run={tmp_path}/run", *cache]), tmp_path / "look")
    samples = past["rows"][0]["samples"]
    assert samples and all(each["fields"] == {"number": str(each["record"])} for each in samples)


@pytest.mark.parametrize("more", [[], ["packing.share_prefixes=true"]], ids=str)
def test_lockstep_keeps_each_steps_pairs_whole_with_their_fields(settings, more):
    def steps(balance):
        options = settings("pairs", "packing.seq_len=400", "dataloader.global_batch_size=4", *more)
        cfg, found = compose([*options, f"packing.balance={balance}", "packing.attention_ratio=16"]), {}
        for rank in range(2):
            with hp.build_dataloader(cfg, dp_rank=rank, dp_size=2) as loader:
                for number, batch in enumerate(loader):
                    inputs = loader.get_batch(batch)[1]
                    counts = int(inputs["num_items_in_batch"]), int(inputs["num_pairs_in_batch"])
                    assert batch["input_ids"].shape == (1, 400)
                    for pair in inputs["pairs"].tolist():
                        sides = [inputs["number"][inputs["target_sample"] == side].tolist() for side in pair]
                        found[sides[0][0]] = number // 2, sides, counts
        return found, loader.stats.lockstep_idle_cost

    (expected, before), (found, after) = steps("step"), steps("lockstep")
    assert found == expected and len(found) == 24
    assert after <= before if more else after < before


def test_verify_names_equal_pairs_and_misshapen_fields(tmp_path, settings):
    records = group_records("pairs", 4)
    records += [records[0] | {"rejected": records[0]["chosen"]}, records[0] | {"number": [1, 2]}]
    path = write_lines(tmp_path / "a.jsonl", records)
    summary = run_job(compose(settings("pairs", f"data.path={path}", "task=verify")), tmp_path / "run")
    found = {each["kind"]: each for each in summary["findings"]}
    assert "line 6 of" in found["bad_record"]["examples"][0] and "line 5 of" in found["no_target"]["examples"][0]
    assert "the same in 1 record" in found["misread"]["detail"]


@pytest.mark.parametrize(("kind", "message"), [("fields", "fields.number"), ("pairs", "groups")])
def test_prepare_refuses_what_it_cannot_store(tmp_path, settings, kind, message):
    options = [each for each in settings(kind) if kind == "fields" or not each.startswith("+fields")]
    with pytest.raises(ConfigError, match=f"cannot hold {message}"):
        run_job(compose([*options, "task=prepare", f"task.output={tmp_path}/out"]), tmp_path)
