"""Training speed and peak memory on one GPU, with each peer in the same call and on the same samples.

Weights and tokens are random, so nothing is downloaded. The default sizes are for a GPU of 80 GB. With --device cpu
every size is tiny, and the times say nothing of a GPU. docs/benchmarks.md gives the method.
"""

import argparse
import gc
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils.rnn import pad_sequence

import hyper_parallel as hp
from benchmarks import gpu_step
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.distributed_data.device import to_device
from hyper_parallel.modeling.head import chunk_size
from hyper_parallel.modeling.linear_head import LinearLogprobs, LogitTransform
from hyper_parallel.modeling.prepare import compile_layers, describe_kernels
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.loop import Loop

Sample = dict[str, np.ndarray]
# One pass over all of a case's samples, forward and backward.
Pass = Callable[[], None]

QWEN3 = {"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
# A model that is cut to a part of its layers keeps that part of its vocabulary, so its output layer weighs the same.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3": QWEN3,
    "gemma2": {},  # the defaults are Gemma 2 2B
    "gpt_oss": {"vocab_size": 50_304, "num_hidden_layers": 6, "num_local_experts": 32},  # a quarter of gpt-oss-20b
    # A third of DeepSeek-V2-Lite.
    "deepseek_v3": {"vocab_size": 34_176, "hidden_size": 2048, "intermediate_size": 10_944, "num_hidden_layers": 9}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "first_k_dense_replace": 1}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
    | {"n_group": 1, "topk_group": 1},
    "qwen3_5_text": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True},
}
TINY = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
TINY_EXTRAS: dict[str, dict[str, Any]] = {
    "gpt_oss": {"num_local_experts": 4},
    "deepseek_v3": {"kv_lora_rank": 8},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}


class Data(NamedTuple):
    """Samples of log-normal lengths, whose first `prompt_share` of tokens are no targets, packed into `rows` rows."""

    name: str
    seq_len: int
    median: int
    sigma: float
    prompt_share: float
    rows: int


CHATS = Data("chats", 8192, 600, 0.9, 1 / 3, 16)
DOCUMENTS = Data("long documents", 32_768, 5000, 1.2, 0.0, 4)


class Result(NamedTuple):
    """`peak` is in bytes, and nan on the CPU. Sides that train alike have the same `gradient_norm`."""

    seconds: float
    peak: float
    gradient_norm: float


class Bench:
    """The device, and the sizes that follow from the options."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.device, self.quick = torch.device(options.device), options.quick
        self.is_gpu = self.device.type == "cuda"
        self.dtype = torch.bfloat16 if self.is_gpu else torch.float32
        self.peer_attention = options.attention or ("varlen" if self.is_gpu else "sdpa")

    def sized(self, data: Data) -> Data:
        if not self.is_gpu:
            return data._replace(seq_len=data.seq_len // 256, median=data.seq_len // 1024, rows=2)
        return data._replace(rows=data.rows // 2) if self.quick else data

    def config(self, family: str) -> Any:
        shape = SHAPES[family] if self.is_gpu else SHAPES[family] | TINY | TINY_EXTRAS.get(family, {})
        return transformers.AutoConfig.for_model(family, **shape, use_cache=False)

    def model(self, family: str, attention: str | None = None, dtype: torch.dtype | None = None) -> Any:
        torch.manual_seed(0)
        # transformers' sdpa would leave out Gemma 2's soft cap.
        options = {"attn_implementation": "eager" if family == "gemma2" else attention, "dtype": dtype or self.dtype}
        with self.device:
            return transformers.AutoModelForCausalLM.from_config(self.config(family), **options).train()

    def now(self) -> float:
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def allocated(self) -> float:
        """The bytes in use once the last side's are freed, from which the peak is then counted."""
        if not self.is_gpu:
            return np.nan
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def measure(self, run: Pass, weights: list[torch.Tensor], allocated: float) -> Result:
        """The best of several passes, after two in which kernels are tried, tuned and compiled."""
        times = []
        for number in range(1 if not self.is_gpu else 3 if self.quick else 5):
            for weight in weights:
                weight.grad = None
            if self.is_gpu and number == 2:
                torch.cuda.reset_peak_memory_stats()
            start = self.now()
            run()
            times.append(self.now() - start)
        peak = torch.cuda.max_memory_allocated() - allocated if self.is_gpu else np.nan
        squares = sum(weight.grad.float().square().sum().item() for weight in weights if weight.grad is not None)
        return Result(min(times[2:] or times), peak, squares**0.5)


