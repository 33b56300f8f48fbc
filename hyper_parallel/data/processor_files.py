"""Reads what a model's files say of its processor, without loading that."""

import json
from pathlib import Path
from typing import Any

_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json", "config.json")


def read_config(name: str, file: str) -> dict[str, Any]:
    """Read a JSON file of a folder or a hub repository. A missing file gives an empty dict."""
    from transformers.utils import cached_file

    path = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}


def processor_class(name: str) -> Any:
    """The class that the files of `name` ask for, or None for a model of text alone."""
    from transformers import ProcessorMixin
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

    for file in _FILES:
        config = read_config(name, file)
        wanted = config.get("processor_class") or PROCESSOR_MAPPING_NAMES.get(config.get("model_type"))
        wanted = wanted or config.get("image_processor_type", "").removesuffix("Fast").replace("ImageProc", "Proc")
        found = processor_class_from_name(wanted) if wanted else None
        if found is not None and issubclass(found, ProcessorMixin):
            return found
    return None
