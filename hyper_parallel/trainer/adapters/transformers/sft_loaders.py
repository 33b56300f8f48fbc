"""Builds loaders that give the samples, targets and batch sizes that `SFTTrainer` would."""

import itertools
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

from omegaconf import OmegaConf, flag_override
from transformers import TrainingArguments

from hyper_parallel.data.environment import using_cores
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.text.sft import SftTransform, has_media_parts, is_conversational, is_prompt_completion
from hyper_parallel.data.vocabulary import is_processor
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.schema import PackingBinPlan, SampleKey
from hyper_parallel.trainer.adapters.transformers.options import SftOptions
from hyper_parallel.trainer.build import build_dataloader, compose_config

_OVERSIZED = {"bfd": "truncate", "bfd_split": "split"}
_BALANCE = {"random": "step", "sequential": "none", "group_by_length": "window", "batch_rebalance": "lockstep"}
_IMAGE_COLUMNS, _OTHER_MEDIA_COLUMNS = {"image", "images"}, {"video", "videos", "audio", "audios"}
# With no max_length, a sample of any length has a row of its own, and this only scales the loader's estimates.
_NOMINAL_LENGTH = 2048


class UnpaddedConstructor(PackingDataConstructor):
    """With `joins`, all samples of a micro-batch lie in one row. Otherwise rows are as wide as the longest.

    The width is rounded up to a `multiple`.
    """

    pads_to_longest = True

    def __init__(self, pack_fn: Any, collate_fn: Any, *, seq_len: int, joins: bool, multiple: int) -> None:
        super().__init__(pack_fn, collate_fn, seq_len=seq_len)
        self.joins, self.multiple = joins, multiple

    def construct(self, plan: Sequence[PackingBinPlan], payloads: Mapping[SampleKey, Any]) -> Any:
        rows = [[payloads[key] for key in row.sample_keys] for row in plan]
        rows = [[sample for row in rows for sample in row]] if self.joins else rows
        width = max(1, *(sum(len(sample["input_ids"]) for sample in row) for row in rows))
        return self.collate_fn([self.pack_fn(row, width + -width % self.multiple) for row in rows])


