"""A source's position after its `where` or `repeats` has changed within a pass. `sweeps.py` has the idea."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hyper_parallel.data.mixture.pool import Pool
from hyper_parallel.data.mixture.position import RecordRange, SelectionRule, SourcePosition, Sweep
from hyper_parallel.data.mixture.readers import SourceReader
from hyper_parallel.data.mixture.sweeps import write_undelivered


def begin_sweep(
    reader: SourceReader, position: SourcePosition, pools: Sequence[Pool], rule: SelectionRule
) -> SourcePosition:
    """The position with its open `pools` closed, and each of its groups at the start of a sweep under the rule."""
    left, older_passes, unfinished = [np.empty((0, 6), np.int64)], 0, Counter[str]()
    for at, pool in zip(position.pools, pools, strict=True):
        own, starts, stops, _ = pool.remainder(at.cuts[-1].progress)
        samples = pool.samples
        columns = samples.addresses[own], samples.numbers[own], starts, stops, samples.metadata.tokens[own]
        left.append(np.column_stack(columns))
        if gap := position.pass_number - at.pass_number:
            older_passes = max(older_passes, gap + at.cuts[0].ranges[0].group.passes - 1)
        share_left = int((stops - starts).sum()) / max(int(samples.metadata.tokens.sum()), 1)
        for read in (each for cut in at.cuts for each in cut.ranges if not gap and isinstance(each.start, int)):
            unfinished[read.group.name] += round((read.stop - read.start) * share_left)  # type: ignore[operator]
    spans = np.concatenate(left)

    def begin_again(unread: RecordRange) -> RecordRange:
        group = unread.group
        keys = reader.record_keys(group, position.shards, spans[:, :2])
        numbers, starts, stops, tokens = spans[keys >= 0, 2:].T
        undelivered = write_undelivered(keys[keys >= 0], numbers, starts, stops, tokens)
        sweep = Sweep(group.rule, unread.start, group.rounds, undelivered, older_passes)
        if isinstance(unread.start, int):
            done = (unread.start - unfinished[group.name]) / max(len(reader.span(group)), 1)
            group = group._replace(share_done=group.share_done + (1 - group.share_done) * done)
        return reader.begin(group._replace(rule=rule, earlier=(*group.earlier, sweep)))

    # What is read again is counted again.
    records = max(position.records - len(spans), 1)
    return position._replace(unread=tuple(map(begin_again, position.unread)), pools=(), records=records)
