"""A run that an earlier release began keeps the documents that it had.

Those releases cut `data.split` by position, and read every file of a folder, whatever it was called.
"""

from typing import Any

from hyper_parallel.data.held_out import for_split
from hyper_parallel.data.logger import logger
from hyper_parallel.distributed_data.run_order import RunOrder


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
        logger.warning(
            "An earlier release began this run, so it keeps the training documents that it had then: data.split goes "
            "by position, and folders are read whole. If you built a validation loader before loading this state, or "
            "from another config, build it with data.split_by=position."
        )
    if (limits := dataset.row_limits) is not None:
        reopened.row_limits = limits
        reopened.fit_rows(limits)
    # Every part of the loader holds the dataset, so it changes in place.
    dataset.close()
    dataset.__class__, dataset.__dict__ = type(reopened), vars(reopened)
    order.follow(order.new_mixture())
