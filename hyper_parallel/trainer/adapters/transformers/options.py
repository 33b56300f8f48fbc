"""Which options of `TrainingArguments` and TRL's `SFTConfig` `PackedTrainer` reads itself, and which it refuses."""

from dataclasses import dataclass, fields
from typing import Any

from transformers import TrainingArguments

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.logger import logger


@dataclass
class SftOptions:
    """The options that `SFTConfig` adds and that are honoured. The defaults hold for plain `TrainingArguments`."""

    model_init_kwargs: dict[str, Any] | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    chat_template_path: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    dataset_text_field: str = "text"
    dataset_kwargs: dict[str, Any] | None = None
    dataset_num_proc: int | None = None
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    max_length: int | None = None
    shuffle_dataset: bool = False
    packing: bool = False
    packing_strategy: str = "bfd"
    eval_packing: bool | None = None
    padding_free: bool = False  # a micro-batch has no padding either way
    pad_to_multiple_of: int | str | None = None

    @classmethod
    def of(cls, args: TrainingArguments) -> "SftOptions":
        return cls(**{each.name: getattr(args, each.name) for each in fields(cls) if each.name in trl_fields(args)})


# These are refused unless they have their defaults. Each has the way on.
REFUSED = {
    "activation_offloading": "Set activation_checkpointing_kwargs={'offload': True}.",
    "auto_find_batch_size": "Set the batch size yourself.",
    "average_tokens_across_devices": "Leave it out: a step's loss is the mean over the targets of all ranks.",
    "data_collator": "Set completion_only_loss or assistant_only_loss, or pass a loader= with a dataloader.collate_fn.",
    "loss_type": "Pass compute_loss_func for another loss.",
    "truncation_mode": "Leave it out to keep each sample's beginning, or cut the samples yourself.",
}
# With a `loader=`, these settings of the loader decide what is learnt, in place of the options.
_LEARNT = {
    "train_dataset": "build_dataloader's dataset",
    "formatting_func": "data.data_transform",
    "assistant_only_loss": "data.train_on",
    "completion_only_loss": "data.train_on",
    "chat_template_path": "data.model_assets.chat_template",
    "dataset_text_field": "data.text_key",
    "dataset_kwargs": "data",
    "eos_token": "the tokenizer's eos_token",
}
# And these decide how the samples are batched.
_BATCHED = {
    "max_length": "packing.seq_len",
    "packing": "packing",
    "packing_strategy": "packing",
    "eval_packing": "packing",
    "padding_free": "dataloader.get_batch.flatten",
    "pad_to_multiple_of": "packing.seq_len",
    "dataset_num_proc": "task=prepare task.workers",
    "shuffle_dataset": "sampler",
    "train_sampling_strategy": "sampler",
    "data_seed": "seed",
    "per_device_train_batch_size": "dataloader.micro_batch_size",
    "per_device_eval_batch_size": "dataloader.micro_batch_size",
    "dataloader_drop_last": "dataloader.drop_last",
    "dataloader_num_workers": "dataloader.num_workers",
    "dataloader_persistent_workers": "dataloader.persistent_workers",
    "dataloader_prefetch_factor": "dataloader.prefetch_factor",
    "dataloader_multiprocessing_context": "dataloader.dataloader_kwargs",
}


def trl_fields(args: TrainingArguments) -> set[str]:
    """The names of the options that TRL's classes have added to `args`. There are none in plain `TrainingArguments`."""
    kinds = [kind for kind in type(args).__mro__ if kind.__module__.startswith("trl.")]
    return {each.name for kind in kinds for each in fields(kind)} - {each.name for each in fields(TrainingArguments)}


def check_options(args: TrainingArguments, arguments: dict[str, Any], loader: Any, valid_loader: Any) -> None:
    """Refuse what would be ignored. `arguments` are the trainer's own, and `loader` is None if it builds one."""
    if args.n_gpu > 1:
        raise ConfigError("One process sees several GPUs. Start it with torchrun, or set CUDA_VISIBLE_DEVICES.")
    given = {each.name: getattr(args, each.name) for each in fields(args) if getattr(args, each.name) != each.default}
    given = {name: value for name, value in (given | arguments).items() if value is not None}
    unknown = trl_fields(args) - {each.name for each in fields(SftOptions)}
    refused = dict.fromkeys(unknown, "It is newer than this release, or of another trainer than SFTTrainer.") | REFUSED
    if given.get("label_names", ["labels"]) != ["labels"]:
        refused["label_names"] = "Leave it out, or pass a loader= with fields and override compute_loss."
    if "loss" in args.include_for_metrics:
        refused["include_for_metrics"] = "Leave its 'loss' out, and take the loss from the logits."
    if args.eval_use_gather_object:
        refused["eval_use_gather_object"] = "Have preprocess_logits_for_metrics return tensors."
    if args.accelerator_config.split_batches:
        refused["accelerator_config"] = "Leave its split_batches out: batch sizes are for each device."
    if args.gradient_checkpointing_kwargs and "selective" in args.gradient_checkpointing_kwargs:
        refused["gradient_checkpointing_kwargs"] = "Leave its 'selective' out: whole layers are checkpointed."
    if loader is None:
        refused["chat_template"] = "Set the chat_template of processing_class, or chat_template_path."
        refused["ignore_data_skip"] = "Leave it out: a resume finds its place in the data without replaying it."
    else:
        refused |= {name: f"With loader=, {setting} decides. Leave it out." for name, setting in _LEARNT.items()}
    for name in sorted(given.keys() & refused):
        raise ConfigError(f"PackedTrainer does not take {name}. {refused[name]}")
    if loader is not None:
        _check_batching(args, given, loader, valid_loader)


def _check_batching(args: TrainingArguments, given: dict[str, Any], loader: Any, valid_loader: Any) -> None:
    if args.gradient_accumulation_steps not in (1, loader.micro_batches_per_step):
        raise ConfigError(
            f"gradient_accumulation_steps={args.gradient_accumulation_steps}, but a step of the loader has "
            f"{loader.micro_batches_per_step} micro-batches. Leave it out, and set dataloader.global_batch_size."
        )
    agreeing = {
        "max_length": loader.seq_len,
        "packing": loader.schedule.planner.strategy != "none",
        "per_device_train_batch_size": loader.micro_batch_size,
        "per_device_eval_batch_size": (valid_loader or loader).micro_batch_size,
        "dataloader_num_workers": loader.num_workers,
    }
    for name in sorted(given.keys() & _BATCHED):
        if given[name] == agreeing.get(name):
            continue
        if trl_fields(args):
            raise ConfigError(
                f"PackedTrainer does not take {name} beside loader=, where {_BATCHED[name]} decides. Leave it out, or "
                "pass train_dataset in place of the loader."
            )
        logger.warning("%s has no effect beside loader=, where %s decides.", name, _BATCHED[name])
