import copy

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, RecordError, StateError
from hyper_parallel.data.text import build_tokenizer
from tests.data.text.corpora import write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer

RECORDS = [{"prompt": f"what is {number}?", "completion": f"it is {number}"} for number in range(40)]
ROUTES = [["data=chat"], ["data=chat", "data.cache=false"], ["data=stream", "data.kind=chat"]]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def build(tmp_path, tokenizer):
    def build(*overrides, split="train", **objects):
        shape = ["packing.seq_len=64", "dataloader.global_batch_size=2", "data.model_assets.chat_template=chatml"]
        cfg = hp.compose_config([*overrides, *shape, f"cache_dir={tmp_path}/cache"])
        return hp.build_dataloader(cfg, split, **{"tokenizer": tokenizer} | objects)

    return build


def rows(loader):
    with loader:
        return [batch["labels"].tolist() for batch in loader]


def test_a_list_and_a_table_are_their_file_and_share_one_cache_entry(build, tmp_path):
    table = pytest.importorskip("datasets").Dataset.from_list(RECORDS)
    from_list = rows(build("data=chat", dataset=RECORDS))
    assert from_list == rows(build(dataset=table.select(range(39, -1, -1)).select(range(39, -1, -1))))
    assert len(list(tmp_path.glob("cache/prepared/[!.]*"))) == 1
    assert from_list == rows(build("data=chat", f"data.path={write_lines(tmp_path / 'a.jsonl', RECORDS)}"))


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_state_knows_the_records_and_the_tokenizer_by_content(build, tokenizer, route):
    with build(*route, dataset=RECORDS) as loader:
        next(iter(loader))
        state = loader.state_dict()
        rest = rows(loader)
    same = build(*route, dataset=copy.deepcopy(RECORDS), tokenizer=copy.deepcopy(tokenizer))
    same.load_state_dict(state)
    assert rest and rows(same) == rest
    edited, extended = copy.deepcopy(RECORDS), copy.deepcopy(tokenizer)
    edited[1]["completion"] = "it is 2"
    extended.add_tokens(["what is"])
    for objects in ({"dataset": edited}, {"dataset": RECORDS, "tokenizer": extended}):
        with build(*route, **objects) as other, pytest.raises(StateError, match="other data"):
            other.load_state_dict(state)


def test_a_list_may_hold_bare_texts_or_ids_and_be_any_split(build, tokenizer):
    ids = [*tokenizer.encode("the answer"), tokenizer.eos_token_id]
    assert rows(build(dataset=["the answer"], split="valid")) == rows(build(dataset=[ids]))
    with pytest.raises(RecordError, match="record 2 of the dataset: it has no column text"):
        build(dataset=[{"text": "a"}, {"id": "b"}])


@pytest.mark.parametrize(
    ("overrides", "dataset", "cause"),
    [
        (["data=chat", "data.path=a.jsonl"], RECORDS, "both set"),
        (["data=gpt"], RECORDS, "cannot be given"),
        ([], {"train": RECORDS}, "Pass one split"),
        ([], iter(RECORDS), "must have a length"),
        ([], [{"text": "a", "lock": object()}], "Record 1 of the dataset cannot be recognised"),
    ],
)
def test_what_cannot_be_read_is_refused(build, overrides, dataset, cause):
    with pytest.raises(ConfigError, match=cause):
        build(*overrides, dataset=dataset)


@pytest.mark.slow
def test_a_changed_processor_and_images_in_memory_are_what_is_trained_on(build, cache_dir):
    image = pytest.importorskip("PIL.Image").new("RGB", (56, 56))
    from hyper_parallel.data.omni.demo import demo_processor
    from hyper_parallel.data.omni.loading import load_processor

    processor = load_processor(build_tokenizer(demo_processor(str(cache_dir))))
    records = [{"prompt": "<image>What is it?", "completion": "Night.", "images": [image]}]

    def pixels():
        cfg = hp.compose_config(["data=omni", "dataloader.global_batch_size=1", f"cache_dir={cache_dir}"])
        with hp.build_dataloader(cfg, dataset=records, tokenizer=processor) as loader:
            return next(iter(loader))["pixel_values"].unique().tolist(), loader.fingerprints()["data"]

    before = pixels()
    processor.image_processor.do_normalize = False
    after = pixels()
    assert before[0] != after[0] == [0.0] and before[1] != after[1]
    assert rows(build("data=chat", dataset=RECORDS, tokenizer=processor))