class SftLoaders:
    """Makes a loader of each dataset that the trainer is given. The `first` training record tells their kind.

    Without `packing`, a row of the loader is one sample, so that batch sizes count samples as they do in TRL.
    `joins` then saves the padding, by laying a micro-batch's rows end to end.
    """

    def __init__(
        self,
        args: TrainingArguments,
        options: SftOptions,
        processing_class: Any,
        first: Mapping[str, Any],
        formatting_func: Callable[[Any], str] | None,
        joins: bool,
    ) -> None:
        self._args, self._options, self._processing_class, self._joins = args, options, processing_class, joins
        reading = dict(options.dataset_kwargs or {})
        self._is_prepared = reading.pop("skip_prepare_dataset", False)
        self._has_media = not _IMAGE_COLUMNS.isdisjoint(first) or (
            is_processor(processing_class) and (not _OTHER_MEDIA_COLUMNS.isdisjoint(first) or has_media_parts(first))
        )
        self._completion_only = options.completion_only_loss
        if self._completion_only is None:
            self._completion_only = is_prompt_completion(first)
        if formatting_func is not None and "input_ids" not in first and not self._completion_only:
            if "messages" in first and self._only_applies_the_template(formatting_func, first):
                formatting_func = None
            else:
                first = {options.dataset_text_field: formatting_func(first)}
        self._formatting_func, self._first = formatting_func, first
        for is_wrong, fault in self._faults(reading):
            if is_wrong:
                raise ConfigError(fault)
        if "completion_mask" in first and "labels" not in first and options.completion_only_loss is None:
            warn_once("As in SFTTrainer, completion_mask is used only under completion_only_loss=True.")

    def _only_applies_the_template(self, formatting_func: Callable[[Any], str], record: Any) -> bool:
        """Such a function's text must not be given a second start token and an end-of-text."""
        apply = self._processing_class.apply_chat_template
        return bool(self._processing_class.chat_template) and formatting_func(record) == apply(
            record["messages"], tokenize=False
        )

    def _faults(self, reading: Mapping[str, Any]) -> list[tuple[Any, str]]:
        options, first = self._options, self._first
        packs, is_tokenised = options.packing or options.eval_packing, "input_ids" in first
        return [
            (reading, f"dataset_kwargs takes only skip_prepare_dataset, and has {', '.join(reading)}."),
            (
                self._is_prepared and not (is_tokenised or self._has_media),
                "skip_prepare_dataset needs records with input_ids, or with images. Leave it out.",
            ),
            (
                self._formatting_func and (is_tokenised or self._has_media or self._completion_only),
                "formatting_func gives plain text, so it does not go with input_ids, media or completion_only_loss, "
                "which a prompt and a completion turn on. Leave it out, or set completion_only_loss=False.",
            ),
            (
                options.assistant_only_loss and not is_conversational(first),
                "assistant_only_loss needs conversations, and the first record is none. Leave it out.",
            ),
            (
                options.completion_only_loss and not {"prompt", "completion_mask", "labels"} & first.keys(),
                "completion_only_loss needs a prompt and a completion, or a completion_mask, and the first record has "
                "neither. Leave it out. For the answers in messages, set assistant_only_loss.",
            ),
            (
                options.dataset_text_field != "text" and (is_conversational(first) or is_prompt_completion(first)),
                f"dataset_text_field={options.dataset_text_field} would not be read, since the records also have "
                "messages, or a prompt and a completion. Leave it out, or remove those columns.",
            ),
            (packs and options.max_length is None, "packing fills rows of max_length tokens. Set max_length."),
            (
                packs and options.packing_strategy not in _OVERSIZED,
                f"PackedTrainer does not take packing_strategy={options.packing_strategy}, under which samples attend "
                "to each other. bfd_split loses no token either.",
            ),
        ]

    def build(self, dataset: Any, trains: bool, by_sample: bool = False) -> Any:
        """`by_sample` makes a batch size count samples whatever `eval_packing` says, which bounds the logits."""
        args, options = self._args, self._options
        packs = options.packing if trains or options.eval_packing is None else options.eval_packing
        keeps_order = args.train_sampling_strategy == "sequential" or not isinstance(dataset, Sized)  # as in TRL
        size = args.per_device_train_batch_size if trains else args.per_device_eval_batch_size
        length = None if self._is_prepared and not (packs or self._has_media) else options.max_length
        context = getattr(args, "dataloader_multiprocessing_context", None)
        multiple = options.pad_to_multiple_of if isinstance(options.pad_to_multiple_of, int) else 1
        settings = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "packing.strategy": "tight" if packs and not by_sample else "none",
            "packing.seq_len": length or _NOMINAL_LENGTH,
            "packing.oversized": _OVERSIZED[options.packing_strategy] if packs else "truncate" if length else "single",
            # Dealt in turn, the samples reach `compute_metrics` in the dataset's order.
            "packing.balance": _BALANCE[args.train_sampling_strategy] if trains else "none",
            "dataloader.sampler_type": "single" if keeps_order and not options.shuffle_dataset else "cyclic",
            "dataloader.micro_batch_size": size,
            "dataloader.global_batch_size": size
            * args.world_size
            * (args.gradient_accumulation_steps if trains else 1),
            "dataloader.drop_last": args.dataloader_drop_last,
            "dataloader.num_workers": args.dataloader_num_workers,
            "dataloader.pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            "dataloader.persistent_workers": args.dataloader_persistent_workers,
            "dataloader.prefetch_factor": args.dataloader_prefetch_factor,
            "dataloader.dataloader_kwargs": {} if context is None else {"multiprocessing_context": context},
            "dataloader.device": str(args.device),
            "dataloader.constructor": {"_target_": UnpaddedConstructor, "joins": self._joins, "multiple": multiple},
        }
        if self._has_media:
            settings["data.train_on"] = "assistant" if self._completion_only or options.assistant_only_loss else "all"
        else:
            settings["data.data_transform"] = {"_target_": self._transform}
        cfg = compose_config(["data=omni" if self._has_media else "data=text"])
        with flag_override(cfg, "allow_objects", True):
            for key, value in settings.items():
                OmegaConf.update(cfg, key, value, merge=False)
        with using_cores(options.dataset_num_proc):
            return build_dataloader(
                cfg, "train" if trains else "valid", dataset=self._format(dataset), tokenizer=self._processing_class
            )

    def _format(self, dataset: Any) -> Any:
        if self._formatting_func is None:
            return dataset
        if isinstance(dataset, Mapping):
            return {name: self._format(own) for name, own in dataset.items()}
        return map(self._formatted, dataset)

    def _formatted(self, record: Any) -> dict[str, Any]:
        assert self._formatting_func is not None
        return {self._options.dataset_text_field: self._formatting_func(record)}

    def _transform(self) -> SftTransform:
        options, template = self._options, None
        if options.assistant_only_loss:
            from trl import get_training_chat_template

            with suppress(ValueError):  # TRL has no version of this template with generation tags
                template = get_training_chat_template(self._processing_class, require_prefix_preservation=False)
        return SftTransform(
            self._processing_class,
            is_chat=is_conversational(self._first) and "input_ids" not in self._first,
            dataset_text_field=options.dataset_text_field,
            completion_only_loss=bool(self._completion_only),
            assistant_only_loss=options.assistant_only_loss,
            training_template=template,
        )


def peek(dataset: Any) -> tuple[Mapping[str, Any], Any]:
    """The first record of a dataset, or of a dict of them, and the dataset to read from now on.

    That is another object only for a generator, which has given up its record.
    """
    if isinstance(dataset, Mapping):
        name = "train" if "train" in dataset else next(iter(dataset), None)
        if name is None:
            return {}, dataset
        first, own = peek(dataset[name])
        return first, dataset if own is dataset[name] else {**dataset, name: own}
    head = list(itertools.islice(records := iter(dataset), 1))
    first = head[0] if head else {}
    first = {"messages": first} if isinstance(first, list) and first and isinstance(first[0], Mapping) else first
    return first if isinstance(first, Mapping) else {}, itertools.chain(
        head, records
    ) if records is dataset else dataset
