"""What becomes of each kind of field when its sample is cut and packed, on both routes."""

import numpy as np
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.text import IdentityDataTransform
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from tests.corpus import make_loader, rows_of


class WithLengths(list):
    @property
    def lengths(self):
        return np.array([len(sample["input_ids"]) for sample in self])


ROUTES = {"direct": WithLengths, "exchange": list, "blend": lambda samples: BlendDataset({"a": WithLengths(samples)})}
on_every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def batches(dataset, field_dims=None, **options):
    constructor = build_constructor(
        FieldPacker(field_dims=field_dims), RowCollator(field_dims=field_dims), seq_len=4, dataset=dataset
    )
    options = {"seq_len": 4, "sampler_type": "single", "global_batch_size": 1, "constructor": constructor, **options}
    with make_loader(dataset, **options) as loader:
        return sorted(loader, key=rows_of), loader.stats


@on_every_route
@pytest.mark.parametrize("shape", [(1, 3), (2, 10), (10,)])
def test_a_value_of_the_whole_sample_comes_once_and_whole_when_it_is_split(route, shape):
    depth = np.arange(np.prod(shape)).reshape(shape)
    found, _ = batches(route([{"input_ids": list(range(10)), "depth": depth}]), {"depth": 0})
    assert [batch["depth"].tolist() for batch in found if "depth" in batch] == [depth.tolist()]


@on_every_route
@pytest.mark.parametrize("container", [list, tuple, np.array, lambda values: torch.tensor(values).bfloat16()])
def test_a_value_for_each_token_follows_its_token_into_each_piece(route, container):
    sample = {"input_ids": list(range(10)), "score": container([n / 2 for n in range(10)])}
    found, _ = batches(route([sample | {"position_ids": list(range(10))}]), {"score": -1})
    assert [batch["score"][0].tolist() for batch in found] == [[0, 0.5, 1, 1.5], [2, 2.5, 3, 3.5], [4, 4.5, 0, 0]]
    assert [batch["position_ids"][0, :2].tolist() for batch in found] == [[0, 1]] * 3


def test_a_users_own_pack_fn_gets_lists_cut_and_the_rest_whole():
    sample = {"input_ids": [1, 2, 3, 4, 5], "score": [6, 7, 8, 9, 10], "name": "abcde", "pair": [1, 2]}
    with make_loader([sample], seq_len=4, global_batch_size=1, constructor=PackingDataConstructor(seq_len=4)) as loader:
        pieces = [(list(piece["score"]), piece["name"], piece["pair"]) for ((piece,),) in loader]
    assert sorted(pieces) == [([6, 7, 8, 9], "abcde", [1, 2]), ([10], "abcde", [1, 2])]


@on_every_route
def test_media_spans_are_never_cut(route):
    early = {"input_ids": [1, -200, -200, 2, 3, 4], "pixel_values": np.ones((2, 1))}
    late = {"input_ids": [5, 6, 7, -200, -200, 8], "pixel_values": np.zeros((2, 1))}
    text = [{"input_ids": [9] * 4, "labels": [9] * 4}] * 40
    found, stats = batches(route([*text[:21], early, late, *text[21:]]), oversized="split")
    assert [(rows_of(batch), batch["pixel_values"].sum()) for batch in found if "pixel_values" in batch] == [
        ([(1, -200, -200, 2)], 2)
    ]
    assert (stats.dropped_samples, stats.dropped_tokens) == (1, 6)


def test_media_that_no_probe_met_are_refused_rather_than_cut():
    text = {"input_ids": [9] * 6, "labels": [9] * 6}
    late = {"input_ids": [5, 6, 7, -200, -200, 8], "pixel_values": np.zeros((2, 1))}
    with pytest.raises(DataError, match=r"Sample 1 has media.*Remove the dataset's lengths"):
        batches(WithLengths([text, late, *[text] * 200]), oversized="cut")


@on_every_route
@pytest.mark.parametrize("sample", [{"input_ids": [1, 2], "patches": 3}, {"input_ids": [-200, 2], "patches": 3}])
def test_max_patches_caps_a_plain_list_of_records(route, sample):
    assert len(batches(route([sample] * 4))[0]) == 2
    assert len(batches(route([sample] * 4), max_patches=5)[0]) == 4


@on_every_route
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_mask": [0.0, 0.5, 1.0]}, "other than 0 and 1.*stream_loss_mask"),
        ({"position_ids": [0, 1, 0]}, "position_ids do not count"),
        ({"position_ids": [7, 8, 9]}, "position_ids do not count"),
    ],
)
def test_what_a_row_cannot_hold_is_refused(route, fields, message):
    with pytest.raises(DataError, match=message):
        batches(route([{"input_ids": [1, 2, 3], **fields}]))


def test_get_batch_refuses_weights_from_a_users_collator():
    ids = torch.tensor([[1, 2]])
    with pytest.raises(DataError, match="other than 0 and 1"):
        GetBatch()({"input_ids": ids, "labels": ids, "position_ids": ids - 1, "loss_mask": torch.tensor([[1, 0.5]])})


@pytest.mark.parametrize("part", ["pack_fn", "collate_fn"])
def test_either_part_may_name_the_pad_id(part):
    overrides = ["data=dummy", "data.max_length=20", "packing=none", f"+dataloader.{part}.pad_id=7"]
    with hp.build_dataloader(hp.compose_config(overrides)) as loader:
        assert next(iter(loader))["input_ids"][0, 20:].unique().tolist() == [7]
    assert RowCollator()([FieldPacker(pad_id=7)([{"input_ids": [1]}], 2)])["input_ids"].tolist() == [[1, 7]]
    with pytest.raises(ConfigError, match=r"pad_id=7 and .*pad_id=8 differ"):
        build_constructor(FieldPacker(pad_id=7), RowCollator(pad_id=8), seq_len=4)


@pytest.mark.parametrize("mask", [[0, 2, 1], [0, 0.5, 1]])
def test_a_tokenised_record_with_weights_is_a_bad_record(mask):
    with pytest.raises(RecordError, match="loss_mask"):
        IdentityDataTransform()({"input_ids": [1, 2, 3], "loss_mask": mask})