def draw_lengths(data: Data, count: int) -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(np.log(data.median), data.sigma, count)
    return lengths.clip(3, data.seq_len).astype(np.int64)


def draw_rows(data: Data, vocab_size: int) -> list[list[Sample]]:
    """Rows taken at random from those that a much larger set of samples is packed into."""
    random, lengths = np.random.default_rng(0), draw_lengths(data, 4096)

    def sample(length: int) -> Sample:
        ids = random.integers(3, vocab_size, length)
        is_prompt = np.arange(length) < max(data.prompt_share * length, 1)
        return {"input_ids": ids, "labels": np.where(is_prompt, IGNORE_INDEX, ids)}

    row_of = hp.pack_lengths(lengths, data.seq_len)
    return [list(map(sample, lengths[row_of == row])) for row in random.permutation(row_of.max() + 1)[: data.rows]]


class Work(NamedTuple):
    """What every side of a case trains on."""

    bench: Bench
    rows: list[list[Sample]]
    seq_len: int

    @property
    def samples(self) -> list[Sample]:
        return [sample for row in self.rows for sample in row]

    @property
    def targets(self) -> torch.Tensor:
        return torch.tensor(sum(int((sample["labels"] != IGNORE_INDEX).sum()) for sample in self.samples))

    def moved(self, batch: Any) -> dict[str, Any]:
        """A peer's batch, which is on the device before its time starts."""
        return {name: value.to(self.bench.device) if torch.is_tensor(value) else value for name, value in batch.items()}


def ours(model: Any, work: Work, compiled: bool = False, liger: bool = False) -> Pass:
    hp.prepare_model(model)
    if liger:
        apply_liger(model, fused_linear_cross_entropy=False)
    if compiled:
        compile_layers(model, backend="inductor" if work.bench.is_gpu else "eager")
    count = {"num_items_in_batch": work.targets}
    batches = [RowCollator()([FieldPacker()(row, work.seq_len)]) | count for row in work.rows]

    def run() -> None:
        for batch in batches:
            hp.loss_share(model, *GetBatch()(to_device(batch, work.bench.device, None))).backward()

    return run


def stock(model: Any, work: Work, batches: list[Any]) -> Pass:
    batches = [work.moved({**batch, "num_items_in_batch": work.targets}) for batch in batches]

    def run() -> None:
        for batch in batches:
            model(**batch).loss.backward()

    return run


def flattened(model: Any, work: Work, liger: bool = False) -> Pass:
    if liger:
        apply_liger(model)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return stock(model, work, [collate(list(map(as_lists, row))) for row in work.rows])


def sorted_and_padded(model: Any, work: Work) -> Pass:
    """Samples of like lengths share a micro-batch, which with its padding has at most a row's tokens."""
    left, batches = sorted(work.samples, key=lambda sample: -len(sample["input_ids"])), []
    while left:
        count = work.seq_len // len(left[0]["input_ids"])
        taken, left = left[:count], left[count:]
        ids, labels = (
            pad_sequence([torch.from_numpy(sample[name]) for sample in taken], batch_first=True, padding_value=fill)
            for name, fill in (("input_ids", 0), ("labels", IGNORE_INDEX))
        )
        # The padding comes last, where no token attends to it. Without a mask, the stock model has its fastest kernel.
        batches.append({"input_ids": ids, "labels": labels})
    return stock(model, work, batches)


def trl_padding_free(model: Any, work: Work, liger: bool = False) -> Pass:
    import datasets
    import tokenizers
    from trl import SFTConfig, SFTTrainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    config = SFTConfig(
        tempfile.gettempdir(),
        padding_free=True,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        use_cpu=not work.bench.is_gpu,
        bf16=False,  # the weights are, and no side runs under autocast
        report_to=[],
    )
    with mock.patch.dict(os.environ, CI="1"):  # TRL otherwise reports its use to the hub
        trainer = SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(list(map(as_lists, work.samples))),
            processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
        )
    if liger:
        apply_liger(model, fused_linear_cross_entropy=False)  # TRL has a fused loss of its own
    trainer.current_gradient_accumulation_steps = 1
    batches = [work.moved(trainer.data_collator(list(map(as_lists, row)))) for row in work.rows]
    count = work.targets.to(work.bench.device)

    def run() -> None:
        for batch in batches:
            trainer.training_step(model, dict(batch), count)

    return run


