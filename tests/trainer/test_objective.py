import json
import math

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.preference import dpo_share
from hyper_parallel.tasks.cli import run_job
from tests.distributed_data.test_prefix_index import Stored, some_pairs
from tests.modeling.families import tiny_model
from tests.runs import read_metrics, train

PAIRS = ["data._target_=tests.trainer.test_objective.pairs", "packing.seq_len=64", "dataloader.global_batch_size=12"]
PAIRS += ["model.vocab_size=1000", "model.hidden_size=16", "model.layers=1", "dataloader.micro_batch_size=12"]
REFERENCE = ["+fields.ref_chosen_logps=sample", "+fields.ref_rejected_logps=sample"]


def pairs(fields=(), split_name="train"):
    kept = ("input_ids", "labels", "group_lengths", "is_pair", *fields)
    given = [each | {"ref_chosen_logps": -3.0 - each["number"], "ref_rejected_logps": -1.0} for each in some_pairs(8)]
    dataset = Stored([{name: each[name] for name in kept} for each in given])
    dataset.has_pairs = dataset.has_groups = True
    return dataset


@pytest.mark.slow
def test_dpo_raises_the_margin_alike_with_sharing_and_across_a_resume(tmp_path):
    def train(folder, steps, *overrides):
        summary = run_job(hp.compose_config([*PAIRS, f"train.max_steps={steps}", *overrides]), tmp_path / folder)
        return summary, read_metrics(tmp_path / folder, "margin")

    summary, margins = train("whole", 4, "packing.share_prefixes=false")
    assert margins == sorted(set(margins)) and margins[0] == pytest.approx(0, abs=1e-6)
    assert summary["valid_loss"] < summary["loss"] < summary["first_loss"] == pytest.approx(math.log(2))
    shared = ["train.hash_rows=true"]
    train("shared", 2, *shared)
    assert train("shared", 4, *shared)[1] == pytest.approx(margins, abs=1e-4)


def test_a_references_log_probabilities_may_come_from_fields():
    model = tiny_model("llama", vocab_size=1000)
    with hp.build_dataloader(hp.compose_config([*PAIRS, *REFERENCE, "+fields.number=sample"])) as loader:
        model_inputs, loss_inputs = loader.get_batch(next(iter(loader)))
    share, margins = dpo_share(model, None, model_inputs, loss_inputs, beta=0.5)
    chosen, rejected = hp.sample_logprobs(model, model_inputs, loss_inputs).view(-1, 2).T
    expected = 0.5 * (chosen - rejected + 2 + loss_inputs["number"].unique_consecutive())
    torch.testing.assert_close(margins, expected)
    torch.testing.assert_close(share, -torch.nn.functional.logsigmoid(expected).mean())


def test_what_the_loop_would_misuse_or_ignore_is_said(tmp_path, logged):
    run_job(hp.compose_config([*PAIRS, "+fields.number=sample", "train.max_steps=1", "train.eval_steps=0"]), tmp_path)
    assert any("does not use fields.number" in message for message in logged)
    with hp.build_dataloader(hp.compose_config(PAIRS)) as loader:
        model_inputs, loss_inputs = loader.get_batch(next(iter(loader)))
    with pytest.raises(ConfigError, match=r"rejected answers too.*data=chat.*dpo_share"):
        hp.loss_share(tiny_model("llama", vocab_size=1000), model_inputs, loss_inputs)
    with pytest.raises(ConfigError, match=r"set \+fields\.ref_chosen_logps=sample"):
        dpo_share(None, None, model_inputs, loss_inputs)


@pytest.mark.parametrize("column", ["label", "kto_tag", "liked"])
def test_the_loop_does_not_train_on_answers_that_a_field_labels_bad(tmp_path, cache_dir, column):
    records = [{"prompt": f"Is {n} even?", "completion": "Yes.", column: n % 2 == 0} for n in range(8)]
    (path := tmp_path / "kto.jsonl").write_text("\n".join(map(json.dumps, records)))
    overrides = ["data=chat", f"data.path={path}", f"+fields.{column}=sample", "model.layers=1", "train.max_steps=1"]
    overrides += [f"tokenizer.name={demo_tokenizer(cache_dir)}", *["++data.keys.label=liked"] * (column == "liked")]
    overrides += [f"cache_dir={cache_dir}"]
    with pytest.raises(ConfigError, match="only a field" if column == "liked" else f"fields.{column} keeps"):
        run_job(hp.compose_config(overrides), tmp_path / "run")


def mixture_of_experts(weight):
    return tiny_model("mixtral", vocab_size=64, num_hidden_layers=1, router_aux_loss_coef=weight)


def test_the_loop_adds_a_routers_loss_with_the_configs_weight_except_in_validation(tmp_path):
    options = ["model=none", "model._target_=tests.trainer.test_objective.mixture_of_experts", "data.split=[8,2,0]"]
    options += ["train.max_steps=1", "train.lr=0", "dataloader.micro_batch_size=6"]
    without, added = (train(tmp_path / str(weight), *options, f"+model.weight={weight}") for weight in (0.0, 0.5))
    # The loss is 2 where each token goes to two evenly used experts.
    assert added["loss"] - without["loss"] == pytest.approx(0.5 * 2, abs=0.1)
    assert added["valid_loss"] == without["valid_loss"]
