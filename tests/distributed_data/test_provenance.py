import pytest

from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import ConfigError
from tests.corpus import Measured, make_loader, take_steps
from tests.shards import KINDS, NAMES, documents, open_source, write_shards

PLACES = {
    token: (name, f"{name}{shard}", number)
    for name in NAMES
    for shard in range(4)
    for number, document in enumerate(documents(name, shard), 1)
    for token in document
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


@pytest.mark.parametrize("kinds", [("indexed",) * 3, KINDS])
@pytest.mark.parametrize("layout", [{}, {"flatten": True}, {"cp_rank": 1, "cp_size": 2}])
def test_every_target_is_traced_to_its_source_file_and_record_also_after_a_resume(folder, kinds, layout):
    def open_loader():
        dataset = BlendDataset({name: open_source(folder, kind, name) for name, kind in zip(NAMES, kinds, strict=True)})
        options = {"micro_batch_size": 4, "get_batch": GetBatch(**layout)}
        return make_loader(dataset, provenance=True, **options)

    first, loader = open_loader(), open_loader()
    take_steps(first, 2)
    loader.load_state_dict(first.state_dict())
    for batch in loader:
        (model_inputs, loss_inputs), origins = loader.get_batch(batch), loader.origins(batch)
        places = [(each.source, each.file.rpartition("/")[2].partition(".")[0], each.record) for each in origins]
        targets = loss_inputs["shift_labels"][loss_inputs["shift_labels"] != -100].tolist()
        assert [places[sample] for sample in loss_inputs["target_sample"]] == [PLACES[token] for token in targets]
        assert [loader.source_names[slot] for slot in loss_inputs["sample_source"]] == [each[0] for each in places]
        assert not [name for name in model_inputs if "sample" in name]


def test_without_the_option_batches_keep_their_keys_and_origins_says_what_to_set():
    loader = make_loader(Measured([5]))
    batch = next(iter(loader))
    assert not [name for name in [*batch, *loader.get_batch(batch)[1]] if "sample" in name]
    with pytest.raises(ConfigError, match=r"dataloader\.provenance=true"):
        loader.origins(batch)


def test_rows_of_an_unknown_layout_are_refused():
    with pytest.raises(ConfigError, match="provenance needs micro-batches that are dicts"):
        next(iter(make_loader(Measured([5]), provenance=True, constructor=None)))
