"""A run that an earlier release began keeps the documents that it had.

Those releases cut `data.split` by position, read every file of a folder, whatever it was called, and read no label
masks beside token files.
"""

from typing import Any

from hyper_parallel.data.held_out import for_split
from hyper_parallel.data.logger import warn_once
from hyper_parallel.distributed_data.run_order import RunOrder

# The key of `data` that gives the valid and test splits of such a run.
EARLIER_SPLIT = "earlier_split"


def earlier_path(path: Any) -> Any:
    """A `data.path` whose folders and globs give every file."""
    return for_split(path, None)


def use_defaults(order: RunOrder, earlier: bool) -> None:
    """Open the order's dataset under the earlier defaults, or under today's again."""
    order.keeps_earlier_defaults = earlier
    if order.reopen is None:
        return
    dataset, reopened = order.dataset, order.reopen(earlier)
    for name in getattr(dataset, "opened", ()):
        reopened.open(name)  # type: ignore[attr-defined]
    if earlier and reopened.fingerprint() != dataset.fingerprint():
        warn_once(
            "An earlier release began this run, so it keeps the documents that it had then: data.split goes by "
            "position, folders are read whole, and OLMo's label masks are not read. A validation loader that is built "
            f"from another config object needs +data.{EARLIER_SPLIT}=true."
        )
    if (limits := dataset.row_limits) is not None:
        reopened.row_limits = limits
        reopened.fit_rows(limits)
    # Every part of the loader holds the dataset, so it changes in place.
    dataset.close()
    dataset.__class__, dataset.__dict__ = type(reopened), vars(reopened)
    order.follow(order.new_mixture())
