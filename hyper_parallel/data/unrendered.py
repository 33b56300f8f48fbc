"""The words for data that a chat template leaves out."""

from collections.abc import Mapping

ADVICE = "To keep all of it, set data.model_assets.chat_template to another template, such as chatml."


def unrendered_warning(counts: Mapping[str, int], counted: str = "conversations") -> str:
    """`counts` are by kind of data."""
    kinds = ", ".join(f"{kind} in {count:,}" for kind, count in sorted(counts.items()))
    return f"The chat template leaves out data, which is not trained on ({counted}: {kinds}). {ADVICE}"
