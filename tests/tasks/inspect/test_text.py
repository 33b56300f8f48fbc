import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from hyper_parallel.tasks.inspect.text import Stretch, decode_stretches


class Bytes:
    """One token a byte, as GPT-2's tokenizer or Llama's would spell an unknown script."""

    def __init__(self, fallback):
        if fallback:
            vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256}
            self.backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
            self.backend.normalizer = normalizers.Replace(" ", "▁")
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
            self.backend.decoder = decoders.Sequence(steps)
        else:
            alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
            self.backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
            self.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            self.backend.decoder = decoders.ByteLevel()

    def __len__(self):
        return self.backend.get_vocab_size()

    def decode(self, ids, **_):
        return self.backend.decode(ids)


@pytest.mark.parametrize("tokenizer", [Bytes(False), Bytes(True)], ids=["byte level", "byte fallback"])
@given(text=st.text("a é你🙂\n", max_size=12), data=st.data())
def test_a_character_is_a_target_if_any_of_its_tokens_is(tokenizer, text, data):
    text = "x" + text
    ids = np.array(tokenizer.backend.encode(text).ids)
    targets = np.array(data.draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids))))
    edges = np.cumsum([len(letter.encode()) for letter in text])
    expected = [(letter, part.any()) for letter, part in zip(text, np.split(targets, edges[:-1]), strict=True)]
    stretches = decode_stretches(ids, targets, tokenizer)
    assert [(letter, each.is_target) for each in stretches for letter in each.text] == expected


def test_placeholders_and_unknown_ids_are_labelled_and_never_dropped():
    tokenizer = Bytes(True)
    ids, targets = np.array([104, -200, -200, 999, 105]), np.array([0, 0, 0, 1, 1], bool)
    assert decode_stretches(ids, targets, tokenizer) == [
        Stretch("h", False),
        Stretch("image, 2 tokens", False, True),
        Stretch("unknown id 999, 1 token", True, True),
        Stretch("i", True),
    ]


def test_with_no_tokenizer_the_text_is_ids():
    stretches = decode_stretches(np.array([5, 0, 7]), np.array([0, 1, 1], bool), None)
    assert stretches == [Stretch("5", False), Stretch(" 0 7", True)]
