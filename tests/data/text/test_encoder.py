import multiprocessing
import random
import resource

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizer, PreTrainedTokenizerFast

from hyper_parallel.data.text.encoder import Encoder
from hyper_parallel.data.text.text_transform import PlaintextTransform
from tests.data.text.tokenizers_offline import byte_tokenizer

PIECES = st.lists(
    st.sampled_from(["the", " the", " answer", "é", "你好", "🙂", "</s>", "\n", " ", "s", "\x00"]), min_size=1
)


def targets(tokenizer, marked):
    """The tokens that the part of `marked` in brackets selects."""
    start, stop = marked.index("["), marked.index("]") - 1
    text = marked.replace("[", "").replace("]", "")
    ((ids, mask),) = Encoder(tokenizer).encode_spans([text], [[(start, stop)]])
    assert ids.tolist() == tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.convert_ids_to_tokens(ids[mask].tolist())


@pytest.fixture(scope="module")
def lowering():
    """Its tokens do not spell a text with capitals, so it is masked by offsets. On PIECES it changes no token."""
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@given(PIECES, st.lists(st.integers(0, 60), unique=True))
def test_offsets_from_spelling_equal_the_librarys(tokenizer, lowering, pieces, cuts):
    text = "".join(pieces)
    cuts = sorted(cut for cut in cuts if cut <= len(text))
    spans = list(zip(cuts[::2], cuts[1::2], strict=False))
    encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    ((_, spelt),), ((_, by_offsets),) = (Encoder(each).encode_spans([text], [spans]) for each in (tokenizer, lowering))
    assert spelt.tolist() == by_offsets.tolist()
    assert spelt.tolist() == [any(a < stop and start < b for start, stop in spans) for a, b in encoding.offsets]


def test_a_text_that_the_normaliser_changes_is_masked_by_offsets():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    assert targets(tokenizer, "e\u0301e\u0301 the[ answer</s>] is") == ["Ġanswer", "</s>"]


def test_a_header_token_that_swallows_the_answers_white_space_is_no_target():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<|assistant|>", rstrip=True, special=True)])
    assert targets(tokenizer, "<|assistant|>[\n the</s>]") == ["the", "</s>"]


def test_a_sentencepiece_style_tokenizer_is_masked_by_offsets():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator(["ask me: yes"], trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert targets(tokenizer, "ask me: [yes</s>] ask") == ["▁yes", "</s>"]


class Pairs(PreTrainedTokenizer):
    """A Python tokenizer whose tokens are two letters each, so that they lie across any odd cut."""

    def get_vocab(self):
        return {token: number for number, token in enumerate(["ab", "a", "ba", "b", "aa", "bb"])}

    vocab_size = 6

    def _tokenize(self, text):
        return [text[at : at + 2] for at in range(0, len(text), 2)]

    def _convert_token_to_id(self, token):
        return self.get_vocab()[token]

    def _convert_id_to_token(self, index):
        return list(self.get_vocab())[index]


@pytest.mark.parametrize(
    ("build", "marked", "expected"),
    [(ByT5Tokenizer, "é no[ok</s>]no", ["o", "k", "</s>"]), (Pairs, "aba[bbaa]bab", ["ab", "ba", "ab"])],
)
def test_a_python_tokenizer_needs_no_offsets(build, marked, expected):
    assert targets(build(), marked) == expected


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


@pytest.mark.parametrize("alphabet", ["theasnw", "s", "0123456789", "中文🙂", ["the", "s" * 700]])
@pytest.mark.parametrize("is_byte_level", [True, False])
def test_a_text_with_no_word_boundary_is_tokenised_in_windows_with_the_same_ids(monkeypatch, alphabet, is_byte_level):
    for name, size in (("_PIECE_CHARACTERS", 1024), ("_BATCH_CHARACTERS", 2048), ("_OVERLAP_CHARACTERS", 64)):
        monkeypatch.setattr(f"hyper_parallel.data.text.encoder.{name}", size)
    text = "".join(random.Random(0).choices(alphabet, k=6001))[:6001]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel() if is_byte_level else pre_tokenizers.Metaspace()
    backend.train_from_iterator([text[:2000], text], trainers.BpeTrainer(vocab_size=99, max_token_length=9))
    encoder, whole = Encoder(PreTrainedTokenizerFast(tokenizer_object=backend)), backend.encode(text)
    assert encoder.encode([text]) == [whole.ids]
    ((ids, mask),) = encoder.encode_spans([text], [[(1500, 4000)]])
    assert ids.tolist() == whole.ids and mask.tolist() == [a < 4000 and b > 1500 for a, b in whole.offsets]
