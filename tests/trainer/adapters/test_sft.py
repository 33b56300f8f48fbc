"""PackedTrainer in place of TRL's SFTTrainer, which is the oracle."""

import copy
import json
import os
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.text.sft import SftTransform
from hyper_parallel.trainer.adapters.transformers import PackedTrainer
from hyper_parallel.trainer.adapters.transformers.options import REFUSED, SftOptions
from hyper_parallel.trainer.models import build_tiny_model
from tests.examples.training import as_under_torchrun, samples_of, weights
from tests.modeling.families import tiny_model
from tests.ranks import run_ranks

datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))
pytestmark = pytest.mark.slow

SETTINGS = {"optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "bf16": False, "save_strategy": "no"}
SETTINGS |= {"logging_steps": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential", "disable_tqdm": True}
PAIRS = [("Count to " + "one " * size, "two " * (8 - size) + "three.") for size in range(1, 8)]
TURNS = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in PAIRS]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
RECORDS = {
    "messages": [{"messages": turns + TURNS[0] * (number % 2)} for number, turns in enumerate(TURNS)],
    "chat pairs": [{"prompt": TURNS[0] + turns[:1], "completion": turns[1:]} for turns in TURNS],
    "text pairs": [{"prompt": asked, "completion": said} for asked, said in PAIRS],
    "text": [{"text": asked, "body": said} for asked, said in PAIRS],
    "ids": [{"input_ids": list(range(5, 9 + n)), "completion_mask": [0] * 3 + [1] * (n + 1)} for n in range(7)],
    "labels": [{"input_ids": list(range(5, 9 + n)), "labels": [-100] * 3 + list(range(8, 9 + n))} for n in range(7)],
    "tools": [
        {"messages": [turns[0], CALL, {"role": "tool", "content": "2"}, turns[1]], "tools": json.dumps(TOOLS)}
        for turns in TURNS
    ],
}
QWEN3 = str(Path(trl.__file__).parent / "chat_templates/qwen3.jinja")


@pytest.fixture(autouse=True)
def own_environment(cache_dir):
    # Without CI, TRL reports its use to the hub.
    with mock.patch.dict(os.environ, CI="1", HYPER_PARALLEL_CACHE=str(cache_dir)):
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_tokenizer(cache_dir))
    tokenizer.save_pretrained(folder)
    build_tiny_model(vocab_size=len(tokenizer), hidden_size=16, layers=1, seq_len=2048).save_pretrained(folder)
    return folder


def trainer_of(kind, base, records="messages", arguments=None, model=None, **settings):
    dataset = datasets.Dataset.from_list(RECORDS[records] if isinstance(records, str) else records)
    args = trl.SFTConfig(str(base / "out"), **SETTINGS | settings)
    return kind(copy.deepcopy(model) or str(base), args, train_dataset=dataset, **copy.deepcopy(arguments or {}))


def both(*arguments, **settings):
    return [trainer_of(kind, *arguments, **settings) for kind in (PackedTrainer, trl.SFTTrainer)]


def logs(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


def assert_same_training(ours, theirs, names=("loss", "grad_norm", "learning_rate", "num_tokens")):
    before = weights(ours.model)
    for trainer in (ours, theirs):
        trainer.train()
    for name in names:
        assert logs(ours, name) == pytest.approx(logs(theirs, name), rel=1e-4) and logs(ours, name)
    assert np.abs(weights(ours.model) - before).max() > 1e-4
    np.testing.assert_allclose(weights(ours.model), weights(theirs.model), atol=1e-5)


def samples_in(loader):
    """Each sample's ids, and its labels after the first."""
    found = []
    for batch in loader:
        labelled = zip(samples_of(batch), samples_of(batch | {"input_ids": batch["labels"]}), strict=True)
        found += [(ids.tolist(), labels[1:].tolist()) for ids, labels in labelled]
    return found


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("records", "settings"),
    [
        ("chat pairs", {"max_length": 60}),
        ("tools", {"assistant_only_loss": True, "chat_template_path": QWEN3}),
        exhaustive("text pairs", {}),
        exhaustive("messages", {}),
        exhaustive("messages", {"assistant_only_loss": True, "chat_template_path": QWEN3, "max_length": None}),
        exhaustive("chat pairs", {"completion_only_loss": False}),
        exhaustive("chat pairs", {"assistant_only_loss": True, "chat_template_path": QWEN3}),
        exhaustive("text pairs", {"completion_only_loss": False, "eos_token": "<|im_start|>"}),
        exhaustive("text pairs", {"max_length": 12}),
        exhaustive("text", {"max_length": 8, "dataset_num_proc": 1}),
        exhaustive("text", {"dataset_text_field": "body"}),
        exhaustive("text", {"arguments": {"formatting_func": lambda record: record["body"] + record["text"]}}),
        exhaustive("ids", {}),
        exhaustive("ids", {"completion_only_loss": True}),
        exhaustive("labels", {"max_length": 6}),
        exhaustive("labels", {"max_length": 6, "dataset_kwargs": {"skip_prepare_dataset": True}}),
    ],
)
def test_each_sample_has_the_ids_and_the_targets_that_trl_gives_it(base, records, settings):
    ours, theirs = both(base, records, **settings)
    expected = [(record["input_ids"], record["labels"][1:]) for record in theirs.train_dataset]
    assert samples_in(ours.loader) == expected
    for name in ("chat_template", "eos_token", "pad_token"):
        assert getattr(ours.processing_class, name) == getattr(theirs.processing_class, name)


