"""megatron-core's own slicing as the oracle. Its models need a GPU, so a plain attention reads the batches here."""

import io
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.trainer.adapters.megatron import MegatronIterator, packed_seq_params
from hyper_parallel.trainer.feed import over_epochs
from tests.data.indexed.corpora import EOD, write_corpus
from tests.examples.training import samples_of, weights
from tests.ranks import run_ranks
from tests.runs import SMALL

PADDED = [*SMALL, "packing.pad_multiple=4", "dataloader.micro_batch_size=3"]
FIELDS = ("tokens", "labels", "loss_mask", "position_ids")


def build(overrides, cp_rank=0, cp_size=1):
    cfg = hp.compose_config([*overrides, f"parallel.cp={cp_size}"])
    return hp.build_dataloader(cfg, dp_rank=0, dp_size=1, cp_rank=cp_rank)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(True, True, True), (False, True, False), (True, False, False)])
def test_gpt_rows_and_their_document_mask_are_sliced_as_megatron_slices_them(tmp_path, monkeypatch, flags):
    from megatron.core import parallel_state
    from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
    from megatron.core.utils import get_batch_on_this_cp_rank

    names = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
    data = ["data=gpt", f"data.path={write_corpus(tmp_path / 'a', 60, longest=12)}", f"data.eod_id={EOD}"]
    data += ["packing.seq_len=24", "dataloader.micro_batch_size=2", "dataloader.global_batch_size=2"]
    data += [f"cache_dir={tmp_path}", *(f"data.{name}={flag}" for name, flag in zip(names, flags, strict=True))]
    with build(data) as loader:
        rows = next(iter(loader))
    ids = rows["input_ids"]
    made = zip(*(_get_ltor_masks_and_position_ids(row, EOD, *flags, True) for row in ids), strict=True)
    whole = dict(zip(("attention_mask", "loss_mask", "position_ids"), map(torch.stack, made), strict=True), tokens=ids)
    assert (ids == EOD).sum() > 2
    following = torch.cat([ids[:, 1:], rows["next_token"][:, None]], 1)
    whole["labels"] = following * whole["loss_mask"].long()
    for cp_size, cp_rank in [(1, 0), (2, 0), (2, 1), (3, 1)]:
        monkeypatch.setattr(parallel_state, "get_context_parallel_world_size", lambda size=cp_size: size)
        monkeypatch.setattr(parallel_state, "get_context_parallel_rank", lambda rank=cp_rank: rank)
        expected = get_batch_on_this_cp_rank(dict(whole))
        with build(data, cp_rank, cp_size) as loader:
            torch.testing.assert_close(next(MegatronIterator(loader, attention_mask=True)), expected)
            model_inputs, loss_inputs = loader.get_batch(rows)
        assert model_inputs["input_ids"].equal(expected["tokens"])
        assert loss_inputs["shift_labels"].clamp(min=0).equal(expected["labels"])


@pytest.mark.slow
def test_packed_slices_are_those_that_megatrons_rotary_embedding_expects():
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_thd

    def rotated(batch, rank, size):
        group, edges = (
            SimpleNamespace(rank=lambda: rank, size=lambda: size),
            packed_seq_params(batch).cu_seqlens_q_padded,
        )
        values = torch.stack([batch["tokens"][0], batch["labels"][0]], 1)[:, None].float()
        angles = torch.arange(32.0).view(-1, 1, 1, 1).expand(-1, 1, 1, 2)
        turned = _apply_rotary_pos_emb_thd(values, edges, angles, cp_group=group)[:, 0]
        found = torch.view_as_complex(turned.contiguous())
        torch.testing.assert_close(
            found, torch.view_as_complex(values[:, 0]) * torch.exp(1j * batch["position_ids"][0])
        )
        return edges

    with build(PADDED) as loader, build(PADDED, 0, 2) as first, build(PADDED, 1, 2) as second:
        iterators = MegatronIterator(loader, cp_size=2), MegatronIterator(first), MegatronIterator(second)
        for whole, *slices in itertools.islice(zip(*iterators, strict=True), 20):
            sizes = rotated(whole, 0, 1).diff().tolist()
            for rank, part in enumerate(slices):
                assert rotated(part, rank, 2).diff().tolist() == sizes
                for name in FIELDS:
                    quarters = [sequence.view(4, -1)[[rank, 3 - rank]] for sequence in whole[name][0].split(sizes)]
                    assert part[name][0].equal(torch.cat([each.flatten() for each in quarters]))


