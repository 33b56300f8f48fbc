"""train.fsdp on two Gloo processes, beside the same runs in one."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import hyper_parallel as hp
from hyper_parallel.data.errors import StateError
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.models import build_tiny_model
from tests.ranks import run_ranks
from tests.runs import read_metrics, train

pytestmark = pytest.mark.slow
# Ranks get different media, and DPO has a second model.
OTHER_DATA = ("omni", "preference")


def fine_tune(folder, name, steps, *more):
    options = ["model=pretrained", f"model.name={folder}/base", "train.lr=3e-3", "data.split=[8,2,0]"]
    return train(folder / name, *options, "train.eval_every=2", "train.save_every=2", f"train.max_steps={steps}", *more)


def on_other_data(folder, cache_dir, *more):
    options = [f"cache_dir={cache_dir}", "dataloader.global_batch_size=2", "packing=none", "packing.pad=longest"]
    options += ["train.max_steps=3", "train.eval_steps=0", *more]
    for data in OTHER_DATA:
        run_job(hp.compose_config([f"data={data}", *options]), folder / data)


def sharded_runs(folder, cache_dir):
    fine_tune(folder, "sharded", 3, "train.fsdp=true")
    if dist.get_rank() == 0:
        shutil.copytree(folder / "sharded", folder / "sharded, then whole")
    dist.barrier()
    for name in ("sharded", "whole, then sharded"):
        fine_tune(folder, name, 6, "train.fsdp=true")
    on_other_data(folder / "sharded", cache_dir, "train.fsdp=true")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("fsdp")
    # An odd number of rows gives the ranks unequal parts.
    build_tiny_model(vocab_size=65, hidden_size=16).save_pretrained(folder / "base")
    fine_tune(folder, "whole", 6)
    fine_tune(folder, "whole, then sharded", 3)
    on_other_data(folder / "whole", cache_dir)
    run_ranks(2, sharded_runs, folder, cache_dir, timeout=400)
    fine_tune(folder, "sharded, then whole", 6, "train.fsdp=true")
    return folder


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sharded", "sharded, then whole", "whole, then sharded"])
def test_a_run_resumes_with_or_without_sharding_and_leaves_the_model_of_one_process(folder, name):
    for key in ("loss", "grad_norm", "row_hash"):
        assert read_metrics(folder / name, key) == pytest.approx(read_metrics(folder / "whole", key), abs=1e-4)
    assert read_metrics(folder / name)[-1]["valid_loss"] == pytest.approx(
        read_metrics(folder / "whole")[-1]["valid_loss"]
    )
    found, expected = (load_file(folder / run / "model/model.safetensors") for run in (name, "whole"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (folder / name / "model/config.json").read_text() == (folder / "whole/model/config.json").read_text()


def test_each_rank_stores_only_its_own_rows(folder):
    files = sorted((folder / "sharded/checkpoints/step-00000006").glob("model*"))
    assert [len(load_file(file)["model.embed_tokens.weight"]) for file in files] == [33, 32]


def test_another_models_shards_are_refused(folder):
    bare = shutil.copytree(folder / "sharded/checkpoints/step-00000006", folder / "bare")
    with pytest.raises(StateError, match=r"another model's: .*embed_tokens"):
        train(folder / "other", "data.split=[8,2,0]", f"train.resume={bare}")


@pytest.mark.parametrize("data", OTHER_DATA)
def test_media_and_pairs_give_the_steps_of_one_process(folder, data):
    for key in ("loss", "grad_norm"):
        found, expected = (read_metrics(folder / run / data, key) for run in ("sharded", "whole"))
        assert found == pytest.approx(expected, abs=1e-3)
