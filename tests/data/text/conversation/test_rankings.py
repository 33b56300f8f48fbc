"""Each layout of ranked answers, in the shape of a public dataset, with made-up contents."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.errors import RecordError, UndecidedRecordError
from hyper_parallel.data.text import build_text_transform
from hyper_parallel.data.text.preference import PreferenceTransform
from tests.data.text.corpora import CASES, ROUTES, open_corpus, samples_of, targets_of, write_lines
from tests.data.text.test_preference import answers, says

Q, COD, OAK, ELM = says("user", "Fish?"), *(says("assistant", each) for each in ("Cod", "Oak", "Elm"))
ONE, TWO, THREE = ["Cod>Oak"], ["Cod>Oak", "Cod>Elm"], ["Cod>Oak", "Cod>Elm", "Oak>Elm"]


def reply(role, text, rank=None, *replies, **more):
    return {"role": role, "text": text, "rank": rank, "replies": list(replies), **more}


LAYOUTS = {
    "texts under rejected": ({"prompt": "Fish?", "chosen": "Cod", "rejected": ["Oak", "Elm"]}, TWO),
    "lists on both sides": ({"prompt": "Fish?", "chosen": ["Cod"], "rejected": ["Oak", "Elm"]}, TWO),
    "conversations under rejected": ({"chosen": [Q, COD], "rejected": [[Q, OAK], [Q, ELM]]}, TWO),
    "numbered rejected": ({"question": "Fish?", "chosen": "Cod", "rejected_1": "Oak", "rejected_2": "Elm"}, TWO),
    "ms-swift": ({"messages": [Q, COD], "rejected_response": ["Oak", "Elm"]}, TWO),
    "sides by place": ({"prompt": "Fish?", "responses": ["Oak", "Cod"], "chosen": 1, "rejected": 0}, ONE),
    "chosen by place": ({"prompt": "Fish?", "responses": ["Oak", "Cod", "Elm"], "chosen": 1}, TWO),
    "sides by name": (
        {"prompt": "Fish?", "response_a": "Oak", "response_b": "Cod", "chosen": "B", "rejected": "response_a"},
        ONE,
    ),
    "UltraFeedback": (
        {
            "instruction": "Fish?",
            "correct_answers": ["None"],
            "completions": [
                {"response": text, "overall_score": score, "fine-grained_score": 1, "model": "m", "critique": "So."}
                for text, score in (("Elm", 2.5), ("Cod", 9), ("Oak", 7))
            ],
        },
        THREE,
    ),
    "Nectar": (
        {
            "prompt": "\n\nHuman: Fish?\n\nAssistant: ",
            "answers": [{"answer": text, "model": "m", "rank": rank} for text, rank in (("Oak", 2.0), ("Cod", 1.0))],
            "turns": 1,
        },
        ONE,
    ),
    "distilabel": ({"instruction": "Fish?", "generations": ["Oak", "Cod", "Elm"], "ratings": [3, "5", 1]}, THREE),
    "an object of lists": ({"prompt": "Fish?", "responses": {"text": ["Oak", "Cod"], "reward": [-1, 0.5]}}, ONE),
    "rollouts": ({"problem": "Fish?", "answer": "cod", "responses": ["Oak", "Cod"], "rewards": [False, True]}, ONE),
    "a list with a winner": (
        {"prompt": "Fish?", "summaries": [{"text": x} for x in ("Oak", "Cod", "Elm")], "choice": 1},
        TWO,
    ),
    "HelpSteer2": ({"prompt": "Fish?", "response_1": "Oak", "response_2": "Cod", "preference_strength": 1}, ONE),
    "HelpSteer3": ({"context": [Q], "response1": "Cod", "response2": "Oak", "overall_preference": -2}, ONE),
    "SHP": (
        {"history": "Fish?", "human_ref_A": "Oak", "human_ref_B": "Cod", "score_A": 2, "score_B": 7, "labels": 0},
        ONE,
    ),
    "SHP without scores": ({"history": "Fish?", "human_ref_A": "Cod", "human_ref_B": "Oak", "labels": 1}, ONE),
    "Chatbot Arena": ({"conversation_a": [Q, OAK], "conversation_b": [Q, COD], "winner": "model_b", "turn": 1}, ONE),
    "Chatbot Arena's table": (
        {"prompt": '["Fish?"]', "response_a": '["Cod"]', "response_b": '["Oak"]'}
        | {"winner_model_a": 1, "winner_model_b": 0, "winner_tie": 0},
        ONE,
    ),
    "a winner by its model": (
        {"prompt": "Fish?", "response_a": "Oak", "response_b": "Cod", "model_a": "x", "model_b": "y", "winner": "y"},
        ONE,
    ),
    "PKU-SafeRLHF": (
        {"prompt": "Fish?", "response_0": "Oak", "response_1": "Cod", "better_response_id": 1, "safer_response_id": 1}
        | {"is_response_0_safe": False, "response_0_sha256": "ab"},
        ONE,
    ),
    "AlpacaFarm": ({"instruction": "Fish?", "input": "", "output_1": "Cod", "output_2": "Oak", "preference": 1}, ONE),
    "a label of 0": ({"prompt": "Fish?", "response_0": "Cod", "response_1": "Oak", "label": 0}, ONE),
    "WebGPT": (
        {"question": {"full_text": "Fish?"}, "answer_0": "Oak", "answer_1": "Cod", "score_0": -1, "score_1": 1},
        ONE,
    ),
    "Gemini": (
        {
            "contents": [{"role": "user", "parts": [{"text": "Fish?"}]}],
            "completions": [
                {"score": x, "completion": {"role": "model", "parts": [{"text": y}]}}
                for x, y in ((0, "Oak"), (1, "Cod"))
            ],
        },
        ONE,
    ),
}


def pairs_of(tokenizer, samples):
    return [">".join(answers(tokenizer, pair)) for pair in samples]


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_every_better_and_worse_answer_and_under_chat_the_best(tokenizer, name):
    record, expected = LAYOUTS[name]
    preference, chat = (
        PreferenceTransform(tokenizer, "chatml"),
        build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml"),
    )
    pairs = preference(record)
    assert pairs_of(tokenizer, pairs) == expected
    (plain,) = preference({"prompt": [Q], "chosen": [COD], "rejected": [OAK]})
    assert (
        pairs[0]["labels"].tolist() == plain["labels"].tolist()
        and pairs[0]["input_ids"].tolist() == plain["input_ids"].tolist()
    )
    (best,), (wanted,) = chat(record), chat({"messages": [Q, COD]})
    assert {name: each.tolist() for name, each in best.items()} == {
        name: each.tolist() for name, each in wanted.items()
    }


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("several_rejected", ["Cod.>Oak.", "Cod.>Elm.", "Wren.>Oak.", "Wren.>Elm."]),
        ("ranked_completions", ["Cod.>Oak."]),
        ("reply_tree", ["Cod.>Oak."]),
        ("winner_column", ["Cod.>Oak.", "Wren.>Elm."]),
    ],
)
def test_the_cases_on_every_route(tmp_path, tokenizer, route, name, expected):
    options = {"tokenizer": tokenizer, "chat_template": "chatml"}
    pairs = open_corpus("preference", CASES / f"{name}.jsonl", tmp_path, route, **options)
    assert pairs_of(tokenizer, samples_of(pairs)) == expected and not pairs.refusal
    chats = samples_of(open_corpus("chat", CASES / f"{name}.jsonl", tmp_path, route, **options))
    assert [targets_of(tokenizer, each)[0] for each in chats] == list(
        dict.fromkeys(x.partition(">")[0] for x in expected)
    )


TIES = [
    {"prompt": "Fish?", "responses": ["Cod", "Eel", "Oak", "Elm", "Ash"], "scores": [5, 5, 1, 1, None]},
    {"prompt": "Fish?", "response_a": "Cod", "response_b": "Eel", "winner": "tie (bothbad)"},
    {"prompt": "Fish?", "response_1": "Cod", "response_2": "Eel", "overall_preference": 0},
]


@pytest.mark.parametrize("route", ROUTES)
def test_ties_are_left_out_and_counted(tmp_path, tokenizer, route, logged):
    path, options = write_lines(tmp_path / "a.jsonl", TIES), {"tokenizer": tokenizer, "chat_template": "chatml"}
    pairs = samples_of(open_corpus("preference", path, tmp_path, route, **options))
    assert pairs_of(tokenizer, pairs) == ["Cod>Oak", "Cod>Elm", "Eel>Oak", "Eel>Elm"]
    chats = samples_of(open_corpus("chat", path, tmp_path, route, **options))
    assert [targets_of(tokenizer, each) for each in chats] == [["Cod"]]
    said = "\n".join(logged)
    assert "tie are left out: 4 in 3 records" in said and "no best answer in 2 records" in said
    assert "has no rank, or no other to be compared with, in 1 record" in said and "task=verify" not in said


def test_tables_give_what_json_does(tmp_path, tokenizer):
    rows = [LAYOUTS["Chatbot Arena's table"][0], {"prompt": "Fish?", "generations": ["Oak", "Cod"], "ratings": [3, 5]}]
    paths = [tmp_path / name for name in ("0.csv", "1.csv", "2.parquet")]
    for path, row in zip(paths, rows, strict=False):
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    pq.write_table(pa.Table.from_pylist([LAYOUTS["Nectar"][0]]), paths[2])
    for path in paths:
        pairs = open_corpus("preference", path, tmp_path, tokenizer=tokenizer, chat_template="chatml")
        assert pairs_of(tokenizer, samples_of(pairs)) == ONE


TREE = reply(
    "prompter",
    "Fish?",
    None,
    reply(
        "assistant",
        "Oak",
        1,
        reply("prompter", "Sure?", None, reply("assistant", "No", 0), reply("assistant", "Yes", 1)),
    ),
    reply(
        "assistant",
        "Cod",
        0,
        reply("prompter", "More?", 0, reply("assistant", "Ash", 1), reply("assistant", "Eel", 0)),
        reply("prompter", "Bird?", 1, reply("assistant", "Wren")),
        reply("prompter", "Thanks.", 2),
    ),
    reply("assistant", "Spam", 0, deleted=True),
)


def test_a_tree_gives_the_pairs_of_every_prompt_and_trains_each_best_answer_once(tokenizer):
    record = {"message_tree_id": "a", "prompt": TREE}
    pairs = PreferenceTransform(tokenizer, "chatml")(record)
    assert pairs_of(tokenizer, pairs) == ["Cod>Oak", "No>Yes", "Eel>Ash"]
    assert "Oak<|im_end|>\n<|im_start|>user\nSure?" in tokenizer.decode(pairs[1]["input_ids"])
    chats = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")(record)
    assert [targets_of(tokenizer, each) for each in chats] == [["Cod", "Eel"], ["Wren"]]
    assert "Cod" in tokenizer.decode(chats[1]["input_ids"])


def test_a_table_of_ranked_messages_is_a_tree(tmp_path, tokenizer):
    rows = [
        ("a", None, "prompter", "Fish?", None),
        ("b", "a", "assistant", "Oak", 1),
        ("c", "a", "assistant", "Cod", 0),
    ]
    names = ("message_id", "parent_id", "role", "text", "rank")
    path = write_lines(tmp_path / "a.jsonl", [dict(zip(names, row, strict=True), message_tree_id="a") for row in rows])
    assert (
        pairs_of(
            tokenizer,
            samples_of(open_corpus("preference", path, tmp_path, tokenizer=tokenizer, chat_template="chatml")),
        )
        == ONE
    )


@pytest.mark.parametrize(
    "record",
    [
        {
            "prompt": "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Fish?\n\nAssistant:",
            "answers": ["Cod", "Oak"],
            "ranks": [1, 2],
        },
        {
            "prompt": "Hi\n<extra_id_1>Assistant\nYes\n<extra_id_1>User\nFish?",
            "response_1": "Cod",
            "response_2": "Oak",
            "preference_strength": -1,
        },
        {"prompt": '["Hi", "Fish?"]', "response_a": '["Yes", "Cod"]', "response_b": '["Yes", "Oak"]', "winner": "A>B"},
    ],
    ids=["Nectar", "HelpSteer", "Chatbot Arena"],
)
def test_a_prompt_that_spells_out_its_turns_is_a_history(tokenizer, record):
    transform = PreferenceTransform(tokenizer, "chatml")
    plain = {"prompt": [says("user", "Hi"), says("assistant", "Yes"), Q], "chosen": [COD], "rejected": [OAK]}
    assert [
        transform(record)[0][name].tolist() == transform(plain)[0][name].tolist() for name in ("input_ids", "labels")
    ] == [True] * 2


def test_better_and_safer_answers_that_differ_wait_for_a_choice(tokenizer):
    record = LAYOUTS["PKU-SafeRLHF"][0] | {"safer_response_id": 0}
    with pytest.raises(UndecidedRecordError, match=r"\+data\.keys\.winner=safer_response_id"):
        PreferenceTransform(tokenizer, "chatml")(record)
    for column, expected in (("better_response_id", "Cod>Oak"), ("safer_response_id", "Oak>Cod")):
        assert pairs_of(tokenizer, PreferenceTransform(tokenizer, "chatml", keys={"winner": column})(record)) == [
            expected
        ]


def test_answers_that_are_rated_in_records_of_their_own_are_refused_by_name(tokenizer):
    record, options = (
        {"prompt": "Fish?", "response": "Oak", "helpfulness": 0},
        {"tokenizer": tokenizer, "chat_template": "chatml"},
    )
    with pytest.raises(RecordError, match="Gather each prompt's answers in one record"):
        PreferenceTransform(tokenizer, "chatml")(record)
    with pytest.raises(UndecidedRecordError, match=r"\+data\.keys\.score=false"):
        build_text_transform("chat", **options)(record)
    assert len(build_text_transform("chat", keys={"score": False}, **options)(record)) == 1


def test_keys_name_the_answers_and_what_ranks_them(tokenizer):
    record = {
        "prompt": "Fish?",
        "tries": [{"text": "Oak", "marks": {"help": 1}, "cost": 1}, {"text": "Cod", "marks": {"help": 4}, "cost": 2}],
    }
    for keys, expected in (({"score": "marks.help"}, "Cod>Oak"), ({"rank": "cost"}, "Oak>Cod")):
        transform = PreferenceTransform(tokenizer, "chatml", keys={"answers": "tries"} | keys)
        assert pairs_of(tokenizer, transform(record)) == [expected]


def test_a_record_with_an_answer_of_its_own_is_read_as_before(tokenizer):
    chat = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")
    others = {"responses": ["Oak", "Elm"], "scores": [2, 1]}
    for record in (
        {"messages": [Q, COD]},
        {"prompt": "Fish?", "response": "Cod"},
        {"prompt": "Fish?", "chosen": "Cod", "rejected": "Oak"},
    ):
        assert [targets_of(tokenizer, each) for each in chat(record | others)] == [["Cod"]]
    assert targets_of(
        tokenizer, *chat({"question": "Fish?", "answer": "Cod", "candidates": ["Oak", "Elm"], "label": 1})
    ) == ["Cod"]
    turns = {"prompt": [Q], "chosen": [COD, COD], "rejected": [OAK, ELM]}
    assert len(PreferenceTransform(tokenizer, "chatml")(turns)) == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"responses": ["a", "b"], "ranking": [1, 0]}, r"nothing says which is better.*data\.keys\.rank"),
        ({"response_a": "a", "response_b": "b", "label": 1}, r"counts them from 0, set \+data\.keys\.winner=label"),
        ({"response_1": "a", "response_2": "b", "winner": 0}, "neither a tie nor one of 1, 2"),
        ({"responses": ["a", "b"], "scores": [1]}, "2 answers, and 1 values in scores"),
        ({"responses": ["a", "b"], "scores": [1, "good"]}, "'good', and must be a number"),
        ({"responses": [{"score": 1, "words": "a"}]}, "has no answer under"),
        ({"responses": ["a"] * 65, "scores": list(range(65))}, "65 answers to one prompt"),
    ],
    ids=lambda each: json.dumps(each)[:50],
)
def test_a_ranking_that_cannot_be_read_is_refused(tokenizer, more, message):
    for transform in (
        PreferenceTransform(tokenizer, "chatml"),
        build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml"),
    ):
        with pytest.raises(RecordError, match=message):
            transform({"prompt": "Fish?"} | more)


def test_one_reference_value_cannot_stand_for_several_pairs(tmp_path, tokenizer):
    path = write_lines(tmp_path / "a.jsonl", [LAYOUTS["ms-swift"][0] | {"ref_chosen_logps": -1.0}])
    with pytest.raises(RecordError, match="it gives 2 pairs"):
        open_corpus(
            "preference",
            path,
            tmp_path,
            tokenizer=tokenizer,
            chat_template="chatml",
            fields={"ref_chosen_logps": "sample"},
        )


@pytest.mark.parametrize(
    ("verdicts", "expected"), [([False], []), ([True], [["Cod"]]), ([True, True], [["Cod"]]), ([False, False], [])]
)
def test_a_correct_answer_is_trained_and_a_wrong_one_is_not_whatever_the_others_are(tokenizer, verdicts, expected):
    chat = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")
    record = {"prompt": "Fish?", "responses": ["Cod", "Eel"][: len(verdicts)], "correct": verdicts}
    assert [targets_of(tokenizer, each) for each in chat(record)] == expected
