"""Real models for tests."""

import pytest


def fetched(name, file="tokenizer.json"):
    """`name`, once that file of it is here. Only a failed download skips a test: a fault in loading it must fail."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    return name
