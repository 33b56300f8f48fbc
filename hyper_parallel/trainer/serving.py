"""Makes a model and its tokenizer ready to be saved and served with the chat template that they are trained on."""

from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.text.chat_template import build_chat_template
from hyper_parallel.data.vocabulary import Vocabulary, is_processor


def keep_chat_template(model: Any, tokenizer: Any, dataset: Any, chat_template: Any = None) -> None:
    """Give the tokenizer the dataset's chat template, and have the model's `generation_config` stop where its turns do.

    Call it before `save_pretrained`, with `loader.source` as the dataset. `tokenizer` may be a processor. Nothing
    changes if the data has no template. Sources with different ones are refused, unless `chat_template` names the one
    to keep, as `data.model_assets.chat_template` does.
    """
    named = trained_template(dataset, "chat_template") if chat_template is None else chat_template
    if named is None:
        return
    template = build_chat_template(named, tokenizer)
    tokenizer.chat_template = template.source
    if is_processor(tokenizer):
        tokenizer.tokenizer.chat_template = template.source
    if (config := getattr(model, "generation_config", None)) is None:
        return
    added = template.tokenizer.get_added_vocab()
    for stop in template.ends_of_turn():
        # A stop that is no token of its own is spelt by several, the last of which also occurs in ordinary text.
        name, value = ("eos_token_id", added[stop]) if stop in added else ("stop_strings", stop)
        known = getattr(config, name)
        known = [] if known is None else [known] if isinstance(known, int | str) else list(known)
        if value not in known:
            setattr(config, name, [*known, value])


def trained_template(dataset: Any, option: str) -> Any:
    """The source of the dataset's one chat template, or None. `option` is how the user chooses among several."""
    templates = Vocabulary.declared_by(dataset).chat_templates or [None]
    if len(templates) > 1:
        raise ConfigError(
            f"The data has {len(templates)} different chat templates, and a model is saved with one. Give all sources "
            f"the same, or set {option} to the one to save: tokenizer (its own), chatml, plain or a .jinja file."
        )
    return templates[0]
