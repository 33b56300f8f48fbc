"""The checkpoints, saved configs, prepared datasets and caches of earlier releases open in this one.

Never edit a stored case to make this pass.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hyper_parallel as hp
from hyper_parallel.data.errors import UserError
from hyper_parallel.tasks.cli import run_job
from tests.runs import read_metrics
from tests.stored.cases import HERE, TRAINING, Case, compose, deliveries, open_ranks, read_stored, rows_in
from tests.stored.wholeness import assert_whole

# Each saved config, with a case that has the same settings.
CONFIGS = {
    "v1_more/runs/indexed": "v1_more/run",
    "v1_more/runs/gpt": "v1/gpt",
    "v1_more/runs/text": "v1_more/text_cached",
    "v1_more/runs/chat": "v1_more/chat_cached",
    "v1_more/runs/stream": "v1_more/csv_stream",
    "v1_more/runs/blend": "v1_more/blend_first_exhausted",
    "v1_more/runs/dummy": "v1_more/dummy",
    "v1_more/runs/omni": "v1_more/omni",
    **{f"v2_full/runs/{path.name}": f"v2_full/run_{path.name}" for path in sorted(HERE.glob("v2_full/runs/*"))},
}
CACHES = sorted(f"{path.parts[-3]}/{path.name}" for path in HERE.glob("v*/caches/*"))


def cases(*names):
    return pytest.mark.parametrize("case", list(map(Case, names)), ids=names, indirect=True)


def read_tensors(folder, kind):
    """Joined from their shards, which divide each tensor's first dimension. Tied weights have either name."""
    shards = [load_file(path) for path in sorted(folder.glob(f"{kind}*.safetensors"))]
    return {
        name.replace("lm_head", "model.embed_tokens"): torch.cat([shard[name] for shard in shards])
        if tensor.ndim
        else tensor
        for name, tensor in shards[0].items()
    }


@cases("v1/checkpoint", "v2/checkpoint", "v2_more/sharded", "v2_full/run_indexed", "v2_full/run_indexed_order_1")
def test_a_stored_checkpoint_trains_on_from_its_weights_and_moments(case, tmp_path):
    stored, step = (HERE / case.truth["state"]).parent, case.truth["step"] + 1
    # A rate that moves no weight, and a gradient that adds nothing to a moment.
    still = ["train.lr=1e-12", "train.max_grad_norm=1e-12", f"train.max_steps={step}"]
    run_job(compose([*case.overrides, *still, f"train.resume={stored}", "cache_dir=cache"]), tmp_path)
    assert read_metrics(tmp_path, "step") == [step]
    (saved,) = tmp_path.glob("checkpoints/step-*")
    torch.testing.assert_close(read_tensors(saved, "model"), read_tensors(stored, "model"))
    before, after = read_tensors(stored, "optimizer"), read_tensors(saved, "optimizer")
    for name in before:
        if name.endswith("/exp_avg"):
            torch.testing.assert_close(after[name], 0.9 * before[name], atol=1e-9, rtol=1e-4)
        elif name.endswith("/step"):
            assert after[name] == step


@cases("v2_full/run_recipe", "v2_full/run_blend_order_1", "v2_full/run_gpt")
def test_a_stored_run_goes_on_in_its_folder(case, tmp_path):
    run = shutil.copytree((HERE / case.truth["state"]).parents[2], tmp_path / "run")
    before, checkpoint = read_metrics(run), run / "checkpoints/step-00000003"
    run_job(compose([*case.overrides, "train.max_steps=6", f"train.resume={checkpoint}", "cache_dir=cache"]), run)
    after = read_metrics(run)
    assert after[:3] == before and [each["step"] for each in after] == [1, 2, 3, 4, 5, 6]
    assert after[-1]["tokens_seen"] == sum(each["tokens"] for each in after)


@pytest.mark.parametrize(
    ("run", "case"), [pytest.param(run, Case(name), id=run) for run, name in CONFIGS.items()], indirect=["case"]
)
def test_a_saved_config_resumes_its_state_and_starts_a_new_run(run, case):
    config = HERE / run / "config.yaml"
    with case.resume(saved_config=config) as saved, case.resume() as composed:
        assert list(map(rows_in, one_epoch(saved))) == list(map(rows_in, one_epoch(composed)))
    with case.resume(saved_config=config, state=None) as loaders:
        assert one_epoch(loaders) and loaders[0].epoch == 1


def one_epoch(loaders):
    epoch, taken = loaders[0].epoch, []
    for delivery in deliveries(loaders):
        taken.append(delivery)
        if loaders[0].epoch > epoch:
            break
    return taken


@pytest.mark.parametrize("name", [path.stem for path in sorted(HERE.glob("v1_more/runs/*.json"))])
def test_a_step_of_an_old_run_is_shown_as_it_was_or_not_at_all(name, inputs, tmp_path, monkeypatch):
    """Only Megatron's order is the same in every release. The run is inspected without being trusted."""
    monkeypatch.chdir(inputs / "v1_more")
    stored = read_stored(f"v1_more/runs/{name}.json#inspect")
    overrides = ["task=inspect", f"task.run={HERE}/v1_more/runs/{name}", "task.step=3", "cache_dir=cache"]
    with suppress(*[UserError] * (name != "gpt")):
        summary = run_job(compose(overrides), tmp_path)
        assert json.loads(json.dumps({key: summary[key] for key in stored}).replace(f"{Path.cwd()}/", "")) == stored


def labelled_samples(*overrides):
    shape = ["packing.seq_len=64", "dataloader.global_batch_size=4"]
    with open_ranks([*overrides, *shape], 1, "cache") as (loader,):
        return sorted(
            (batch["input_ids"][own].tolist(), batch["labels"][own].tolist())
            for batch in loader
            for own in (batch["token_sample"] == number for number in range(len(loader.origins(batch))))
        )


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(("folder", "data"), [("prepared", "chat"), ("unmasked", "text")])
def test_a_prepared_dataset_has_the_tokens_and_labels_of_its_records(version, folder, data, inputs, monkeypatch):
    monkeypatch.chdir(inputs / version)
    records = labelled_samples(f"data={data}", f"data.path={data}.jsonl", "tokenizer.name=tokenizer")
    assert len(records) == 40 and labelled_samples(f"data.path={folder}") == records


@cases(*CACHES)
def test_a_state_goes_on_whole_beside_the_cache_of_its_release(case, tmp_path):
    stored = HERE / case.name.replace("/", "/caches/")
    assert_whole(case, cache_dir=shutil.copytree(stored, tmp_path / "cache"))


@pytest.mark.parametrize("folder", ["prepared", "checkpoint"])
def test_a_newer_format_is_refused_by_name(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "v1", tmp_path / "copy"))
    manifest = tmp_path / "copy" / folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match=r"version 99.*[Uu]pgrade"):
        run_job(hp.compose_config([*TRAINING, "train.resume=checkpoint"]), tmp_path / "run")
