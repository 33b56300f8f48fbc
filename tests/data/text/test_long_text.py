import multiprocessing
import random
import resource

import psutil
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hyper_parallel.data.text.encoder import Encoder
from hyper_parallel.data.text.text_transform import PlaintextTransform

WORDS = [
    "the",
    " the",
    " user",
    "'s",
    "  ",
    "\n",
    "\n\n",
    ".",
    ", ",
    " é",
    "e\u0301",
    "天气",
    "。",
    "12345",
    "</s>",
    "a b",
]
TEXT = "".join(random.Random(0).choices(WORDS, k=8000))


def trained(pre_tokenizer=None, normalizer=None):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["</s>", "a b"], show_progress=False)
    backend.train_from_iterator([TEXT[at : at + 100] for at in range(0, 5000, 100)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "merges across words"])
def test_pieces_give_the_ids_of_the_whole_text(tokenizer, kind, monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.text.encoder._PIECE_CHARACTERS", 300)
    monkeypatch.setattr("hyper_parallel.data.text.encoder._BATCH_CHARACTERS", 1000)
    if kind != "bytes":
        legacy = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer = trained(pre_tokenizers.Metaspace()) if kind == "metaspace" else trained(None, legacy)
    texts = ["", TEXT, "short", "x" * 2000, TEXT[::-1]]
    whole, encoder = [tokenizer.encode(text, add_special_tokens=False) for text in texts], Encoder(tokenizer)
    assert encoder.encode(texts) == [ids.tolist() for ids in encoder.each(texts)] == whole


def _tokenise_within(transform, text, room):
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, resource.RLIM_INFINITY))
    assert len(transform({"text": text})[0]["input_ids"]) > len(text) // 8


@pytest.mark.slow
def test_a_record_of_8_mb_is_tokenised_under_a_cap_of_300_mb(tokenizer, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    text = "the user asks the assistant: what is the weather in Paris?\n" * 136_000
    arguments = (PlaintextTransform(tokenizer), text, 300 << 20)
    child = multiprocessing.get_context("fork").Process(target=_tokenise_within, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0
