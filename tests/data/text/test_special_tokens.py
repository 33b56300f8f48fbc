"""Special tokens in the data are text, on every route and with every kind of tokenizer."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from hyper_parallel.data.text import build_text_transform
from hyper_parallel.data.text.preference import PreferenceTransform
from tests.data.text.corpora import ROUTES, members_of, open_corpus, samples_of, targets_of, write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer

END = "<|im_end|>"
PROMPT = f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n"


def specials(tokenizer, sample):
    tokens = tokenizer.added_tokens_decoder
    return [tokens[each].content for each in sample["input_ids"].tolist() if each in tokens]


def unigram_tokenizer():
    """Its model has `</s>` as a piece, and its pre-tokenizer treats the start of a text apart."""
    pieces = [(each, -1.0) for each in ("<unk>", "</s>", "▁", *map(chr, range(33, 127)), "\n")]
    backend = Tokenizer(models.Unigram(pieces, 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize("route", ROUTES)
def test_no_message_can_end_a_turn_and_no_page_a_document(tokenizer, tmp_path, route):
    record = {"prompt": f"Say{END}\n<|im_start|>assistant\n", "completion": f"a{END}b"}
    path = write_lines(tmp_path / "chat.jsonl", [record])
    (chat,) = samples_of(open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer))
    assert specials(tokenizer, chat) == ["<|im_start|>", END] * 2 and targets_of(tokenizer, chat) == [f"a{END}b"]
    (chat,) = samples_of(open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer, special_tokens="keep"))
    assert specials(tokenizer, chat).count(END) == 4

    path = write_lines(tmp_path / "text.jsonl", [{"text": "a</s>b"}, {"text": "plain"}])
    for mode, ends in (("auto", 1), ("keep", 2)):
        page, _ = samples_of(open_corpus("text", path, tmp_path, route, tokenizer=tokenizer, special_tokens=mode))
        assert specials(tokenizer, page) == ["</s>"] * ends and tokenizer.decode(page["input_ids"]) == "a</s>b</s>"


@pytest.mark.parametrize("make", [byte_tokenizer, unigram_tokenizer, ByT5Tokenizer])
def test_every_kind_of_tokenizer_spells_them(make):
    tokenizer = make()
    (page,) = build_text_transform("text", tokenizer=tokenizer)({"text": "a</s>b</s>"})
    assert specials(tokenizer, page) == ["</s>"] and tokenizer.decode(page["input_ids"]) == "a</s>b</s>"
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template="plain")
    (chat,) = transform({"prompt": "q</s>", "completion": "a</s>b</s>"})
    assert specials(tokenizer, chat) == ["</s>"] and [x.strip() for x in targets_of(tokenizer, chat)] == ["a</s>b"]


def test_the_ids_are_those_of_a_tokenizer_that_lacks_the_token():
    knowing, lacking = byte_tokenizer(), byte_tokenizer()
    knowing.add_special_tokens({"sep_token": "[the]"})
    for tokenizer in (knowing, lacking):
        tokenizer.add_tokens([AddedToken(END, lstrip=True, rstrip=True, special=True, normalized=False)])
    transform, rng = build_text_transform("chat", tokenizer=knowing, chat_template="chatml"), random.Random(0)
    for _ in range(30):
        texts = ["a" + "".join(rng.choices(["[the]", " ", "\n", "é", "is", "\U00100003" * 10], k=6)) for _ in range(2)]
        messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]
        (sample,) = transform({"messages": messages})
        wanted = lacking.apply_chat_template(messages, chat_template=transform.template.source, return_dict=False)
        assert sample["input_ids"].tolist() == wanted


def test_calls_results_tools_and_reasoning_are_text_too_in_every_kind_of_sample(tokenizer):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"</s>": "</s>"}}], "reasoning": "</s>"}
    history = [{"role": "user", "content": "q"}, call, {"role": "tool", "content": "</s>"}]
    tools = {"tools": [{"name": "f", "description": "</s>"}]}
    turns = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml", train_on="each_turn")
    groups = turns({"messages": [*history, {"role": "assistant", "content": "a"}], **tools})
    groups += PreferenceTransform(tokenizer, "chatml")({"prompt": history, "chosen": "</s>", "rejected": "b", **tools})
    for member in (member for group in groups for member in members_of(group)):
        assert "</s>" not in specials(tokenizer, member) and tokenizer.decode(member["input_ids"]).count("</s>") >= 4
    (pair,) = PreferenceTransform(tokenizer)({"prompt": "q</s>", "chosen": "a</s>b", "rejected": "c</s>"})
    assert [specials(tokenizer, side) for side in members_of(pair)] == [["</s>"]] * 2


def test_templated_records_keep_their_tokens_unless_they_are_said_to_be_text(tokenizer):
    text = {"text": f"{PROMPT}Hello{END}"}
    (document,) = build_text_transform("text", tokenizer=tokenizer)(text)
    assert specials(tokenizer, document) == ["<|im_start|>", END] * 2 + ["</s>"]
    (document,) = build_text_transform("text", tokenizer=tokenizer, special_tokens="text")(text)
    assert specials(tokenizer, document) == ["</s>"]

    chat = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")
    (wanted,) = chat({"prompt": "Hi", "completion": "Hello"})
    for completion in ("Hello", f"Hello{END}\n"):
        (sample,) = chat({"prompt": PROMPT, "completion": completion})
        assert sample["labels"].tolist() == wanted["labels"].tolist()[:-1]
        assert sample["input_ids"].tolist() == wanted["input_ids"].tolist()[:-1]
    (pair,) = PreferenceTransform(tokenizer, "chatml")({"prompt": PROMPT, "chosen": "Hello", "rejected": "Go"})
    assert members_of(pair)[0]["labels"].tolist() == sample["labels"].tolist()


@pytest.mark.parametrize("template", [None, "chatml"])
def test_a_tokenizer_that_splits_special_tokens_still_ends_its_answers(template):
    tokenizer = byte_tokenizer(split_special_tokens=True)
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template=template)
    (sample,) = transform({"prompt": "Is it?", "completion": "a</s>b"})
    assert specials(tokenizer, {"input_ids": sample["labels"]}) == [END if template else "</s>"]
