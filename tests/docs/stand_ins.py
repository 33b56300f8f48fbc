"""Tiny stand-ins for the hub's models that the manual names, as folders of those names."""

import re
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def offline_environment(home):
    """With nothing cached and no hub, on a plain terminal."""
    return {
        "HF_HOME": str(home / "hub"),
        "HF_HUB_OFFLINE": "1",
        "HYPER_PARALLEL_CACHE": str(home / "cache"),
        "COLUMNS": "80",
    }


def _tokenizer(text, splits, **options):
    """Each word of `text` is one token, as in the real ones, so the counts that a page shows hold here too."""
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = {*re.findall(r"[A-Za-z]+", text), *string.ascii_letters}
    backend.train_from_iterator([f"{word} {word}" for word in sorted(words)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def write_stand_ins(text, folder):
    """Those that `text` names."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    if "openai-community/gpt2" in text:
        _tokenizer(text, [], eos_token="<|endoftext|>").save_pretrained(folder / "openai-community/gpt2")
    if CHAT_MODEL in text:
        # SmolLM2 has a token for each digit, and two for "assistant".
        splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Split("istant", "isolated")]
        tokenizer = _tokenizer(text, splits, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHATML)
        tokenizer.save_pretrained(folder / CHAT_MODEL)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        torch.manual_seed(0)
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / CHAT_MODEL)
