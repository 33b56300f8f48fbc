"""Small tokenizers that need no download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

_CORPUS = ["the user asks the assistant: what is the weather in Paris?\n\nIt is sunny, and the answer is yes."] * 2


def byte_tokenizer(adds=None, specials=("<|im_start|>", "<|im_end|>"), **options):
    """Byte-level BPE with a few merges. Padding is end-of-text. `adds` is a pattern such as `<s> $A`."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", *specials], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    if adds:
        backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    options = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"} | options
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)
