"""The settings in the configs and states of earlier releases."""

from collections.abc import Mapping
from typing import Any


def migrate_dataloader(section: dict[str, Any]) -> dict[str, Any]:
    """A config's `dataloader` section, without the choice between the two orders that there were."""
    return {name: value for name, value in section.items() if name != "order_version"}


def migrate_packing(section: dict[str, Any]) -> dict[str, Any]:
    """A config's `packing` section. One with no `default_seq_len` is from a release that cut long chats by default."""
    if "default_seq_len" in section:
        return section
    return section | {"default_seq_len": 512, "oversized": section.get("oversized") or "cut"}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """A whole saved config, as this release would have written those settings."""
    return config | {
        "dataloader": migrate_dataloader(config["dataloader"]),
        "packing": migrate_packing(config["packing"]),
    }


def settings_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a state's `read_values`. Up to version 2, an unset `packing.oversized` meant `cut`."""
    settings = dict(values["settings"])
    if values["version"] <= 2 and settings.get("packing.oversized") is None:
        settings["packing.oversized"] = "cut"
    return settings


def is_of_earlier_order(config: Mapping[str, Any]) -> bool:
    """Whether a release with another order saved it. The first had no phases, and the second named its order."""
    return "phases" not in config or "order_version" in config.get("dataloader", {})
