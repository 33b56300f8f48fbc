"""Saved configs of earlier releases."""

from collections.abc import Mapping
from typing import Any


def migrate_dataloader(section: dict[str, Any]) -> dict[str, Any]:
    """A config's `dataloader` section, without the choice between the two orders that there were."""
    return {name: value for name, value in section.items() if name != "order_version"}


def is_of_earlier_order(config: Mapping[str, Any]) -> bool:
    """Whether a release with another order saved it. The first had no phases, and the second named its order."""
    return "phases" not in config or "order_version" in config.get("dataloader", {})
