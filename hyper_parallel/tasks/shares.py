"""A loader's counts as shares, the same for a plan and for a training run."""

from collections.abc import Mapping
from typing import Any


def shares_of(counts: Mapping[str, Any]) -> dict[str, float]:
    """From `Stats.to_dict()`. `score` is useful tokens for each unit of the ranks' predicted time."""

    def share(part: int, whole: int) -> float:
        return part / whole if whole else 0.0

    return {
        "score": share(counts["tokens"], counts["predicted_time"]),
        "padding_share": share(counts["padding"], counts["padding"] + counts["tokens"]),
        "idle_share": share(counts["idle_cost"], counts["idle_cost"] + counts["cost"]),
        "cut_share": share(counts["split_samples"] + counts["truncated_samples"], counts["samples_read"]),
        "dropped_share": share(counts["dropped_tokens"], counts["tokens_read"]),
    }
