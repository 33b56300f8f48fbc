"""Groups, fields and shared prefixes through the loader."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.errors import ConfigError, DataError, StateError
from hyper_parallel.data.groups import join_group
from hyper_parallel.data.map_style import DatasetWithoutLengths
from hyper_parallel.data.metadata import SampleTable, measure_sample
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.modeling.segments import unshared
from tests.ranks import run_ranks

FIELDS = {"number": "sample", "echo": "token"}


class Stored(MeasuredDataset):
    def __init__(self, samples):
        self.samples, self.table = samples, SampleTable.of(list(map(measure_sample, samples)))

    def __len__(self):
        return len(self.samples)

    def metadata(self, indices):
        return self.table.metadata(indices)

    def count_targets(self, indices, starts, stops):
        return self.table.count_targets(indices, starts, stops)

    def fit_rows(self, limits):
        self.cut = limits.fields.cut

    def read(self, indices, starts, stops):
        return [self.cut(self.samples[index], *span) for index, *span in zip(indices, starts, stops, strict=True)]

    def fingerprint(self):
        return "stored"


def pair(number, prompt, chosen, rejected):
    """All begin with the same six ids. Every other id is used once, and `echo` repeats the ids."""
    ids = iter(range(100 * (number + 1), 100 * (number + 2)))
    stem = [*range(1, 7), *(next(ids) for _ in range(prompt))]
    sides = [[next(ids) for _ in range(length)] for length in (chosen, rejected)]
    group = join_group(
        [{"input_ids": stem + side, "labels": [-100] * len(stem) + side} for side in sides], is_pair=True
    )
    return group | {"number": number, "echo": group["input_ids"]}


def some_pairs(count=30):
    return [
        pair(number, *sizes)
        for number, sizes in enumerate(np.random.default_rng(0).integers(1, 12, (count, 3)).tolist())
    ]


def open_loader(kind, samples, share=False, seq_len=40, packing=(), pairs=True, get_batch=None, **options):
    dataset = kind(samples)
    dataset.has_pairs = dataset.has_groups = pairs
    parts = {"seq_len": seq_len, "share_prefixes": share}
    return PackingDataLoader(
        dataset,
        planner=Planner(window=12, **parts, **{"oversized": "cut", **dict(packing)}),
        sampler=Sampler("cyclic"),
        constructor=build_constructor(FieldPacker(), RowCollator(), dataset=dataset, fields=FIELDS, **parts),
        get_batch=get_batch or GetBatch(),
        **{"global_batch_size": 4, **options},
    )


def targets_of(model_inputs, loss_inputs):
    """Each target, with the token before it."""
    if "prefix_parents" in model_inputs:
        model_inputs, labels = unshared(model_inputs, loss_inputs)
    else:
        labels = loss_inputs["shift_labels"]
    return model_inputs["input_ids"][labels != -100], labels[labels != -100]


def steps_of(loader, most=None):
    """For each step, its pairs' numbers with their sides' targets, and the counts that it gave for the whole step."""
    steps = []
    for _, step in zip(range(most or 99), loader.steps(), strict=False):
        found, counts = {}, set()
        for batch in step:
            model_inputs, loss_inputs = loader.get_batch(batch)
            _, targets = targets_of(model_inputs, loss_inputs)
            assert loss_inputs["echo"].equal(targets) and model_inputs["input_ids"].shape[1] == 40
            for sides in loss_inputs["pairs"].tolist():
                masks = [loss_inputs["target_sample"] == side for side in sides]
                (number,) = set(loss_inputs["number"][masks[0] | masks[1]].tolist())
                found[number] = [targets[mask].tolist() for mask in masks]
            counts.add((int(loss_inputs["num_pairs_in_batch"]), int(loss_inputs["num_items_in_batch"])))
        steps.append((found, *counts))
    return steps


def joined(by_rank):
    steps = []
    for step in zip(*by_rank, strict=True):
        found = {number: sides for own, _ in step for number, sides in own.items()}
        assert {counts for _, counts in step} == {
            (len(found), sum(len(side) for each in found.values() for side in each))
        }
        steps.append(found)
    return steps


@settings(max_examples=12)
@given(st.lists(st.tuples(*[st.integers(1, 30)] * 3), min_size=8, max_size=30), st.booleans())
def test_a_pair_is_kept_cut_or_dropped_whole_and_alike_on_any_route_and_ranks(sizes, share):
    samples = [pair(number, *each) for number, each in enumerate([(2, 3, 4), *sizes])]
    options = {"share": share}
    steps = joined([steps_of(loader := open_loader(Stored, samples, **options))])
    for kind in (Stored, DatasetWithoutLengths):
        ranks = [
            open_loader(kind, samples, dp_rank=rank, dp_size=2, micro_batch_size=2, **options) for rank in range(2)
        ]
        assert joined(map(steps_of, ranks)) == steps

    found, kept = {number: sides for step in steps for number, sides in step.items()}, 0
    assert sum(map(len, steps)) == len(found) == len(samples) - loader.stats.dropped_samples
    for number, (prompt, *answers) in enumerate([(2, 3, 4), *sizes]):
        stem = (6 + prompt) * (1 if share else 2)
        fitting = [cap for cap in range(1, 31) if stem + sum(min(length, cap) for length in answers) <= 40]
        assert list(map(len, found.get(number, []))) == [min(length, fitting[-1]) for length in answers if fitting]
        kept += sum(6 + prompt + len(side) for side in found.get(number, []))
    stats = loader.stats
    assert stats.tokens == kept == stats.tokens_read - stats.dropped_tokens and not stats.oversized_samples
    assert stats.tokens - stats.shared_tokens + stats.padding == 40 * stats.rows


@pytest.mark.parametrize("kind", [Stored, DatasetWithoutLengths])
def test_sharing_takes_fewer_rows_resumes_exactly_and_is_part_of_the_state(kind):
    steps = steps_of(whole := open_loader(kind, some_pairs(), share=True))
    plain = open_loader(kind, some_pairs())
    assert len(steps) < len(steps_of(plain)) and plain.stats.dropped_tokens > whole.stats.dropped_tokens == 0
    first, second = (open_loader(kind, some_pairs(), share=True) for _ in range(2))
    steps_of(first, 2)
    second.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    assert steps_of(second) == steps[2:]
    with pytest.raises(StateError, match=r"packing\.share_prefixes"):
        plain.load_state_dict(state)


def _exchanged():
    with open_loader(DatasetWithoutLengths, some_pairs(), share=True) as loader:
        return steps_of(loader)


@pytest.mark.slow
def test_real_ranks_agree_on_what_is_shared_though_each_reads_a_part():
    assert joined(run_ranks(2, _exchanged)) == joined([steps_of(open_loader(Stored, some_pairs(), share=True))])


@pytest.mark.parametrize("share", [False, True])
def test_each_side_of_a_pair_has_its_records_origin(share):
    loader = open_loader(Stored, some_pairs(), share=share, provenance=True)
    for batch in loader:
        _, loss_inputs = loader.get_batch(batch)
        records = np.array([origin.record for origin in loader.origins(batch)], int)
        assert (records[loss_inputs["target_sample"].numpy()] - 1).tolist() == loss_inputs["number"].tolist()


@pytest.mark.parametrize("kind", [Stored, DatasetWithoutLengths])
@pytest.mark.parametrize(
    ("share", "slices"),
    [
        (True, [{}]),
        *(
            (
                False,
                [
                    {"cp_rank": rank, "cp_size": 2, "cp_layout": layout, "flatten": layout == "zigzag"}
                    for rank in range(2)
                ],
            )
            for layout in ("zigzag", "per_document", "per_sample")
        ),
    ],
)
def test_fields_stay_with_their_targets_through_splits_and_context_slices(kind, share, slices):
    samples = [
        {"input_ids": (ids := np.arange(100 * n, 100 * n + 9 * n)), "echo": ids.tolist(), "number": n}
        for n in range(1, 9)
    ]
    seen = []
    for options in slices:
        loader = open_loader(kind, samples, share, pairs=False, get_batch=GetBatch(**options), micro_batch_size=2)
        for model_inputs, loss_inputs in map(loader.get_batch, loader):
            before, targets = targets_of(model_inputs, loss_inputs)
            assert loss_inputs["echo"].equal(targets) and loss_inputs["number"].equal(targets // 100)
            assert targets.equal(before + 1) and len(loss_inputs["target_sample"]) == len(targets)
            seen += targets.tolist()
    assert len(seen) == len(set(seen)) == loader.stats.targets


def test_the_sides_of_pairs_keep_their_targets_when_each_goes_to_a_context_rank_of_its_own():
    loader = open_loader(Stored, some_pairs(), micro_batch_size=2)
    for batch in loader:
        _, whole = GetBatch()(batch)
        parts = [GetBatch(cp_rank=rank, cp_size=3, cp_layout="per_sample")(batch)[1] for rank in range(3)]
        assert all(part["pairs"].equal(whole["pairs"]) for part in parts)
        assert sorted(row for part in parts for row in _by_target(part)) == sorted(_by_target(whole))


def _by_target(loss_inputs):
    columns = loss_inputs["shift_labels"][loss_inputs["loss_mask"]], loss_inputs["target_sample"], loss_inputs["number"]
    return zip(*(column.tolist() for column in columns), strict=True)


def test_a_pair_that_is_too_long_can_be_an_error():
    with pytest.raises(DataError, match=r"seq_len=40 is shorter than record 1"):
        list(open_loader(Stored, [pair(0, 9, 20, 20)], share=True, packing={"oversized": "error"}))


@pytest.mark.parametrize("packing", [{"strategy": "concat"}, {"oversized": "split"}])
def test_what_would_part_a_pair_is_refused(packing):
    with pytest.raises(ConfigError, match="would part a pair"):
        open_loader(Stored, some_pairs(), packing=packing)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("packing=concat", "packing=concat"),
        ("parallel.cp=2", r"parallel\.cp"),
        ("dataloader.get_batch.flatten=true", "flatten"),
        ("dataloader.pack_fn=null", r"built-in dataloader\.pack_fn"),
    ],
)
def test_what_cannot_go_with_shared_prefixes_is_refused_by_name(other, message):
    with pytest.raises(ConfigError, match=f"share_prefixes=true.*{message}"):
        cfg = hp.compose_config(["data=dummy", "packing.share_prefixes=true", other])
        hp.build_dataloader(cfg, dp_rank=0, dp_size=1, cp_rank=0)
