import copy
import itertools
import random

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, EmptySplitError, RecordError, StateError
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


def test_a_dataset_dict_gives_each_loader_its_own_split(build):
    datasets = pytest.importorskip("datasets")
    parts = {"train": RECORDS[:30], "validation": RECORDS[30:]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(own) for name, own in parts.items()})
    assert rows(build(dataset=splits)) == rows(build(dataset=RECORDS[:30]))
    assert rows(build(dataset=splits, split="valid")) == rows(build(dataset=RECORDS[30:], split="valid"))
    divided = {"split": "valid"}, ["data=chat", "data.split=[2,1]"]
    assert rows(build(*divided[1], dataset=parts, **divided[0])) == rows(
        build(*divided[1], dataset=RECORDS[:30], **divided[0])
    )
    with pytest.raises(EmptySplitError):
        build(dataset=splits, split="test")


def test_a_dict_of_datasets_is_the_blend_of_their_files(build, tmp_path):
    texts = [{"text": f"page {number}"} for number in range(30)]
    paths = write_lines(tmp_path / "chat.jsonl", RECORDS), write_lines(tmp_path / "web.jsonl", texts)
    files = [f"+data.sources.chat={{type:chat,path:{paths[0]}}}", f"+data.sources.web={{type:text,path:{paths[1]}}}"]
    weights = ["+data.sources.chat.weight=1", "+data.sources.web.weight=3"]
    both = {"chat": RECORDS, "web": texts}
    assert rows(build(dataset=both)) == rows(build("data=blend", dataset=both)) == rows(build("data=blend", *files))
    weighted = rows(build("data=blend", *files, *weights))
    weights.append("+data.sources.web.type=text")
    assert rows(build("data=blend", "+data.sources.chat.type=chat", *weights, dataset=both)) == weighted
    assert rows(build("data=blend", files[0], *weights, dataset={"web": (each["text"] for each in texts)})) == weighted


def test_the_sources_of_a_dict_take_the_options_of_the_data_section(build):
    halves = {"first": RECORDS[:20], "second": {"train": RECORDS[20:], "test": RECORDS}}

    def targets(loader):
        return sorted(label for batch in rows(loader) for row in batch for label in row if label != -100)

    options = ["data=chat", "data.train_on=all", "dataloader.drop_last=false"]
    assert targets(build(*options, dataset=halves)) == targets(build(*options, dataset=RECORDS))


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_an_iterable_that_shuffles_itself_is_saved_once_and_resumes_exactly(build, tmp_path, route):
    with build(*route, dataset=iter(RECORDS)) as loader:
        next(iter(loader))
        state = loader.state_dict()
        rest = rows(loader)
    again = build(*route, dataset=iter(random.Random(0).sample(RECORDS, len(RECORDS))))
    again.load_state_dict(state)
    assert rest and rows(again) == rest
    assert len(list(tmp_path.glob("cache/objects/[!.]*"))) == 1
    with build(*route, dataset=iter(RECORDS[1:])) as other, pytest.raises(StateError, match="other data"):
        other.load_state_dict(state)


def test_iterable_datasets_give_the_rows_of_their_list(build):
    from torch.utils.data import IterableDataset

    class Records(IterableDataset):
        def __len__(self):
            return len(RECORDS)

        def __iter__(self):
            return reversed(RECORDS)

    streamed = pytest.importorskip("datasets").Dataset.from_list(RECORDS).to_iterable_dataset()
    assert rows(build("sampler=single", dataset=streamed)) == rows(build("sampler=single", dataset=RECORDS))
    assert rows(build("sampler=single", dataset=Records())) == rows(build("sampler=single", dataset=RECORDS[::-1]))


def test_an_endless_iterable_meets_the_limit_and_leaves_no_file(build, tmp_path, monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.online.memory_records.MAX_ITERATED_RECORDS", 100)
    with pytest.raises(ConfigError, match="has not ended after 100 records"):
        build(dataset=itertools.cycle(RECORDS))
    assert not any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("overrides", "dataset", "cause"),
    [
        (["data=chat", "data.path=a.jsonl"], RECORDS, "both set"),
        (["data=gpt"], RECORDS, "cannot be given"),
        ([], {"train_sft": RECORDS, "test_sft": RECORDS}, "do not say which is train"),
        ([], {"prompt": ["a"], "completion": ["b"]}, "'prompt' may be a column"),
        (["data=blend"], RECORDS, "a dict from each source's name"),
        (["data=blend", "+data.sources.web.type=text"], {"wbe": RECORDS}, "not in data.sources.*web"),
        ([], "chats.jsonl", "must hold records"),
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