def as_lists(sample: Sample) -> dict[str, list[int]]:
    return {name: values.tolist() for name, values in sample.items()}


def apply_liger(model: Any, **options: bool) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    apply_liger_kernel_to_qwen3(model=model, **options)


def varlen_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
    """torch's variable-length flash attention for the peers, which thus need no flash-attn package."""
    states = (each[0].transpose(0, 1) for each in (query, key, value))
    offsets = (options[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    return varlen_attn(*states, *offsets, scale=options["scaling"], window_size=(-1, 0), enable_gqa=True)[None], None


@contextmanager
def undoing_liger() -> Iterator[None]:
    """Liger replaces names in the model's Python module."""
    names = vars(transformers.models.qwen3.modeling_qwen3)
    before = dict(names)
    try:
        yield
    finally:
        names.update(before)


def run_side(work: Work, family: str, side: Callable[..., Pass], attention: str | None, checkpoints: bool) -> Result:
    allocated = work.bench.allocated()
    model = work.bench.model(family, attention)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with undoing_liger():
        result = work.bench.measure(side(model, work), list(model.parameters()), allocated)
    for line in describe_kernels(model) if side is ours else ():
        print(f"  {line}")
    return result


def compare(
    bench: Bench, family: str, data: Data, sides: dict[str, Callable[..., Pass]], checkpoints: bool
) -> dict[str, Result]:
    """Print a line for each side, and return the results of those that fit the memory."""
    data, results = bench.sized(data), {}
    work = Work(bench, draw_rows(data, bench.config(family).vocab_size), data.seq_len)
    tokens = sum(len(sample["input_ids"]) for sample in work.samples)
    print(f"\n{family}, {data.name} in rows of {data.seq_len:,}: {len(work.samples):,} samples, {tokens:,} tokens")
    for name, side in sides.items():
        if "Liger" in name and not bench.is_gpu:
            print(f"{name:<36}needs a GPU")
            continue
        attention = bench.peer_attention if name in PEERS else None
        try:
            results[name] = run_side(work, family, side, attention, checkpoints)
        except torch.OutOfMemoryError:
            print(f"{name:<36}ran out of memory")
        else:
            print_result(name, tokens, results[name])
    return results


def print_result(name: str, tokens: int, result: Result) -> None:
    speed, peak = tokens / result.seconds, result.peak / 2**30
    print(f"{name:<36}{speed:>11,.0f} useful tokens/s{peak:>7.1f} GiB   gradient norm {result.gradient_norm:.4g}")


def print_goal(what: str, value: float, least: float = 0, most: float = np.inf) -> None:
    verdict = "not measured" if np.isnan(value) else "met" if least <= value <= most else "MISSED"
    print(f"  {what}: {value:.3g}; the goal of {f'at least {least}' if least else f'at most {most}'} is {verdict}")


OURS = {
    "ours": ours,
    "ours with Liger's layers": partial(ours, liger=True),
    "ours, compiled": partial(ours, compiled=True),
}
PEERS = {
    "TRL, padding-free": trl_padding_free,
    "TRL with Liger's layers": partial(trl_padding_free, liger=True),
    "transformers, flattened": flattened,
    "transformers with Liger": partial(flattened, liger=True),
}


def against_peers(bench: Bench, data: Data, checkpoints: bool) -> None:
    results = compare(bench, "qwen3", data, OURS | PEERS, checkpoints)
    best = min((results[name] for name in PEERS if name in results), default=None)
    for name, goal in zip(OURS, (1.0, 1.0, 1.3), strict=True):
        if best is not None and name in results:
            print_goal(f"{name}: speed over the fastest peer's", best.seconds / results[name].seconds, least=goal)
            print_goal(f"{name}: memory over that peer's", results[name].peak / best.peak, most=1.0)


def families(bench: Bench) -> None:
    for family in ("gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text"):
        results = compare(bench, family, CHATS, {"ours": ours, "stock, sorted and padded": sorted_and_padded}, True)
        if len(results) == 2:
            own, padded = results.values()
            print_goal("speed over the stock model's", padded.seconds / own.seconds, least=1.5)


def output_layer(bench: Bench) -> None:
    """Peak memory leaves out the states and the weight, and includes their gradients."""
    config, count = bench.config("qwen3"), bench.sized(CHATS).seq_len
    torch.manual_seed(0)
    with bench.device:
        states = torch.randn(count, config.hidden_size, dtype=bench.dtype, requires_grad=True)
        weight = torch.randn(config.vocab_size, config.hidden_size, dtype=bench.dtype).mul_(0.02).requires_grad_()
        targets, token = torch.randint(config.vocab_size, (count,)), torch.zeros(1)

    def chunked() -> None:
        size = chunk_size(config.vocab_size, bench.device)
        (
            -LinearLogprobs.apply(states, weight, None, targets, LogitTransform(), size, True, token)[0] / count
        ).backward()

    def plain() -> None:
        cross_entropy(linear(states, weight).float(), targets).backward()

    @torch.no_grad()
    def products() -> None:
        logits = states @ weight.T
        logits @ weight, logits.T @ states

    print(f"\nThe output layer and loss, for {count:,} targets")
    results = []
    for name, run in {"ours": chunked, "plain cross-entropy": plain, "three bare products": products}.items():
        states.grad = weight.grad = None
        results.append(bench.measure(run, [states, weight], bench.allocated()))
        print_result(name, count, results[-1])
    print_goal("time over the products'", results[0].seconds / results[2].seconds, most=1.4)
    print_goal("memory over plain cross-entropy's", results[0].peak / results[1].peak, most=0.333)


def balance(bench: Bench) -> None:
    print("\nBalanced steps against greedy packing")
    bench.allocated()
    tiny = ["--steps", "1", "--seq-len", "128", "--samples", "512"]
    gpu_step.main(["--device", str(bench.device), *(["--quick"] * bench.quick if bench.is_gpu else tiny)])


def data_wait(bench: Bench) -> None:
    """The built-in loop with its defaults, on an indexed file."""
    data, allocated = bench.sized(CHATS), bench.allocated()
    model, lengths = bench.model("qwen3", dtype=torch.float32), draw_lengths(data, 256 * data.rows)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=lengths.sum())
    with tempfile.TemporaryDirectory() as folder:
        with IndexedWriter(f"{folder}/corpus", np.int32) as writer:
            writer.add_documents(ids, lengths)
        settings = ["data=indexed", f"data.path={folder}/corpus", f"cache_dir={folder}/cache"]
        settings += [f"packing.seq_len={data.seq_len}", "dataloader.global_batch_size=4"]
        with hp.build_dataloader(hp.compose_config([*settings, f"dataloader.device={bench.device}"])) as loader:
            loop = Loop(loader, model, TrainConfig(lr=2e-5, max_steps=2 + data.rows), bench.device, seed=0)
            steps = loop.steps()
            list(itertools.islice(steps, 2))
            start, waited, tokens = bench.now(), loop.waited, loader.stats.tokens
            *_, last = steps
            seconds, tokens = bench.now() - start, loader.stats.tokens - tokens
    print(f"\nThe built-in loop on qwen3, with float32 weights and AdamW, in rows of {data.seq_len:,}")
    peak = torch.cuda.max_memory_allocated() - allocated if bench.is_gpu else np.nan
    print_result("ours", tokens, Result(seconds, peak, last["grad_norm"]))
    print_goal("percent of a step spent waiting for data", 100 * (loop.waited - waited) / seconds, most=1.0)


CASES: dict[str, Callable[[Bench], None]] = {
    "chats": partial(against_peers, data=CHATS, checkpoints=False),
    "documents": partial(against_peers, data=DOCUMENTS, checkpoints=True),
    "families": families,
    "output_layer": output_layer,
    "data_wait": data_wait,
    "balance": balance,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--attention", help="the peers': varlen (torch's, the default), flash_attention_2, ...")
    parser.add_argument("--quick", action="store_true", help="half the rows, timed once")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. Use --device cpu for a tiny run.")
    if options.device == "cuda":
        torch.cuda.set_device(0)
        options.device = "cuda:0"
    transformers.AttentionInterface.register("varlen", varlen_attention)
    bench = Bench(options)
    name = torch.cuda.get_device_name() if bench.is_gpu else "The CPU, whose times say nothing of a GPU"
    print(f"{name}; torch {torch.__version__}, transformers {transformers.__version__}")
    for case in options.cases:
        CASES[case](bench)


if __name__ == "__main__":
    main()