def test_a_lora_script_takes_the_same_steps_and_logs_the_same_figures_with_no_padding(base):
    lora = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")}
    # An untrained model with tied weights predicts the token that it was given, so repeats make it partly right.
    ours, theirs = both(base, "chat pairs", lora, per_device_train_batch_size=3, max_steps=4)
    assert_same_training(ours, theirs, ("loss", "grad_norm", "num_tokens", "mean_token_accuracy", "entropy", "epoch"))
    assert 0 < logs(ours, "mean_token_accuracy")[0] < 1
    assert all(batch["input_ids"].numel() == batch["packing_length"].sum() for batch in ours.loader)


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "router_aux_loss_coef": 0.5},
        exhaustive({"per_device_train_batch_size": 4}),
        exhaustive({"per_device_train_batch_size": 4, "router_aux_loss_coef": 0.0, "pad_to_multiple_of": 16}),
        exhaustive({"packing": True, "max_length": 1024, "padding_free": True, "router_aux_loss_coef": 0.0}),
    ],
)
def test_a_mixture_of_experts_gets_trls_auxiliary_loss(base, settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = tiny_model("mixtral", vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=1024)
    ours, theirs = both(base, "messages", {"processing_class": tokenizer}, model, **settings)
    assert_same_training(ours, theirs, ["loss", "grad_norm", *["aux_loss"] * theirs.aux_loss_enabled])
    held_out = datasets.Dataset.from_list(RECORDS["messages"])
    assert ours.evaluate(held_out)["eval_loss"] == pytest.approx(theirs.evaluate(held_out)["eval_loss"])
    assert not ours.model.config.output_router_logits


def test_label_smoothing_keeps_the_auxiliary_loss(base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = tiny_model("mixtral", vocab_size=len(tokenizer), num_hidden_layers=1, router_aux_loss_coef=0.5)
    ours, theirs = both(base, "text pairs", {"processing_class": tokenizer}, model, label_smoothing_factor=0.2)
    for trainer in (ours, theirs):
        trainer.train()
    assert logs(ours, "loss")[0] == pytest.approx(logs(theirs, "loss")[0] + 0.5 * logs(theirs, "aux_loss")[0])
    assert logs(ours, "entropy") == pytest.approx(logs(theirs, "entropy"))


def count_right(prediction):
    is_target = prediction.label_ids[:, 1:] != -100
    right = (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]) & is_target
    # Weighted by place, so that the samples' order counts too.
    return {"right": right.sum(), "targets": is_target.sum(1) @ np.arange(1, len(is_target) + 1)}


METRICS = {"compute_metrics": count_right, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}


def test_compute_metrics_and_predict_get_a_row_for_each_sample(base):
    held_out = {name: datasets.Dataset.from_list(RECORDS["text pairs"][:size]) for name, size in (("a", 7), ("b", 2))}
    ours, theirs = both(base, "text pairs", METRICS | {"eval_dataset": held_out}, per_device_eval_batch_size=3)
    found, expected = ours.evaluate(), theirs.evaluate()
    for name in ("a_right", "a_targets", "b_right", "b_loss"):
        assert found[f"eval_{name}"] == pytest.approx(expected[f"eval_{name}"])
    assert found["eval_a_right"] / found["eval_a_mean_token_accuracy"] == pytest.approx(
        sum(np.count_nonzero(np.array(record["labels"]) != -100) for record in theirs.eval_dataset["a"])
    )
    predicted = ours.predict(held_out["a"])
    np.testing.assert_array_equal(predicted.label_ids, theirs.predict(theirs.eval_dataset["a"]).label_ids)


@pytest.mark.exhaustive
def test_metrics_by_batch_are_told_which_batch_is_the_last(base):
    def count(prediction, compute_result):
        seen.append((len(prediction.inputs["input_ids"]), compute_result))
        return {}

    seen, settings = [], {"batch_eval_metrics": True, "include_for_metrics": ["inputs"]}
    trainer = trainer_of(
        PackedTrainer, base, "text", {"compute_metrics": count}, per_device_eval_batch_size=3, **settings
    )
    trainer.evaluate(RECORDS["text"])
    assert seen == [(3, False), (3, False), (1, True)]


@pytest.mark.parametrize("strategy", ["bfd", exhaustive("bfd_split")])
def test_under_packing_a_batch_counts_rows_of_max_length_which_keep_what_trls_do(base, strategy):
    settings = {"packing": True, "packing_strategy": strategy, "max_length": 12, "per_device_train_batch_size": 2}
    ours, theirs = both(base, "text", **settings)
    rows = (np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1]) for row in theirs.train_dataset)
    assert sorted(ids for ids, _ in samples_in(ours.loader)) == sorted(ids.tolist() for row in rows for ids in row)
    assert len(ours.loader) <= len(theirs.get_train_dataloader())


