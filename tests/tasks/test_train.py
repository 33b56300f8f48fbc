import itertools
import json
import signal
import time

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError, StateError, UserError
from hyper_parallel.tasks import train as train_task
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.checkpoint import OPTIMIZER, list_checkpoints
from hyper_parallel.trainer.models import build_tiny_model
from tests.ranks import run_ranks
from tests.runs import BIGRAM, SMALL, Bigram, command, is_gone, read_metrics, train, wait_until

STEPS = 10
# Unclipped, Adam's first moment after one step is a tenth of the gradient.
LLAMA = ["data.split=[8,2,0]", "train.max_grad_norm=null", "train.keep_checkpoints=null", "train.eval_steps=null"]
CURVE = [*LLAMA, f"train.max_steps={STEPS}", "train.save_every=1"]


def first_gradients(folder):
    moments = load_file(list_checkpoints(folder)[0] / OPTIMIZER)
    return {name.removesuffix("/exp_avg"): 10 * value for name, value in moments.items() if name.endswith("/exp_avg")}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    train(folder, *CURVE)
    return folder


def test_the_gradient_of_a_step_is_that_of_the_mean_loss_of_its_samples_run_one_by_one(one_rank):
    cfg = hp.compose_config([*SMALL, *LLAMA, "dataloader.micro_batch_size=6"])
    with hp.build_dataloader(cfg) as loader:
        batch, model = next(iter(loader)), build_tiny_model(dataset=loader.source, seed=cfg.seed)
    segments = [batch[key].flatten().split(batch["cu_seq_lens"].diff().tolist()) for key in ("input_ids", "labels")]
    samples = [ids[None] for ids, labels in zip(*segments, strict=True) if (labels != -100).any()]
    targets = [ids.shape[1] - 1 for ids in samples]
    loss = sum(model(ids, labels=ids).loss * count for ids, count in zip(samples, targets, strict=True)) / sum(targets)
    loss.backward()
    assert read_metrics(one_rank, "loss")[0] == pytest.approx(loss.item(), abs=1e-5)
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(first_gradients(one_rank), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_two_ranks_match_one_in_loss_and_gradients_and_so_does_a_run_killed_on_two_and_resumed_on_one(
    one_rank, tmp_path
):
    two, resumed = tmp_path / "two", tmp_path / "resumed"
    endless = [*SMALL, *CURVE, "train.max_steps=100000", "launcher.nproc=2", f"hydra.run.dir={two}"]
    with command(tmp_path, *endless) as process:
        wait_until(lambda: len(read_metrics(two)) > STEPS, process)
        family = process.children(recursive=True)
        process.kill()
        wait_until(lambda: all(map(is_gone, family)), seconds=60)
    assert set(read_metrics(two, "dp_size")) == {2}
    for name in ("loss", "grad_norm"):
        assert read_metrics(two, name)[:STEPS] == pytest.approx(read_metrics(one_rank, name), abs=1e-4)
    torch.testing.assert_close(first_gradients(two), first_gradients(one_rank), atol=1e-6, rtol=1e-4)

    last = len(read_metrics(two)) + 4
    train(resumed, *LLAMA, f"train.max_steps={last}", f"train.resume={two}")
    train(tmp_path / "unbroken", *LLAMA, f"train.max_steps={last}")
    ours, expected = read_metrics(resumed), read_metrics(tmp_path / "unbroken")
    assert 4 <= len(ours) <= 5
    for line, unbroken in zip(ours, expected[-len(ours) :], strict=True):
        assert (line["step"], line["row_hash"]) == (unbroken["step"], unbroken["row_hash"])
        assert (line["loss"], line["grad_norm"]) == pytest.approx((unbroken["loss"], unbroken["grad_norm"]), abs=1e-4)


def test_a_run_leaves_its_config_metrics_and_summary_and_its_loss_falls(one_rank):
    summary, metrics = json.loads((one_rank / "summary.json").read_text()), read_metrics(one_rank)
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    assert summary["loss"] == metrics[-1]["loss"] < summary["first_loss"] == metrics[0]["loss"]
    assert summary["valid_loss"] == metrics[-1]["valid_loss"] < summary["first_loss"]
    assert summary["tokens"] == sum(line["tokens"] for line in metrics)
    assert summary["padding_share"] == pytest.approx(1 - summary["tokens"] / (STEPS * 6 * 32))
    assert "${" not in (one_rank / "config.yaml").read_text()
    assert OmegaConf.load(one_rank / "config.yaml").train.max_steps == STEPS


class PausingCollator(RowCollator):
    def __init__(self, pauses):
        super().__init__()
        self.pauses = iter(pauses)

    def __call__(self, rows):
        time.sleep(next(self.pauses, 0))
        return super().__call__(rows)


def test_the_wait_for_the_first_batch_is_start_up_and_only_later_ones_are_waiting_for_data(tmp_path, capsys):
    pauses = [f"dataloader.collate_fn._target_={__name__}.PausingCollator", "+dataloader.collate_fn.pauses=[1,0.1]"]
    summary = train(tmp_path, "model=none", "train.max_steps=1", "dataloader.use_background_prefetcher=false", *pauses)
    assert 0.1 <= summary["data_wait_share"] * summary["seconds"] <= summary["seconds"] < 1 < summary["startup_seconds"]
    assert "\nStart-up " in capsys.readouterr().out


def train_on_each_rank(folder):
    summary = train(folder / "valid", *BIGRAM, "data.split=[8,2,0]", "train.max_steps=2")
    train(folder / "sliced", "model=none", "parallel.cp=2", "train.max_steps=2")
    torch.distributed.barrier()
    with pytest.raises(ConfigError) as error:
        train(folder / "other", *BIGRAM, f"train.lr={torch.distributed.get_rank()}")
    return summary["valid_loss"], str(error.value)


@pytest.mark.slow
def test_ranks_share_validation_and_rows_and_refuse_to_differ(tmp_path):
    expected = train(tmp_path / "one", *BIGRAM, "data.split=[8,2,0]", "train.max_steps=2")["valid_loss"]
    for valid_loss, message in run_ranks(2, train_on_each_rank, tmp_path):
        assert valid_loss == pytest.approx(expected, abs=1e-5)
        assert "disagree: train.lr is" in message and "0.0 on rank 0" in message and "1.0 on rank 1" in message
    train(tmp_path / "whole", "model=none", "train.max_steps=2")
    assert read_metrics(tmp_path / "sliced", "row_hash") == read_metrics(tmp_path / "whole", "row_hash")


@pytest.mark.slow
def test_a_run_started_again_in_its_folder_goes_on_exactly_with_dropout_and_a_schedule(tmp_path):
    options = [*BIGRAM, "+model.dropout=0.3", "train.decay_steps=12", "train.save_every=2"]
    train(tmp_path / "unbroken", *options, "train.max_steps=12")
    train(tmp_path / "run", *options, "train.max_steps=5")
    # As after a kill: the last checkpoint is older than the last metrics, and a line is half written.
    list_checkpoints(tmp_path / "run")[-1].rename(tmp_path / "run" / "checkpoints" / ".partial")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert train(tmp_path / "run", *options, "train.max_steps=12")["steps"] == 8
    for name in ("step", "loss", "lr", "row_hash"):
        assert read_metrics(tmp_path / "run", name) == read_metrics(tmp_path / "unbroken", name)
    assert [path.name[-2:] for path in list_checkpoints(tmp_path / "run")] == ["08", "10", "12"]
    finished = (tmp_path / "run" / "summary.json").read_text()
    assert train(tmp_path / "run", *options, "train.max_steps=12")["steps"] == 0
    assert (tmp_path / "run" / "summary.json").read_text() == finished


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_after_the_step_that_is_under_way(tmp_path, monkeypatch, number):
    forward, calls = Bigram.forward, itertools.count(1)

    def forward_with_signal(self, **inputs):
        # The first of step 3's two micro-batches. The proof's calls come before, on a twin, with no gradient.
        if torch.is_grad_enabled() and next(calls) == 5:
            signal.raise_signal(number)
        return forward(self, **inputs)

    monkeypatch.setattr(Bigram, "forward", forward_with_signal)
    handler = signal.getsignal(number)
    summary = train(tmp_path, *BIGRAM, "train.max_steps=9", "dataloader.micro_batch_size=3")
    assert (summary["step"], summary["exit_code"]) == (3, 128 + number)
    assert [path.name for path in list_checkpoints(tmp_path)] == ["step-00000003"]
    assert signal.getsignal(number) is handler


def test_epochs_deliver_every_token_that_many_times(tmp_path):
    summary = train(tmp_path, "model=none", "train.epochs=2")
    with hp.build_dataloader(hp.compose_config(SMALL)) as loader:
        tokens = sum(len(sample["input_ids"]) for sample in map(loader.source.__getitem__, range(70)))
    assert (summary["epochs"], summary["tokens"], summary["loss"]) == (2, 2 * tokens, None)


def test_by_default_only_demo_data_is_cut_short(tmp_path, shared_data):
    assert train(tmp_path / "demo", "model=none")["step"] == train_task.DEMO_STEPS
    path = shared_data / "megatron" / "meg-gpt2-openwebtext_text_document"
    summary = run_job(hp.compose_config([f"data.path={path}", "model=none"]), tmp_path / "real")
    assert summary["tokens"] == 1_361_845 and summary["step"] > train_task.DEMO_STEPS


def tokenised_records():
    return [{"input_ids": list(range(32))}] * 50


def test_a_dataset_given_as_data_source_is_not_taken_for_demo_data(tmp_path):
    source = ["data=text", f"+data.source._target_={__name__}.tokenised_records", "packing.seq_len=32"]
    assert run_job(hp.compose_config([*source, "dataloader.global_batch_size=1", "model=none"]), tmp_path)["step"] == 50


def test_skipped_steps_are_left_out_and_the_others_stay(tmp_path):
    train(tmp_path / "all", "model=none", "train.max_steps=5")
    train(tmp_path / "some", "model=none", "train.max_steps=5", "train.skip_steps=[2,5]", "train.save_every=2")
    rows = [{line["step"]: line["row_hash"] for line in read_metrics(tmp_path / name)} for name in ("all", "some")]
    assert rows[1] == {step: rows[0][step] for step in (1, 3, 4)}
    assert [path.name[-1] for path in list_checkpoints(tmp_path / "some")] == ["3", "4"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.tp=2"], "parallel.tp=2 needs .* model=none"),
        (["model.vocab_size=10"], r"token id \d+.* model.vocab_size"),
        (["model=pretrained"], "needs model.name"),
        (["train.resume=nowhere"], "nowhere does not exist"),
        (["train.max_steps=0"], "train.max_steps=0"),
        ([*BIGRAM, "train.lr=1e30"], "Lower train.lr"),
        (["model=none", "data.num_samples=2", "dataloader.drop_last=true"], "drop_last"),
    ],
)
def test_a_mistake_names_its_option(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *overrides)


def test_conversations_given_as_text_are_sent_to_data_chat(tmp_path, cache_dir):
    (tmp_path / "a.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n')
    data = ["data=text", f"data.path={tmp_path}/a.jsonl", f"tokenizer.name={demo_tokenizer(cache_dir)}"]
    with pytest.raises(UserError, match="use data=chat"):
        run_job(hp.compose_config([*data, f"cache_dir={cache_dir}"]), tmp_path)


@pytest.mark.parametrize(("override", "message"), [("seed=1", "seed|data"), ("model.layers=3", "another model's")])
def test_resuming_with_other_settings_is_refused(one_rank, tmp_path, override, message):
    with pytest.raises(StateError, match=message):
        train(tmp_path, *LLAMA, f"train.resume={one_rank}", override)
