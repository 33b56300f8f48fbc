"""Fixed names and values that users' programs and stored data depend on."""

IGNORE_INDEX = -100
# Padding where no pad id is known. It reaches a model as id 0 and is never a target.
PAD_TOKEN_ID = -1

ROLE_SUPPORTED = ("system", "user", "assistant", "tool")

IMAGE_INPUT_INDEX = -200
VIDEO_INPUT_INDEX = -300
AUDIO_INPUT_INDEX = -400
IMAGE_OUTPUT_INDEX = -201
VIDEO_OUTPUT_INDEX = -301
AUDIO_OUTPUT_INDEX = -401
TYPE2INDEX = {
    "input": {"image": IMAGE_INPUT_INDEX, "video": VIDEO_INPUT_INDEX, "audio": AUDIO_INPUT_INDEX},
    "output": {"image": IMAGE_OUTPUT_INDEX, "video": VIDEO_OUTPUT_INDEX, "audio": AUDIO_OUTPUT_INDEX},
}
MODALITY = set(TYPE2INDEX["input"])

ONLINE_SPLIT_NAMES = ("train", "valid", "test")
ONLINE_SPLIT_COUNT = len(ONLINE_SPLIT_NAMES)
ONLINE_SOURCE_PATH_KEY = "__online_source_path__"
ONLINE_STOPPING_STRATEGIES = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")
ONLINE_BLEND_STRATEGIES = ("local_weighted", "global_interleave")
ONLINE_FILE_FORMATS = {".arrow": "arrow", ".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}

_TOKEN_FIELDS = (
    "input_ids",
    "labels",
    "attention_mask",
    "loss_mask",
    "position_ids",
    "text_position_ids",
    "router_attention_mask",
    "mm_token_type_ids",
    "token_types",
)
OMNI_CONCAT_FIELDS = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "audio_values")
DEFAULT_FIELD_PACK_DIMS = dict.fromkeys(_TOKEN_FIELDS, -1) | dict.fromkeys(OMNI_CONCAT_FIELDS, 0)
PACKING_METADATA_FIELDS = ("packing_length", "cu_seq_lens")
OMNI_LOSS_INPUT_FIELDS = ("labels", "loss_mask", "stream_loss_mask")
OMNI_INTERNAL_FIELDS = ("loss_mask", "stream_loss_mask", "cu_seq_lens", "packing_length")
OMNI_CP_TOKEN_FIELDS = (*_TOKEN_FIELDS, "stream_loss_mask")
OMNI_CP_PAD_VALUES = {"labels": IGNORE_INDEX, "token_types": -1, "mm_token_type_ids": -1}

INDEX_HEADER = b"MMIDIDX\x00\x00"
INDEX_VERSION = 1
INDEX_DTYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float64", 7: "float32", 8: "uint16"}

S3_PREFIX = "s3://"
MSC_PREFIX = "msc://"

DATASET_LOGGER_NAME = "hyper_parallel.data"
DATASET_LOG_FORMAT = "[%(asctime)s] [%(levelname)s] [%(filename)s:%(lineno)d] [rank:%(rank_id)d] \t> %(message)s"
DATASET_DATE_FORMAT = "%Y-%m-%d %H:%M:%S.%f"

TEXT_LAZY_EXPORTS = {
    name: f"hyper_parallel.data.text.{module}"
    for module, names in {
        "build_tokenizer": ("AutoTokenizer", "build_tokenizer"),
        "chat_template": ("ChatTemplate", "build_chat_template"),
        "text_transform": (
            "IdentityDataTransform",
            "PlaintextTransform",
            "TextConversationTransform",
            "build_text_transform",
        ),
        "build_dataset": (
            "build_indexed_text_dataset",
            "build_online_iterable_dataset",
            "build_online_text_mapping_dataset",
        ),
    }.items()
    for name in names
}
