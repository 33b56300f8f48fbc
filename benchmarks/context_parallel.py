"""What `cp_layout=per_sample` costs the context ranks, against `per_document` with all keys gathered.

Gloo processes take a forward and a backward pass of a very narrow Llama, with the proportions of Llama 3 8B's layers.
Bytes are counted where they enter a collective, and memory is the peak of torch's allocator. Idle time is predicted by
the cost model, as in `task=plan`. The rows that are run lie evenly among all rows, sorted by their longest sample.

Attention over 131,072 tokens takes minutes a row on a CPU. So, unless `--attend` is given, its kernel is replaced by
one that returns tensors of the same shapes, which changes no collective and no tensor that is kept.
"""

import argparse
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import CP_LAYOUTS, GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.distributed_data.cost import AttentionCost
from hyper_parallel.distributed_data.forecast import MicroBatchLengths
from hyper_parallel.tasks.plan.context_ranks import predict_slices

MOST_IDLE, MOST_MEMORY = 0.03, 1.3
RATIO, HEAD_DIM = AttentionCost().attention_ratio, 8


class Shape(NamedTuple):
    """Log-normal lengths, clipped to `shortest` and `seq_len`."""

    mu: float
    sigma: float
    shortest: int
    seq_len: int
    ranks: int
    most_bytes: float

    def rows(self, samples: int) -> list[np.ndarray]:
        drawn = np.random.RandomState(0).lognormal(self.mu, self.sigma, samples)
        lengths = drawn.clip(self.shortest, self.seq_len).astype(np.int64)
        row_of = hp.pack_lengths(lengths, self.seq_len)
        return sorted((lengths[row_of == row] for row in range(row_of.max() + 1)), key=np.max)

    def predict(self, rows: list[np.ndarray], layout: str = "per_sample") -> dict[str, Any]:
        return predict_slices([MicroBatchLengths([row], self.seq_len) for row in rows], self.ranks, layout, RATIO)


SHAPES = {
    "log-normal(7, 1.6)": Shape(7, 1.6, 1, 131_072, 8, 0.3),
    "Megatron's: mean 1,024, sigma 1.5": Shape(np.log(1024) - 1.5**2 / 2, 1.5, 128, 8192, 4, 0.5),
}


def narrow_model(layers: int) -> LlamaForCausalLM:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": HEAD_DIM}
    sizes = {"hidden_size": 4 * HEAD_DIM, "intermediate_size": 14 * HEAD_DIM, "vocab_size": 64}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**heads, **sizes, num_hidden_layers=layers, max_position_embeddings=2**17))


def batch_of(rows: list[np.ndarray], seq_len: int) -> dict[str, torch.Tensor]:
    packed = [FieldPacker()([{"input_ids": np.ones(length, np.int64)} for length in row], seq_len) for row in rows]
    return RowCollator()(packed) | {"num_items_in_batch": torch.tensor(seq_len)}


@contextmanager
def counting_bytes() -> Iterator[list[int]]:
    """Gives a list of the bytes that this rank takes from the others in each collective."""
    counts, others = [], dist.get_world_size() - 1
    taken = {
        "all_to_all_single": lambda output, _: output.nbytes,
        "all_gather_into_tensor": lambda _, given: given.nbytes * others,
        "reduce_scatter_tensor": lambda output, _: output.nbytes * others,
        "all_reduce": lambda tensor: tensor.nbytes * others,
    }

    def counted(name: str, collective: Callable, *args: Any, **options: Any) -> Any:
        counts.append(taken[name](*args[:2]))
        return collective(*args, **options)

    with ExitStack() as patches:
        for name in taken:
            patches.enter_context(patch.object(dist, name, partial(counted, name, getattr(dist, name))))
        yield counts


def skip_attention_arithmetic() -> torch.library.Library:
    """It holds for as long as the result is kept."""

    def forward(query: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        return torch.zeros_like(query), query.new_zeros(query.shape[:-1])

    def backward(*tensors: torch.Tensor, **_: Any) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.zeros_like, tensors[1:4]))

    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_scaled_dot_product_flash_attention_for_cpu", forward, "CPU")
    kernels.impl("_scaled_dot_product_flash_attention_for_cpu_backward", backward, "CPU")
    return kernels