@pytest.mark.exhaustive
def test_a_cloned_template_brings_its_tokens_which_are_trained_beside_the_adapter(base, tmp_path):
    source = transformers.AutoTokenizer.from_pretrained(base)
    source.add_tokens(["<turn>"], special_tokens=True)
    source.chat_template = source.chat_template.replace("<|im_start|>", "<turn>")
    source.save_pretrained(tmp_path)
    lora = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    untied = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1, tie_word_embeddings=False)
    arguments = lora | {"processing_class": tokenizer}
    assert_same_training(*both(base, "messages", arguments, untied, chat_template_path=str(tmp_path)))
    tied = trainer_of(PackedTrainer, base, "messages", lora, chat_template_path=str(tmp_path))
    before = tied.model.get_input_embeddings()(torch.tensor(len(tokenizer)))
    tied.train()
    assert not tied.model.get_input_embeddings()(torch.tensor(len(tokenizer))).equal(before)


def test_without_trl_it_takes_training_arguments_and_a_list_and_cuts_nothing(base, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    args = transformers.TrainingArguments(tmp_path, **SETTINGS | {"train_sampling_strategy": "random"})
    texts = ["one two " * 1500, *(asked for asked, _ in PAIRS)]
    trainer = PackedTrainer(base, args, train_dataset=texts)
    found = [trainer.processing_class.decode(ids[:-1]) for ids, _ in samples_in(trainer.loader)]
    assert sorted(found) == sorted(texts) and found != texts
    assert (args.max_steps, trainer.args.max_steps) == (-1, 1)


@pytest.mark.parametrize("kind", ["generator", exhaustive("iterable"), exhaustive("splits"), exhaustive("formatted")])
def test_other_kinds_of_dataset_lose_no_record(base, kind):
    table = datasets.Dataset.from_list([record | {"prompt": "unused"} for record in RECORDS["messages"]])
    args = trl.SFTConfig(str(base / "out"), **SETTINGS, max_steps=1)
    given = {"generator": iter(table), "iterable": table.to_iterable_dataset(), "splits": {"train": table}}
    expected = trainer_of(PackedTrainer, base)
    tokenizer = expected.processing_class
    formatting = {"formatting_func": lambda record: tokenizer.apply_chat_template(record["messages"], tokenize=False)}
    trainer = PackedTrainer(base, args, None, given.get(kind, table), **formatting if kind == "formatted" else {})
    assert samples_in(trainer.loader) == samples_in(expected.loader)


@pytest.mark.exhaustive
@pytest.mark.parametrize("completion_only", [False, True])
def test_images_give_the_ids_and_pixels_of_trl_and_no_placeholder_is_a_target(tmp_path, cache_dir, completion_only):
    from PIL import Image

    with hp.build_dataloader(hp.compose_config(["data=omni", f"cache_dir={cache_dir}"])) as loader:
        model, processor = build_tiny_model(dataset=loader.source), loader.source.media_layout.processor.processor
    images = [[Image.new("RGB", (56, 56 + 28 * number), (number * 40, 0, 0))] for number in range(3)]
    records = [
        {"prompt": turns[:1], "completion": turns[1:], "images": own} for turns, own in zip(TURNS, images, strict=False)
    ]
    settings = {"completion_only_loss": completion_only, "per_device_train_batch_size": 1}
    ours, theirs = both(tmp_path, records, {"processing_class": processor}, model, **settings)
    for batch, expected in zip(ours.loader, theirs.get_train_dataloader(), strict=True):
        model_inputs, loss_inputs = ours.loader.get_batch(batch)
        for name in ("input_ids", "pixel_values"):
            torch.testing.assert_close(model_inputs[name], expected[name])
        # The processor's added tokens are an image's marks. The line break after the last turn is left aside.
        labels = expected["labels"].masked_fill(expected["labels"] >= processor.tokenizer.vocab_size, -100)
        assert loss_inputs["labels"][0, 1:-1].equal(labels[0, 1:-1])
    ours.train()
    assert len(logs(ours, "loss")) == 3


@pytest.mark.exhaustive
def test_records_that_trl_would_misread_or_refuse_are_read_as_under_data_chat(base):
    names = {"user": "human", "assistant": "gpt"}
    shared = [{"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in turns]} for turns in TURNS]
    trainer = trainer_of(PackedTrainer, base, shared, assistant_only_loss=True)
    cfg = hp.compose_config(["data=chat", "sampler=single", "packing=none"])
    with hp.build_dataloader(cfg, dataset=shared, tokenizer=trainer.processing_class) as loader:
        assert samples_in(trainer.loader) == samples_in(loader)


@pytest.mark.parametrize("columns", [lambda x: {"messages": x}, lambda x: {"prompt": x[:-1], "completion": x[-1:]}])
def test_a_trace_that_trl_would_misread_gives_the_sample_of_its_usual_form(base, columns):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = Path(QWEN3).read_text()
    transform, (asked, said) = SftTransform(tokenizer, is_chat=True, completion_only_loss=True), TURNS[0]

    def read(*turns):
        return transform(columns([asked, *turns]))[0]["input_ids"].tolist()

    def calling(arguments, *names):
        return CALL | {"tool_calls": [{"id": x, "function": {"name": x, "arguments": arguments}} for x in names]}

    first, second = ({"role": "tool", "content": name, "tool_call_id": name} for name in "fg")
    assert read(calling({}, "f", "g"), second, first, said) == read(calling({}, "f", "g"), first, second, said)
    usual = read(calling({"a": "ø"}, "f"), first, said)
    assert read(calling(json.dumps({"a": "ø"}), "f"), first, said) == usual
    assert read({"role": "tool_call", "name": "f", "arguments": {"a": "ø"}}, first, said) == usual
    for flagged in (said, {"from": "gpt", "value": "a"}):
        with pytest.raises(DataError, match="flags an answer"):
            read(flagged | {"weight": 0})


def test_tool_calls_that_the_template_would_leave_out_are_refused(base, tmp_path):
    (path := tmp_path / "bare.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    with pytest.raises(DataError, match=r"leaves out its tool.*chat_template_path"):
        trainer_of(PackedTrainer, base, "tools", chat_template_path=str(path))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("name", "value"),
    {
        "activation_offloading": True,
        "auto_find_batch_size": True,
        "average_tokens_across_devices": False,
        "loss_type": "dft",
        "truncation_mode": "keep_end",
        "label_names": ["scores"],
        "include_for_metrics": ["loss"],
        "eval_use_gather_object": True,
        "accelerator_config": {"split_batches": True},
        "gradient_checkpointing_kwargs": {"selective": True},
        "ignore_data_skip": True,
        "dataset_kwargs": {"add_special_tokens": False},
        "eos_token": "<none>",
        "assistant_only_loss": True,
        "completion_only_loss": True,
    }.items(),
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(base, name, value):
    with pytest.raises(ConfigError, match=name):
        trainer_of(PackedTrainer, base, "text", **{name: value})


# The options of TrainingArguments. The Trainer's own code honours these under PackedTrainer, as under SFTTrainer.
BY_THE_TRAINER = """output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
    warmup_steps warmup_ratio optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules
    max_grad_norm label_smoothing_factor bf16 fp16 bf16_full_eval fp16_full_eval tf32 activation_checkpointing
    activation_checkpointing_kwargs gradient_checkpointing torch_compile torch_compile_backend torch_compile_mode
    use_liger_kernel liger_kernel_config use_cache neftune_noise_alpha torch_empty_cache_steps logging_strategy
    logging_steps logging_first_step log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level
    log_level_replica disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id logging_dir
    trackio_static_space_id eval_strategy eval_steps eval_delay prediction_loss_only eval_on_start
    eval_do_concat_batches eval_accumulation_steps batch_eval_metrics save_only_model save_strategy save_steps
    save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
    hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
    restore_callback_states_from_checkpoint full_determinism use_cpu ddp_find_unused_parameters ddp_bucket_cap_mb
    ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed debug skip_memory_metrics
    do_train do_eval do_predict resume_from_checkpoint local_rank"""
BY_THE_LOADERS = """per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps seed data_seed
    train_sampling_strategy dataloader_drop_last dataloader_num_workers dataloader_pin_memory
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context"""
REFUSED_IN_PART = """label_names include_for_metrics eval_use_gather_object accelerator_config parallelism_config
    gradient_checkpointing_kwargs ignore_data_skip"""
# Whatever these say, only the known columns reach the model, lengths are exact, and batches come in order.
ALWAYS_MET = "remove_unused_columns length_column_name dataloader_in_order"


def test_every_field_of_sft_config_has_been_decided_on():
    decided = {each.name for each in fields(SftOptions)} | REFUSED.keys()
    decided |= set(f"{BY_THE_TRAINER} {BY_THE_LOADERS} {REFUSED_IN_PART} {ALWAYS_MET}".split())
    assert {each.name for each in fields(trl.SFTConfig) if each.init} - decided == set()


def test_an_option_of_a_later_trl_is_refused_where_it_is_set(base):
    args = trl.DPOConfig(str(base / "out"), beta=0.5, use_cpu=True, bf16=False)
    with pytest.raises(ConfigError, match=r"does not take \w+\. (It is newer|Pass compute_loss_func)"):
        PackedTrainer(base, args, train_dataset=RECORDS["text"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"neftune_noise_alpha": 5.0},
        {"dataloader_drop_last": True, "dataloader_num_workers": 1},
        {"model_init_kwargs": {"attn_implementation": "eager"}, "warmup_steps": 0.3, "num_train_epochs": 1.5},
    ],
)
def test_other_options_give_trls_steps(base, settings):
    ours, theirs = both(base, "messages", per_device_train_batch_size=2, **settings)
    for trainer in (ours, theirs):  # NEFTune draws its noise from the global generator
        trainer.add_callback(type("Seed", (transformers.TrainerCallback,), {"on_step_begin": reseed}))
    assert_same_training(ours, theirs)


def reseed(*_, **__):
    torch.manual_seed(0)


def train_and_evaluate(base, size, resume=None):
    arguments = METRICS | {"eval_dataset": RECORDS["text pairs"]}
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3}
    settings |= {"train_sampling_strategy": "random", "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    trainer = trainer_of(PackedTrainer, base, "text pairs", arguments, **settings)
    trainer.train(resume)
    metrics = trainer.evaluate()
    names = ("eval_loss", "eval_right", "eval_targets", "eval_mean_token_accuracy")
    return [*logs(trainer, "loss"), *logs(trainer, "mean_token_accuracy"), *map(metrics.get, names)]


def on_a_rank(base, cache_dir):
    as_under_torchrun()
    os.environ["HYPER_PARALLEL_CACHE"] = str(cache_dir)
    return train_and_evaluate(base, 1)


@pytest.mark.exhaustive
def test_two_ranks_train_and_evaluate_as_one_does_which_resumes_their_run(base, cache_dir):
    expected = train_and_evaluate(base, 2)
    for found in run_ranks(2, on_a_rank, base, cache_dir, timeout=600):
        assert found == pytest.approx(expected, rel=1e-5)
    assert train_and_evaluate(base, 2, str(base / "out/checkpoint-1")) == pytest.approx(expected, rel=1e-5)


@pytest.mark.exhaustive
def test_the_example_trains_and_saves_an_adapter(base, tmp_path, monkeypatch):
    from examples.trl_lora import train

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS["messages"])))
    model = train(str(base), str(tmp_path / "chats.jsonl"), tmp_path / "out", **SETTINGS)
    np.testing.assert_array_equal(
        weights(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")), weights(model)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next", "jamba", "granitemoehybrid", "lfm2", "gpt2"])
def test_other_families_take_trls_steps(base, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = tiny_model(family, vocab_size=len(tokenizer))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    settings = {"per_device_train_batch_size": 4, "learning_rate": 0.05}
    assert_same_training(*both(base, "text pairs", {"processing_class": tokenizer}, model, **settings))
