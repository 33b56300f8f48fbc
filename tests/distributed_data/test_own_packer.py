import json

import numpy as np
import pytest

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from tests.corpus import Measured, Unmeasured, join_ranks, some_lengths, take_steps, tokens_of

LENGTHS = some_lengths(90, longest=5)


def planner_with(packer, **options):
    class Own(Planner):
        def assign_rows(self, lengths, room):
            return packer(lengths, room)

    return Own(**{"seq_len": 16, "window": 30, "attention_ratio": 1, **options})


def in_twos(lengths, room, most=2):
    rows, row, held = [], 0, []
    for length in lengths:
        if len(held) == most or sum(held) + length > room:
            row, held = row + 10, []  # the rows' numbers may have gaps
        held.append(length)
        rows.append(row)
    return rows


def loader_of(dataset, planner, **options):
    constructor = build_constructor(FieldPacker(), RowCollator(), seq_len=planner.seq_len, dataset=dataset)
    parts = {"planner": planner, "sampler": Sampler("single"), "constructor": constructor}
    return PackingDataLoader(dataset, global_batch_size=6, **parts, **options)


def run(kind, ranks=1, state=None, most=None, packer=in_twos, phases=(), **options):
    by_rank = []
    for rank in range(ranks):
        planner = planner_with(packer, **options)
        with loader_of(kind(LENGTHS), planner, dp_rank=rank, dp_size=ranks, phases=phases) as loader:
            if state:
                loader.load_state_dict(state)
            by_rank.append(take_steps(loader, most))
            saved = json.loads(json.dumps(loader.state_dict()))
    return join_ranks(by_rank), saved


@pytest.mark.parametrize("balance", ["step", "lockstep"])
@pytest.mark.parametrize("kind", [Measured, Unmeasured])
def test_its_rows_are_delivered_on_both_routes_and_after_a_resume(kind, balance):
    whole, _ = run(kind, balance=balance)
    edges = np.cumsum([0, *LENGTHS])
    pairs = [tuple(range(edges[first], edges[first + 2])) for first in range(0, 90, 2)]
    assert sorted(row for step in whole for row in step if row) == pairs
    begun, state = run(kind, ranks=2, most=3, balance=balance)
    assert begun + run(kind, ranks=3, state=state, balance=balance)[0] == whole


def test_a_phase_gives_it_the_new_room():
    steps, _ = run(Measured, phases=[{"start": 60, "seq_len": 5}])
    assert tokens_of(steps) == list(range(sum(LENGTHS)))
    assert max(map(len, steps[0])) > 5 == max(len(row) for step in steps[3:] for row in step)


def test_a_state_refuses_a_packer_that_has_changed_under_its_name():
    with pytest.raises(StateError, match="assign_rows"):
        run(Measured, state=run(Measured, most=1)[1], packer=lambda lengths, room: in_twos(lengths, room, most=3))


@pytest.mark.parametrize(
    ("packer", "message"),
    [
        (lambda lengths, room: np.zeros_like(lengths), "tokens in a row that has room for"),
        (lambda lengths, room: np.arange(len(lengths) - 1), "must give .* integers"),
        (lambda lengths, room: np.arange(len(lengths)) / 1, "float64"),
    ],
)
def test_a_wrong_answer_is_refused(packer, message):
    with pytest.raises(ConfigError, match=message):
        run(Measured, packer=packer)


@pytest.mark.parametrize(
    "option", [{"strategy": "concat"}, {"strategy": "none"}, {"share_prefixes": True}, {"max_patches": 8}]
)
def test_options_that_would_pass_it_by_are_refused(option):
    with pytest.raises(ConfigError, match="assign_rows does not go with"):
        planner_with(in_twos, **option)