def peak_memory(model: Any, inputs: tuple[dict, dict]) -> int:
    """The most bytes that a forward and a backward pass hold at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        hp.loss_share(model, *inputs).backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def gather_all_keys(tokens: int, layers: int) -> None:
    """The collectives of a model whose every rank gets all keys and values, and returns their gradients."""
    own, whole = (torch.zeros(tokens * ranks, 2 * HEAD_DIM) for ranks in (1, dist.get_world_size()))
    for _ in range(layers):
        dist.all_gather_into_tensor(whole, own)
        dist.reduce_scatter_tensor(own, whole)


def measure(rank: int, store: str, shape: Shape, rows: list[np.ndarray], args: argparse.Namespace) -> None:
    dist.init_process_group("gloo", f"file://{store}", world_size=shape.ranks, rank=rank)
    whole, sliced = narrow_model(args.layers), narrow_model(args.layers)
    place = {"cp_rank": rank, "cp_size": shape.ranks}
    hp.prepare_model(sliced, cp_group=dist.group.WORLD)
    # A kernel is proved in its first call, which must have the real arithmetic.
    hp.loss_share(sliced, *GetBatch(**place, cp_layout="per_sample")(batch_of([np.array([256])], 256))).backward()
    if rank == 0:
        short = np.full(shape.seq_len // 128, 128)
        hp.loss_share(hp.prepare_model(whole), *GetBatch()(batch_of([short[:2]], 256))).backward()
    for model in (whole, sliced) if args.checkpointing else ():
        model.gradient_checkpointing_enable()
    if rank == 0:
        even_share = peak_memory(whole, GetBatch()(batch_of([short], shape.seq_len))) / shape.ranks
    _kernels = args.attend or skip_attention_arithmetic()

    batches = [batch_of([row], shape.seq_len) for row in rows]
    with counting_bytes() as ours:
        peaks = [peak_memory(sliced, GetBatch(**place, cp_layout="per_sample")(batch)) for batch in batches]
    with counting_bytes() as theirs:
        for batch in batches:
            gather_all_keys(GetBatch(**place, cp_layout="per_document")(batch)[0]["input_ids"].numel(), args.layers)
    totals, most = torch.tensor([sum(ours), sum(theirs)]), torch.tensor(peaks)
    dist.all_reduce(totals)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    if rank == 0:
        (exchanged, gathered), memory = totals.tolist(), (most / even_share).numpy()
        once = shape.predict(rows)["exchanged_share"]
        print(f"  Measured on {len(rows)} rows, with {args.layers} layers:")
        print(f"  bytes exchanged: {exchanged:,} of {gathered:,}; {once:.3f} predicted if no key is fetched twice")
        print(f"  share of the bytes: {verdict(exchanged / gathered, shape.most_bytes)}")
        print(f"  peak memory over an even share: {verdict(memory.max(), MOST_MEMORY)}; by row", memory.round(2))
    dist.destroy_process_group()


def verdict(value: float, target: float) -> str:
    return f"{value:.3f} (at most {target}: {'met' if value <= target else 'MISSED'})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="2,000 samples and 3 rows, not 20,000 and 16")
    parser.add_argument("--attend", action="store_true", help="do attention's arithmetic too")
    parser.add_argument("--checkpointing", action="store_true", help="with gradient checkpointing")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--shape", type=int, choices=(1, 2), help="only this one")
    args = parser.parse_args()
    samples, count = (2000, 3) if args.quick else (20_000, 16)
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", KINETO_LOG_LEVEL="6")
    warnings.filterwarnings("ignore", "(?s).*(is deprecated|Overriding a previously registered kernel)")

    for number, (name, shape) in enumerate(SHAPES.items(), 1):
        if args.shape not in (None, number):
            continue
        rows = shape.rows(samples)
        print(f"{name}, in {len(rows):,} rows of {shape.seq_len:,} over {shape.ranks} context ranks")
        print(f"  {'Predicted':<14}{'divided':>9}{'bytes':>8}{'idle':>8}{'most tokens':>13}")
        figures = {layout: shape.predict(rows, layout) for layout in CP_LAYOUTS}
        for layout, own in figures.items():
            shares = f"{own['divided_share']:>9.1%}{own['exchanged_share']:>8.3f}{own['idle_share']:>8.2%}"
            print(f"  {layout:<14}{shares}{own['peak_tokens_ratio']:>13.2f}")
        print(f"  idle share of per_sample: {verdict(figures['per_sample']['idle_share'], MOST_IDLE)}", flush=True)
        chosen = [rows[(2 * place + 1) * len(rows) // (2 * count)] for place in range(count)]
        with tempfile.TemporaryDirectory() as folder:
            given = f"{folder}/store", shape, chosen, args
            torch.multiprocessing.start_processes(measure, given, shape.ranks, start_method="fork")


if __name__ == "__main__":
    main()