@pytest.mark.parametrize("strategy", ["tight", "best_fit", "greedy", "none"])
def test_the_planner_leaves_room_for_each_samples_padding(strategy):
    overrides = [*PADDED, f"packing={strategy}", "data.max_length=70", "packing.oversized=split"]
    with build(overrides) as plain, build(overrides) as loader, build([*overrides, "packing.pad_multiple=1"]) as other:
        seen = []
        for rows, batch in zip(plain, MegatronIterator(loader, cp_size=2), strict=False):
            padded, real = batch["cu_seqlens"][0], batch["cu_seqlens_unpadded"][0].diff()
            assert batch["tokens"].shape == (1, 96) and padded[-1] == 96 and not (padded % 4).any()
            assert batch["max_seqlen"] == padded.diff().max() and batch["cu_seqlens_argmin"] == len(padded)
            found = [batch["tokens"][0, start : start + size] for start, size in zip(padded[:-1], real, strict=True)]
            seen += (samples := [ids.tolist() for ids in samples_of(rows)])
            assert [ids.tolist() for ids in found if ids.any()] == [ids for ids in samples if any(ids)]
            assert batch["loss_mask"].sum() == sum(len(ids) - 1 for ids in samples)
        assert sorted(seen) == sorted(ids.tolist() for rows in other for ids in samples_of(rows))
        with pytest.raises(StateError, match=r"packing\.pad_multiple was 4"):
            other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["packing.pad_multiple=2"], {"cp_size": 2}, "packing.pad_multiple to a multiple of 4"),
        (["packing.pad_multiple=5"], {}, "must divide"),
        (["phases=[{start:99,seq_len:30}]"], {}, "must divide"),
        (["packing=concat"], {}, "packing=concat"),
        (["packing.share_prefixes=true"], {}, "shared prefixes"),
        ([], {"attention_mask": True}, "packed_seq_params"),
    ],
)
def test_what_megatron_would_misread_is_refused(overrides, options, message):
    with pytest.raises(ConfigError, match=message):
        MegatronIterator(build([*PADDED, *overrides]), **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.ids, self.places, self.head = torch.nn.Embedding(64, 8), torch.nn.Embedding(32, 8), torch.nn.Linear(8, 64)

    def forward(self, ids, positions, sizes):
        states = (self.ids(ids) + self.places(positions))[None].split(sizes, 1)
        return self.head(torch.cat([scaled_dot_product_attention(*[each] * 3, is_causal=True)[0] for each in states]))


def megatron_steps(steps, saved=None):
    """As under --calculate-per-token-loss: gradients are summed over ranks, and divided by the step's targets."""
    model, batches = Model(), MegatronIterator(hp.build_dataloader(hp.compose_config(PADDED)))
    if saved is not None:
        saved = torch.load(io.BytesIO(saved), weights_only=True)
        model.load_state_dict(saved["model"])
        batches.restore_state(saved["dataloader_state_dict"])
    for _ in range(steps):
        count = torch.zeros(())
        for batch in itertools.islice(batches, batches.loader.micro_batches_per_step):
            logits = model(batch["tokens"][0], batch["position_ids"][0], batch["cu_seqlens"][0].diff().tolist())
            (cross_entropy(logits, batch["labels"][0], reduction="none") * batch["loss_mask"][0]).sum().backward()
            count += batch["loss_mask"].sum()
        for tensor in (count, *(each.grad for each in model.parameters())) if dist.is_initialized() else ():
            dist.all_reduce(tensor)
        torch.optim.SGD(model.parameters(), lr=1 / count.item()).step()
        model.zero_grad()
    torch.save({"model": model.state_dict(), "dataloader_state_dict": batches.save_state()}, file := io.BytesIO())
    next(batches)
    return weights(model), file.getvalue()


@pytest.mark.slow
def test_a_state_from_two_ranks_resumes_on_one_and_learns_what_each_sample_gives_alone():
    found, _ = megatron_steps(6, run_ranks(2, megatron_steps, 4)[1][1])
    model = Model()
    with build([*PADDED, "dataloader.micro_batch_size=6"]) as loader:
        for samples in map(samples_of, itertools.islice(over_epochs(loader), 10)):
            logits = [model(ids, torch.arange(len(ids)), [len(ids)])[:-1] for ids in samples]
            cross_entropy(torch.cat(logits), torch.cat([ids[1:] for ids in samples])).backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            model.zero_grad()
    np.testing.assert_allclose(found, weights(model), atol=1e-5)
