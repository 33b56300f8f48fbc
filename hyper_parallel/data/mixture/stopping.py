"""When a source stops giving pieces, and when an epoch ends."""

from collections.abc import Mapping, Sequence

from hyper_parallel.data.mixture.cursor import SourceCursor
from hyper_parallel.data.mixture.position import PhaseSettings, SourcePosition


def spent_sources(
    cursors: Sequence[SourceCursor],
    part: dict[str, SourcePosition],
    moved: dict[str, SourcePosition],
    settings: PhaseSettings,
    parts: int,
) -> set[str]:
    """The keys of a part's sources that have reached a `max_passes` or a `max_tokens`, once some have `moved`."""
    spent, part = set[str](), part | moved
    for group in settings.groups:
        spent.update(group.keys if group.tokens_left(part, parts) <= 0 else ())
    capped = (each for each in cursors if each.key in settings.max_passes)
    return spent | {each.key for each in capped if each.has_run_out(moved.get(each.key, each.position))}


def is_active(cursor: SourceCursor, strategy: str) -> bool:
    """Whether a source that has not run out still gives pieces in this epoch."""
    position = cursor.position
    return not cursor.is_absent(position) and (strategy == "all_exhausted" or not cursor.is_exhausted(position))


def is_epoch_over(
    cursors: Sequence[SourceCursor], moved: Mapping[str, SourcePosition], spent: set[str], strategy: str
) -> bool:
    """Whether a part's epoch ends, with some of its sources at the positions `moved` and the others where they are."""
    places = [(cursor, moved.get(cursor.key, cursor.position)) for cursor in cursors]
    ends = [(each.is_exhausted(at), each.key in spent) for each, at in places if not each.is_absent(at)]
    if strategy == "first_exhausted":
        return any(is_exhausted for is_exhausted, _ in ends) or all(has_run_out for _, has_run_out in ends)
    return all(map(any, ends))
