"""Whether a resumed run is whole: each token left in a source's pass comes once, and none that had come comes again.

No order of rows is assumed, nor where an epoch of a repeating blend ends. `write_cases.py` explains a truth's keys.
"""

import math
from collections import Counter
from itertools import groupby, islice

from tests.stored.cases import deliveries, read_tokens, rows_in, tokens_in, write_tokens

# No case needs as many micro-batches. A run that does has lost tokens, or does not end.
MOST_DELIVERIES = 3000
SHOWN_RECORDS = 12


class Pass:
    """The current pass of one source, or of one rank's shard of it, and what has come since the resume."""

    def __init__(self, truth):
        self.truth, self.source = truth, truth["source"]
        self.delivered = read_tokens(self.source, truth["delivered"])
        self.to_come = read_tokens(self.source, truth.get("to_come", {}))
        self.whole = read_tokens(self.source, truth["whole"]) if "whole" in truth else self.delivered + self.to_come
        self.came = Counter()

    @property
    def is_finished(self):
        return not self.to_come - self.came

    def check(self, what, due, allowed, may_lose=0):
        """All of `due` has come, but for `may_lose` tokens, and nothing beyond `allowed`."""
        lost, repeated = due - self.came, self.came - allowed
        faults = [_describe("lost", lost)] * (lost.total() > may_lose)
        faults += [_describe("repeated, or not of this pass", repeated)] * bool(repeated)
        assert not faults, "\n".join([f"Source {self.source} is not whole {what}.", *faults])


def _describe(fault, tokens):
    records = [f"    record {record}, ids {ids}" for record, ids in write_tokens(tokens).items()]
    return "\n".join([f"  {tokens.total()} tokens of {len(records)} records were {fault}:", *records[:SHOWN_RECORDS]])


def times(tokens, factor):
    return +Counter({token: number * factor for token, number in tokens.items()})


def _follow(case, loaders, coming):
    """The passes, and an iterator that adds one step of `coming` to them at a time."""
    passes = [Pass(each) for each in case.truth["passes"]]
    # A token that no pass holds is charged to one of its source's.
    by_source = {each.source: each for each in passes}
    by_token = {token: each for each in passes for token in each.whole}

    def steps():
        for _, step in groupby(islice(coming, MOST_DELIVERIES), key=lambda delivery: delivery.step):
            for delivery in step:
                for token, number in tokens_in(loaders, delivery).items():
                    by_token.get(token, by_source[token.source]).came[token] += number
            yield

    return passes, steps()


def _follow_to_the_end(case, loaders, coming):
    passes, steps = _follow(case, loaders, coming)
    for _ in steps:
        pass
    return passes


def _check_gpt(case, loaders):
    rows = case.truth["rows"]
    assert [rows_in(each) for each in islice(deliveries(loaders), len(rows))] == rows, "These are not Megatron's rows."


def _check_endless(case, loaders):
    (current,) = _follow_to_the_end(case, loaders, islice(deliveries(loaders), 100))
    again = current.came & current.delivered
    assert current.came and not again, _describe("repeated", again)


def _check_epochs(case, loaders):
    """An epoch is one pass of each source. The epoch after the current one must be whole too."""
    epochs = groupby(deliveries(loaders), key=lambda delivery: delivery.epoch)
    for each in _follow_to_the_end(case, loaders, next(epochs)[1]):
        each.check("in the rest of its epoch", each.to_come, each.to_come, case.truth["may_lose"])
    if all(each.get("whole", True) for each in case.truth["passes"]):
        for each in _follow_to_the_end(case, loaders, next(epochs)[1]):
            each.check("in the next epoch", each.whole, each.whole, case.truth["may_lose"])


def _check_up_to_max_passes(case, loaders):
    """A run in which some sources have a cap. Those give what is left of it, and no more."""
    passes, steps = _follow(case, loaders, deliveries(loaders))
    capped = [each for each in passes if "further" in each.truth]
    # Beside a source with no cap the run never ends.
    for _ in islice(steps, 60):
        pass
    for each in capped:
        further = each.truth["further"]
        due = each.to_come + times(each.whole, math.floor(further)) if further >= 0 else Counter()
        each.check("up to its max_passes", due, each.to_come + times(each.whole, math.ceil(further)))
        # A part of a pass may be other records than it was, so its tokens differ a little.
        assert abs(each.came.total() - each.truth["total"]) <= each.whole.total() / 5, "max_passes does not hold."


def _check_current_passes(case, loaders):
    """Only the step that ends a source's pass may hold tokens of its next one."""
    passes, steps = _follow(case, loaders, deliveries(loaders))
    awaited = [each for each in passes if not each.truth.get("unfinished")]
    for _ in steps:
        awaited = [each for each in awaited if not each.is_finished]
        for each in awaited:
            if each.came - each.to_come:
                each.check("where its next pass begins", each.to_come, each.to_come)
        if not awaited:
            break
    for each in passes:
        if each in awaited or each.truth.get("unfinished"):
            each.check("in its current pass", each.to_come if each in awaited else Counter(), each.to_come)


def _check_totals(case, **changes):
    """Where passes are packed together, the run gets a cap after one step, so that it ends with whole passes."""
    with case.resume(**changes) as loaders:
        rest_of_step = islice(deliveries(loaders), loaders[0].micro_batches_per_step - case.state["micro_batch"])
        before = _follow_to_the_end(case, loaders, rest_of_step)
        state, most_seen = loaders[0].state_dict(), loaders[0].step * loaders[0].global_batch_size * loaders[0].seq_len
    caps = Counter()
    for each in before:
        seen = (case.truth["tokens_seen"] or {}).get(each.source, most_seen) + each.came.total()
        # A window of a tiny source holds several of its passes at once, and the cap must lie beyond them all.
        caps |= Counter({each.source: math.ceil(seen / each.whole.total()) + case.truth["epoch"] + 4})
    capped = [f"data.sources.{name}.max_passes={cap}" for name, cap in caps.items()]
    with case.resume(*capped, **changes, state=state) as loaders:
        passes = _follow_to_the_end(case, loaders, deliveries(loaders))
    for each, earlier in zip(passes, before, strict=True):
        each.came += earlier.came
        further = max(0, round((each.came.total() - each.to_come.total()) / each.whole.total()))
        due = each.to_come + times(each.whole, further)
        each.check(f"after its current pass and {further} more", due, due)


def assert_whole(case, **changes):
    """`changes` are those of `Case.resume`."""
    truth = case.truth
    if "rows" in truth:
        check = _check_gpt
    elif truth.get("endless"):
        check = _check_endless
    elif truth.get("by_epoch"):
        check = _check_epochs
    elif any("further" in each for each in truth["passes"]):
        check = _check_up_to_max_passes
    elif truth["mixes_passes"]:
        return _check_totals(case, **changes)
    else:
        check = _check_current_passes
    with case.resume(**changes) as loaders:
        check(case, loaders)
