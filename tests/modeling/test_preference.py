"""DPO over a step from the loader, against TRL's DPOTrainer on the same pairs."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.modeling.preference import dpo_share
from tests.data.text.corpora import write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer
from tests.group_records import group_records
from tests.modeling.families import distance, gradient_of, tiny_model
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow
RECORDS = [record for record in group_records("pairs", 8) if record["number"] != 5]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def parts():
    """A tokenizer, a model, and a reference that differs from it."""
    tokenizer = copy.copy(byte_tokenizer())
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    model = tiny_model("llama", vocab_size=len(tokenizer))
    reference = copy.deepcopy(model)
    with torch.no_grad():
        for weight in reference.parameters():
            weight += torch.randn_like(weight) * 0.3
    return tokenizer, model, reference


@cache
def by_trl(folder):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    tokenizer, model, reference = parts()
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "max_length": None}
    config = trl.DPOConfig(str(folder), per_device_train_batch_size=len(RECORDS), **settings)
    records = datasets.Dataset.from_list(RECORDS)
    trainer = trl.DPOTrainer(model, reference, config, train_dataset=records, processing_class=tokenizer)
    (batch,) = trainer.get_train_dataloader()
    loss = trainer.compute_loss(model, batch)
    return loss.item(), gradient_of(model, [loss])


def by_us(path, settings):
    """For each of the settings, the step's loss and gradient as this rank sees them under DDP."""
    tokenizer, model, reference = parts()
    hp.prepare_model(model)
    replica = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    results = []
    for more in settings:
        options = ["data=preference", f"data.path={path}", f"cache_dir={path}.cache", "packing.seq_len=256", *more]
        model.zero_grad()
        with hp.build_dataloader(hp.compose_config(options), tokenizer=tokenizer) as loader:
            loss = 0.0
            for batch in loader:
                share, _ = dpo_share(replica, reference, *loader.get_batch(batch))
                (share * loader.dp_size).backward()
                loss += share.item()
            assert loader.stats.steps == 1
            assert bool(loader.stats.shared_tokens) == ("packing.share_prefixes=true" in more)
        results.append((loss, torch.cat([weight.grad.flatten() for weight in model.parameters()]).numpy()))
    return results


@pytest.mark.parametrize("shares", [False, True])
def test_a_mixture_of_experts_gets_trls_auxiliary_loss(tmp_path, monkeypatch, shares):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    monkeypatch.setenv("CI", "1")  # TRL otherwise reports its use to the hub
    tokenizer = parts()[0]
    model = tiny_model("mixtral", vocab_size=len(tokenizer), num_hidden_layers=1, router_aux_loss_coef=0.5)
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    config = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, gradient_checkpointing=False, max_length=None)
    records = datasets.Dataset.from_list(RECORDS)
    trainer = trl.DPOTrainer(model, copy.deepcopy(model), config, train_dataset=records, processing_class=tokenizer)
    (batch,) = trainer.get_train_dataloader()
    expected = trainer.compute_loss(model, batch)
    cfg = hp.compose_config(
        [
            "data=preference",
            f"cache_dir={tmp_path}",
            "packing.seq_len=256",
            f"packing.share_prefixes={shares}",
            "dataloader.micro_batch_size=8",
            "dataloader.global_batch_size=8",
        ]
    )
    with hp.build_dataloader(cfg, dataset=RECORDS, tokenizer=tokenizer) as loader:
        (inputs,) = map(loader.get_batch, loader)
    share, _ = dpo_share(ours, reference, *inputs)
    assert share.item() == pytest.approx(expected.item()) and share > np.log(2) + 0.5
    assert distance(gradient_of(ours, [share]), gradient_of(model, [expected])) < 1e-4
    assert dpo_share(ours, reference, *inputs, auxiliary=False)[0].item() == pytest.approx(np.log(2))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_loss_and_the_gradient_are_those_of_trl(tmp_path_factory, tmp_path, ranks):
    loss, gradient = by_trl(tmp_path_factory.getbasetemp())
    assert abs(loss - np.log(2)) > 0.01
    path = str(write_lines(tmp_path / "pairs.jsonl", RECORDS))
    settings = [
        [f"packing.share_prefixes={share}", f"data.cache={cached}"]
        for share in ("false", "true")
        for cached in (("true", "false") if ranks == 1 else ("true",))
    ]
    found = [by_us(path, settings)] if ranks == 1 else run_ranks(2, by_us, path, settings)
    for by_rank in zip(*found, strict=True):
        assert sum(share for share, _ in by_rank) == pytest.approx(loss, rel=1e-5)
        assert max(distance(torch.from_numpy(own), gradient) for _, own in by_rank) < 1e-4
