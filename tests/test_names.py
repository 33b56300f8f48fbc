"""The names and values that users' programs depend on. Their behaviour is tested beside each module."""

import dataclasses
import inspect
from importlib import import_module

import pytest

import hyper_parallel as hp
from hyper_parallel.data import constants
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.schema import PackingBinPlan, SampleKey
from hyper_parallel.trainer.config.data import DataLoaderConfig, DatasetConfig, ModelAssetsConfig

TEXT = {
    "build_tokenizer": "AutoTokenizer build_tokenizer",
    "chat_template": "ChatTemplate build_chat_template",
    "text_transform": "IdentityDataTransform PlaintextTransform TextConversationTransform build_text_transform",
    "build_dataset": "build_indexed_text_dataset build_online_iterable_dataset build_online_text_mapping_dataset",
}
NAMES = {
    "trainer.config.target": "Target",
    "distributed_data.data_constructor": "default_pack_fn default_collate_fn PackingDataConstructor",
    "data.registry": "DatasetRegistry build_dataset",
    "data.text": " ".join(TEXT.values()),
    **{f"data.text.{module}": names for module, names in TEXT.items()},
}
TOKEN_FIELDS = (
    *("input_ids", "labels", "attention_mask", "loss_mask", "position_ids", "text_position_ids"),
    *("router_attention_mask", "mm_token_type_ids", "token_types"),
)
MEDIA_FIELDS = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "audio_values")
VALUES = {
    "IGNORE_INDEX": -100,
    "PAD_TOKEN_ID": -1,
    "ROLE_SUPPORTED": ("system", "user", "assistant", "tool"),
    **{"IMAGE_INPUT_INDEX": -200, "VIDEO_INPUT_INDEX": -300, "AUDIO_INPUT_INDEX": -400},
    **{"IMAGE_OUTPUT_INDEX": -201, "VIDEO_OUTPUT_INDEX": -301, "AUDIO_OUTPUT_INDEX": -401},
    "TYPE2INDEX": {
        "input": {"image": -200, "video": -300, "audio": -400},
        "output": {"image": -201, "video": -301, "audio": -401},
    },
    "MODALITY": {"image", "video", "audio"},
    "ONLINE_SPLIT_NAMES": ("train", "valid", "test"),
    "ONLINE_SPLIT_COUNT": 3,
    "ONLINE_SOURCE_PATH_KEY": "__online_source_path__",
    "ONLINE_STOPPING_STRATEGIES": ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement"),
    "ONLINE_BLEND_STRATEGIES": ("local_weighted", "global_interleave"),
    "ONLINE_FILE_FORMATS": {".arrow": "arrow", ".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"},
    "DEFAULT_FIELD_PACK_DIMS": dict.fromkeys(TOKEN_FIELDS, -1) | dict.fromkeys(MEDIA_FIELDS, 0),
    "OMNI_CONCAT_FIELDS": MEDIA_FIELDS,
    "PACKING_METADATA_FIELDS": ("packing_length", "cu_seq_lens"),
    "OMNI_LOSS_INPUT_FIELDS": ("labels", "loss_mask", "stream_loss_mask"),
    "OMNI_INTERNAL_FIELDS": ("loss_mask", "stream_loss_mask", "cu_seq_lens", "packing_length"),
    "OMNI_CP_TOKEN_FIELDS": (*TOKEN_FIELDS, "stream_loss_mask"),
    "OMNI_CP_PAD_VALUES": {"labels": -100, "token_types": -1, "mm_token_type_ids": -1},
    "INDEX_HEADER": b"MMIDIDX\x00\x00",
    "INDEX_VERSION": 1,
    "INDEX_DTYPE_CODES": dict(
        enumerate(("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"), 1)
    ),
    "S3_PREFIX": "s3://",
    "MSC_PREFIX": "msc://",
    "DATASET_LOGGER_NAME": "hyper_parallel.data",
    "DATASET_LOG_FORMAT": "[%(asctime)s] [%(levelname)s] [%(filename)s:%(lineno)d] [rank:%(rank_id)d] \t> %(message)s",
    "DATASET_DATE_FORMAT": "%Y-%m-%d %H:%M:%S.%f",
    "TEXT_LAZY_EXPORTS": {
        name: f"hyper_parallel.data.text.{module}" for module, names in TEXT.items() for name in names.split()
    },
}


def test_the_constants_have_their_values():
    assert {name: getattr(constants, name) for name in VALUES} == VALUES


@pytest.mark.parametrize("path", NAMES)
def test_each_name_is_at_its_import_path(path):
    module = import_module(f"hyper_parallel.{path}")
    assert all(callable(getattr(module, name)) for name in NAMES[path].split())


def test_the_entry_points_and_the_formats_are_there():
    assert all(map(callable, (hp.compose_config, hp.build_dataloader, hp.pack_lengths)))
    assert {"indexed", "gpt", "text", "chat", "stream", "blend", "omni", "dummy"} <= set(DATASET_REGISTRY)


def test_the_config_classes_have_their_fields_and_defaults():
    def fields(config):
        return [(field.name, getattr(config, field.name)) for field in dataclasses.fields(config)]

    assert fields(ModelAssetsConfig()) == [("chat_template", None), ("tokenizer", None)]
    assert fields(DatasetConfig("a")) == [
        ("target", "a"),
        ("model_assets", ModelAssetsConfig()),
        ("data_transform", None),
    ]
    assert dict(fields(DataLoaderConfig("a"))) == {
        "target": "a",
        "collate_fn": None,
        "get_batch": None,
        "sampler_type": "single",
        "data_rearrange_map": None,
        "data_sharding": False,
        "use_background_prefetcher": False,
    }


def test_keys_bins_and_the_constructor_take_their_arguments():
    first, second = SampleKey(reader_rank=0, dataset_index=9), SampleKey(reader_rank=1, dataset_index=2)
    assert sorted({second, first, SampleKey(0, 9)}) == [first, second]
    assert PackingBinPlan(sample_keys=(first,), pack_tokens=3).oversized is False
    assert list(inspect.signature(PackingDataConstructor).parameters) == ["pack_fn", "collate_fn", "seq_len"]
