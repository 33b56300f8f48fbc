"""Records whose meaning only an option can settle are refused before the first step, with their count."""

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.text import build_text_transform
from tests.data.text.corpora import ROUTES, open_corpus, samples_of, write_lines

BARE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CALLS = {"messages": [Q, A | {"tool_calls": [{"name": "f"}]}]}
ROUTE_OPTIONS = {
    "cached": "data=chat",
    "uncached": "data=chat data.cache=false",
    "stream": "data=stream data.kind=chat",
}
# A record, what is said of two of them, and the options with how many samples each gives of those two and one more.
UNDECIDED = [
    (CALLS, "leaves out tool calls in 2 records", {"data.on_unrendered=warn": 3}),
    ({"messages": [Q, A | {"reasoning": "r"}]}, "leaves out reasoning in 2 records", {}),
    ({"messages": [Q, A], "label": 0}, "0 in 2 records", {"+data.keys.label=label": 1, "+data.keys.label=false": 3}),
    ({"prompt": "[INST] q [/INST]", "completion": "a"}, "templated in 2 records", {"data.special_tokens=text": 3}),
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("record", "said", "choices"), UNDECIDED)
def test_they_are_refused_until_an_option_decides(tokenizer, tmp_path, route, record, said, choices):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [Q, A]}, record, record])
    (tmp_path / "bare.jinja").write_text(BARE)

    def count_samples(option):
        overrides = [*ROUTE_OPTIONS[route].split(), f"data.path={path}", f"cache_dir={tmp_path}/cache", option]
        config = hp.compose_config([*overrides, f"data.model_assets.chat_template={tmp_path}/bare.jinja"])
        with hp.build_dataloader(config, tokenizer=tokenizer) as loader:
            return sum(int((batch["input_ids"] == 2).sum()) for batch in loader) // 2

    with pytest.raises(DataError, match=said) as error:
        count_samples("data.on_error=skip")
    assert all(option in str(error.value) for option in choices)
    assert {option: count_samples(option) for option in choices} == choices


@pytest.mark.parametrize("route", ["uncached", "stream"])
def test_one_beyond_the_first_records_stops_the_run_too(tokenizer, tmp_path, route):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [Q, A]}] * 512 + [CALLS])
    dataset = open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer, chat_template=BARE, on_error="skip")
    with pytest.raises(DataError, match=r"line 513 of .*data\.on_unrendered=warn"):
        samples_of(dataset)


def test_a_prepared_folder_is_not_finished_with_them(tokenizer, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [CALLS])
    corpus = open_corpus("chat", path, tmp_path, tokenizer=tokenizer, chat_template=BARE).corpus
    with pytest.raises(DataError, match="tool calls in 1 record"):
        corpus.preparation().write(str(tmp_path / "out"), workers=1)
    assert not (tmp_path / "out/manifest.json").exists()


def test_dropping_the_reasoning_of_earlier_turns_is_no_loss(tokenizer):
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template=BARE)
    assert len(transform({"messages": [Q, A | {"reasoning": "r"}, Q, A]})) == 1 and not transform.unrendered


def test_an_option_that_the_template_does_not_read_is_refused(tokenizer):
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template=BARE, template_options={"thinks": True})
    with pytest.raises(DataError, match=r"does not read these data\.template_options: thinks"):
        transform({"messages": [Q, A]})
