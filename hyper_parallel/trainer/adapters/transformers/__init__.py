"""The transformers `Trainer` over our loader, which also stands in for TRL's `SFTTrainer`."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import PretrainedConfig, Trainer, TrainerCallback, TrainingArguments, set_seed

from hyper_parallel.batching.context_slices import ContextSlices
from hyper_parallel.batching.get_batch import count_targets, loss_items
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.fields import layout_of
from hyper_parallel.data.text.build_tokenizer import build_tokenizer
from hyper_parallel.modeling.auxiliary import (
    auxiliary_loss,
    router_loss_weight,
    set_router_loss_weight,
    with_router_loss,
)
from hyper_parallel.modeling.loss import refuse_bad_answers, share_and_scores, target_weights
from hyper_parallel.modeling.patch import language_model
from hyper_parallel.modeling.prepare import ensure_prepared, form_of, prepare_for_loader, prepare_model
from hyper_parallel.trainer.adapters.accelerate import configure_deepspeed
from hyper_parallel.trainer.adapters.transformers import sft_model
from hyper_parallel.trainer.adapters.transformers.batches import (
    Batch,
    EpochBatches,
    EvaluationBatches,
    Means,
    TrainingBatches,
    gather_rows,
    rows_by_sample,
    split_inputs,
)
from hyper_parallel.trainer.adapters.transformers.options import SftOptions, check_options, trl_fields
from hyper_parallel.trainer.adapters.transformers.sft_loaders import SftLoaders, peek
from hyper_parallel.trainer.feed import STATE_KEY, check_ranks, micro_batch_counts
from hyper_parallel.trainer.launch.ranks import add_up
from hyper_parallel.trainer.models import config_context
from hyper_parallel.trainer.serving import keep_chat_template, trained_template


class PackedTrainer(Trainer):
    """A `Trainer` that computes no padding, and resumes at its place in the data on any number of ranks.

    With `train_dataset`, it takes the arguments of TRL's `SFTTrainer`, and builds loaders that give the same targets
    and batch sizes. `args` is an `SFTConfig`, of which each option is honoured or refused. With plain
    `TrainingArguments` it needs no TRL, and truncates nothing. `trainer.args` is then a copy.

    With `loader`, and `valid_loader`, those decide the batches and the epochs. Build them after `args`, which makes the
    process group. It sets `gradient_accumulation_steps` and `ignore_data_skip` on `args`. `processing_class`, by
    default the data's tokenizer, is given the data's chat template. Of several, `chat_template` names the one.
    Under the loader's `parallel.cp`, ranks divide each row, and `compute_loss_func`, `compute_metrics` and `predict()`
    are refused.

    An unset `max_steps` follows from `num_train_epochs` and the first epoch's length. With `max_steps` and a `loader`,
    logs count whole epochs. The loader's state is kept in each checkpoint's `trainer_state.json`. The model's
    `generation_config` is made to stop at the template's end of turn.

    `label_smoothing_factor`, `compute_loss_func`, `compute_metrics` and `predict()` make logits for every token. The
    last two get a row for each sample, and `compute_loss_func` must divide its sum by `num_items_in_batch`. A
    subclass's `compute_loss` finds all of `loss_inputs`, such as pairs and fields, in `inputs.loss_inputs`, and serves
    `evaluate()` too. Without one, pairs and answers that are labelled bad are refused. `use_liger_kernel` gives the
    model Liger's layers, and not its loss.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        loader: Any = None,
        valid_loader: Any = None,
        chat_template: Any = None,
        peft_config: Any = None,
        quantization_config: Any = None,
        formatting_func: Callable[[Any], str] | None = None,
        **options: Any,
    ) -> None:
        if loader is None and train_dataset is None:
            raise ConfigError("PackedTrainer needs a train_dataset, or a loader from hp.build_dataloader.")
        if args is None:
            from trl import SFTConfig

            args = SFTConfig()
        given = {
            "data_collator": data_collator,
            "train_dataset": train_dataset,
            "formatting_func": formatting_func,
            "chat_template": chat_template,
        }
        check_options(args, given, loader, valid_loader)
        sft, self._is_sft = SftOptions.of(args), loader is None or bool(trl_fields(args))
        set_seed(args.seed)  # for the weights of an adapter, and of new tokens
        model = sft_model.open_model(model, sft, quantization_config)
        if loader is None:
            args = copy.copy(args)  # so that another trainer does not inherit this one's max_steps
            processing_class = processing_class or sft_model.load_processing_class(model, sft)
        else:
            chat_template = chat_template or trained_template(loader.source, "PackedTrainer's chat_template")
            if processing_class is None and (chat_template is not None or sft.pad_token):
                processing_class = _tokenizer_of(loader.source)
        has_tokenizer = self._is_sft and processing_class is not None
        added_tokens = sft_model.configure_tokenizer(model, processing_class, sft) if has_tokenizer else []
        if peft_config is not None:
            model = sft_model.add_adapter(model, peft_config, args, added_tokens)
        if model is not None:
            if loader is not None:
                prepare_for_loader(model, loader)
            _prepare(model, bool(args.label_smoothing_factor or options.get("compute_loss_func")))
            if args.ddp_find_unused_parameters is None and getattr(getattr(model, "config", None), "sub_configs", None):
                args.ddp_find_unused_parameters = True  # a rank's rows may hold no media
        self._sft_loaders = None
        if loader is None:
            # NEFTune scales its noise by a row's width, and the form `packed` makes a mask of that width squared.
            joins = not args.neftune_noise_alpha and (model is None or getattr(form_of(model), "kind", "") != "packed")
            first, train_dataset = peek(train_dataset)
            self._sft_loaders = SftLoaders(args, sft, processing_class, first, formatting_func, joins)
            loader = self._sft_loaders.build(train_dataset, trains=True)
            chat_template = trained_template(loader.source, "chat_template_path")
        self.loader, self._chat_template, self._router_loss_weight = loader, chat_template, sft.router_aux_loss_coef
        epoch_steps = self._follow_loader(model, args, valid_loader)
        if eval_dataset is not None and valid_loader is not None:
            raise ConfigError("eval_dataset and valid_loader are both given, and each names the data. Leave one out.")
        held_out = eval_dataset if valid_loader is None else valid_loader
        has_metrics = options.get("compute_metrics") is not None
        for option in ("compute_loss_func", "compute_metrics"):
            if options.get(option) is not None:
                _refuse_slices(loader, option)
        super().__init__(
            model,
            args,
            train_dataset=train_dataset,
            eval_dataset=None if held_out is None else self._evaluation_batches(held_out, has_metrics),
            processing_class=processing_class,
            **options,
        )
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ConfigError(
                "PackedTrainer takes no tensor, context or sequence parallelism from Accelerate. To divide rows, pass "
                "a loader with parallel.cp. Or use it in a loop of your own, with mesh=accelerator.torch_device_mesh."
            )
        configure_deepspeed(self.accelerator, loader)
        set_router_loss_weight(self.model, self._router_loss_weight)
        # With this, and a count from get_batch_samples, the Trainer takes the loss as already weighted.
        self.model_accepts_loss_kwargs = True
        self._means, self._filled_batches = {"train": Means(), "eval": Means()}, 1
        self.add_callback(_FollowLoader(loader, epoch_steps))
        keep_chat_template(self.model, self.processing_class, loader.source, chat_template)

    def _follow_loader(self, model: Any, args: TrainingArguments, valid_loader: Any) -> float:
        """Check the loader, and give `args` its sizes. Returns the steps in an epoch, if they had to be counted."""
        loader, epoch_steps = self.loader, math.inf
        check_ranks(loader, args.world_size // loader.cp_size)
        if type(self).compute_loss is PackedTrainer.compute_loss:
            refuse_bad_answers([*loader.reader.fields.extras, *["pairs"] * loader.source.has_pairs])
        if isinstance(getattr(model, "config", None), PretrainedConfig) and (context := config_context(model.config)):
            for each in filter(None, (loader, valid_loader)):
                each.limit_samples(context)
        if args.max_steps <= 0 or self._sft_loaders is not None:
            try:
                epoch_steps = len(loader) / loader.micro_batches_per_step
            except TypeError:
                raise ConfigError("This data has no length that is known ahead. Set max_steps.") from None
        if args.max_steps <= 0:
            if len(micro_batch_counts(loader)) > 1:
                raise ConfigError("Phases change global_batch_size, so epochs differ in their steps. Set max_steps.")
            args.max_steps = math.ceil(args.num_train_epochs * epoch_steps)
        args.gradient_accumulation_steps, args.ignore_data_skip = loader.micro_batches_per_step, True
        if args.use_liger_kernel:
            # Liger's loss would replace the prepared `forward`, and `loss_share` already does its job.
            args.liger_kernel_config = (args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False}
        return epoch_steps

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        if self.loader.cp_size > 1:
            prepare_for_loader(model, self.loader)
        set_router_loss_weight(model, self._router_loss_weight)
        return model

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        # A callback may have set the blend's weights since the step's end.
        self.state.stateful_callbacks[STATE_KEY] = self.loader.state_dict()
        super()._save_checkpoint(*arguments, **options)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # `model_init` makes a new model for each run.
        keep_chat_template(self.model, self.processing_class, self.loader.source, self._chat_template)
        super()._save(output_dir, state_dict)
        config = getattr(self.model, "generation_config", None)
        if self._chat_template is not None and config is not None and self.args.should_save:
            config.save_pretrained(output_dir or self.args.output_dir)  # PEFT saves none with an adapter

    def get_train_dataloader(self) -> Any:
        # The Trainer bounds an epoch's micro-batches by this number, before `get_batch_samples` sets each step's own.
        self.args.gradient_accumulation_steps = max(micro_batch_counts(self.loader))
        return TrainingBatches(self.loader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if self.state.global_step >= self.state.max_steps:  # a finished run that was started again
            self.control.should_training_stop = True
            return [], None
        if isinstance(epoch_iterator, EpochBatches):
            num_batches = len(epoch_iterator.coming_step() or ())
            if num_batches != self.args.gradient_accumulation_steps and epoch_iterator.has_begun:
                # The Trainer steps by a count of micro-batches, which only a new epoch of its own starts anew.
                self.control.should_epoch_stop = True
                return [], None
            self.args.gradient_accumulation_steps = num_batches
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        if self._adds_router_loss:
            self._filled_batches = int(add_up(sum(_has_targets(each, each.loss_inputs) for each in batches))[0])
        return batches, batches[0]["num_items_in_batch"]

    @property
    def _adds_router_loss(self) -> bool:
        """TRL adds it unasked, and transformers only under `config.output_router_logits`."""
        return self._is_sft and bool(router_loss_weight(self.model))

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        if slices := ContextSlices.of(inputs.get("cp_token_index")):
            slices.note(prepared["cp_token_index"])
        if isinstance(inputs, Batch):
            prepared.loss_inputs = self._prepare_input(inputs.loss_inputs)
        return prepared

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        model_inputs, loss_inputs = split_inputs(inputs)
        if adds_router_loss := self._adds_router_loss:
            model_inputs = with_router_loss(model, model_inputs)
        if self.compute_loss_func is None and self.label_smoother is None:
            share, scores = share_and_scores(
                model, model_inputs, loss_inputs, auxiliary=False, entropy=self._is_sft, accuracy=True
            )
            auxiliary, is_top1, entropies = scores.auxiliary, scores.is_top1, scores.entropies
        else:
            share, auxiliary, is_top1, entropies = self._share_from_logits(model, model_inputs, loss_inputs)
        trains, targets = self.model.training, count_targets(loss_inputs)
        means = self._means["train" if trains else "eval"]
        for name, values in (("mean_token_accuracy", is_top1), ("entropy", entropies)):
            if values is not None:
                means.add(name, values.sum(), targets)
        if auxiliary is not None and (trains or self._is_sft):
            # TRL takes the plain mean over a step's micro-batches, and `loss_share` weighs them by their targets.
            is_plain_mean, is_filled = adds_router_loss and trains, _has_targets(model_inputs, loss_inputs)
            weight = is_filled / self._filled_batches if is_plain_mean else targets / loss_inputs["num_items_in_batch"]
            share = share + auxiliary * weight
            if adds_router_loss:
                means.add("aux_loss", auxiliary * is_filled / router_loss_weight(model), is_filled)
        return share * self.args.world_size

    def _share_from_logits(self, model: Any, model_inputs: Any, loss_inputs: Any) -> tuple[Any, Any, Any, Any]:
        """The share of another loss, the auxiliary loss to add, and `is_top1` and the entropy for each target."""
        option = "label_smoothing_factor" if self.compute_loss_func is None else "compute_loss_func"
        refuse_bad_answers(loss_inputs)
        if target_weights(loss_inputs) is not None:
            raise ConfigError(
                f"{option} would ignore the weights in stream_loss_mask. Unset it, or override compute_loss."
            )
        output = _all_logits(model, model_inputs, loss_inputs, option)
        targets, count = loss_inputs["shift_labels"], loss_inputs["num_items_in_batch"]
        logits, is_target = output["logits"][:, -targets.shape[1] :], targets != IGNORE_INDEX
        if self.compute_loss_func is None:
            share = self.label_smoother({"logits": logits.float()}, targets, num_items_in_batch=count)
            auxiliary = auxiliary_loss(language_model(model), output)
        elif "labels" not in loss_inputs or is_target[:, -1].any():
            raise ConfigError(
                "compute_loss_func shifts the labels itself, and would lose the last target of each row of data=gpt. "
                "Use data=indexed, or override compute_loss and read inputs['shift_labels']."
            )
        else:  # the function finds a router's loss in the output
            share, auxiliary = self.compute_loss_func(output, loss_inputs["labels"], num_items_in_batch=count), None
        scores = logits.detach()[is_target].float()
        entropies = torch.special.entr(scores.softmax(1)).sum(1) if self._is_sft else None
        return share, auxiliary, scores.argmax(1) == targets[is_target], entropies

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and "learning_rate" in logs:  # the training loop's own call, which every rank makes
            logs |= self._means["train"].take() | {"num_tokens": self.loader.cursor.total}
        super().log(logs, start_time)

    def _evaluation_batches(self, data: Any, by_sample: bool) -> Any:
        """The batches of a loader or a dataset, or those of each one in a dict."""
        if isinstance(data, Mapping):
            return {name: self._evaluation_batches(each, by_sample) for name, each in data.items()}
        if isinstance(data, EvaluationBatches | DataLoader):
            return data if isinstance(data, EvaluationBatches) else EvaluationBatches(data)
        if self._sft_loaders is None:
            raise ConfigError("Beside loader=, PackedTrainer evaluates on loaders. Build one with hp.build_dataloader.")
        return EvaluationBatches(self._sft_loaders.build(data, trains=False, by_sample=by_sample))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None and self.eval_dataset is None:
            raise ConfigError("There is nothing to evaluate on. Give PackedTrainer an eval_dataset or a valid_loader.")
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        return self._evaluation_batches(eval_dataset, by_sample=self.compute_metrics is not None)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        _refuse_slices(self.loader, "predict()")
        return self._evaluation_batches(test_dataset, by_sample=True)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The Trainer's loop, with means over all targets in place of its mean over batches."""
        self._means["eval"], samples = Means(), dataloader.loader.stats.samples_read
        self.gather_function = partial(gather_rows, self.accelerator)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        means = {"loss": math.nan} | self._means["eval"].take()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        return output._replace(num_samples=dataloader.loader.stats.samples_read - samples)

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[None, Any, Any]:
        prepared = self._prepare_inputs(inputs)
        model_inputs, loss_inputs = split_inputs(prepared)
        with self.compute_loss_context_manager():
            loss = self.compute_loss(model, prepared, num_items_in_batch=prepared["num_items_in_batch"])
            own, in_step = loss_items(loss_inputs, self.loader.cp_size)
            self._means["eval"].add("loss", loss.double() * in_step / self.args.world_size, own)
            if prediction_loss_only:
                return None, None, None
            output = _all_logits(model, model_inputs, loss_inputs, "compute_metrics or predict()")
        # The Trainer's loop reads the ids from `inputs` afterwards, for `include_for_metrics`.
        inputs["input_ids"], labels, logits = rows_by_sample(model_inputs, loss_inputs["labels"], output["logits"])
        return None, logits, labels


def _has_targets(model_inputs: Any, loss_inputs: Any) -> bool:
    """Whether the micro-batch has a target, in any of its context slices."""
    slices = ContextSlices.of(model_inputs.get("cp_token_index"))
    return count_targets(loss_inputs if slices is None else slices.whole) > 0


def _refuse_slices(loader: Any, option: str) -> None:
    if loader.cp_size > 1:
        raise ConfigError(f"{option} needs each sample's logits on one rank. Leave it out, or unset parallel.cp.")


def _all_logits(model: Any, model_inputs: Any, loss_inputs: Any, option: str) -> Any:
    """The model's output, with logits for every token."""
    if "shift_labels" not in loss_inputs:
        raise ConfigError(f"{option} needs a label for each token. Set packing.share_prefixes=false.")
    _prepare(model, is_called=True)
    return model(**model_inputs)


def _prepare(model: Any, is_called: bool) -> None:
    """With `is_called`, a loss calls the model directly, so the model must keep samples apart in every call."""
    if not ensure_prepared(model)[1].watches and is_called:
        prepare_model(model)


def _tokenizer_of(dataset: Any) -> Any:
    """The processor or tokenizer that made the dataset, to be saved with its chat template."""
    if (media := layout_of(dataset).processor) is not None:
        return media.processor
    tokenizer = dataset.tokenizer_name and build_tokenizer(dataset.tokenizer_name)
    if not tokenizer or len(tokenizer) != dataset.vocab_size:
        raise ConfigError("The data's chat template must be saved with its tokenizer. Pass that as processing_class.")
    return tokenizer


class _FollowLoader(TrainerCallback):
    """Ends epochs with the loader's, and keeps its state in `trainer_state.json`: a checkpoint has both or neither."""

    def __init__(self, loader: Any, epoch_steps: float) -> None:
        self.loader, self.epoch_steps, self.epoch = loader, epoch_steps, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if STATE_KEY in state.stateful_callbacks:
            self.loader.load_state_dict(state.stateful_callbacks[STATE_KEY])
        elif state.global_step:
            raise StateError("This checkpoint holds no loader state, as PackedTrainer did not write it.")
        self.epoch = self.loader.epoch

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[STATE_KEY] = self.loader.state_dict()
        if args.include_num_input_tokens_seen == "non_padding":  # the Trainer tells padding by the tokenizer's id
            state.num_input_tokens_seen = self.loader.cursor.total
        done = self.loader.cursor.epoch_step
        state.epoch = self.loader.epoch + done / max(self.epoch_steps, done + 1)
        control.should_epoch_stop |= self.loader.epoch != self.epoch
        self.epoch = self.loader.epoch
