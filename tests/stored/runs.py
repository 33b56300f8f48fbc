"""The runs whose states are stored: how each came to its state, and the settings that it is resumed with."""

from collections.abc import Callable
from typing import NamedTuple

from tests.stored.cases import SHAPE, TRAINING, read_stored


class Start(NamedTuple):
    """One start of a run, which goes on until its state satisfies `stop`, and may then call `set_epoch`."""

    overrides: list
    stop: Callable
    set_epoch: int | None = None


class Run(NamedTuple):
    """resumed: the settings to resume with, where they differ from those of the last start.
    unfinished: sources whose pass does not end within a test.
    state: where the state of an older case lies. The run is repeated up to it, to learn what it had delivered.
    """

    starts: list
    resumed: list | None = None
    ranks: int = 1
    split: str = "train"
    unfinished: tuple = ()
    state: str | None = None


def at(step, micro_batch=0):
    return lambda state: (state["step"], state["micro_batch"]) == (step, micro_batch)


def in_epoch(epoch, step=0, micro_batch=0):
    return lambda state: (state["epoch"], state["epoch_step"], state["micro_batch"]) == (epoch, step, micro_batch)


def at_a_windows_edge(state):
    return state["epoch_step"] and not state["bins"] and not state["micro_batch"]


USER = "tests.stored.user_code"
TOKENIZER = "tokenizer.name=tokenizer"
FIRST_ORDER = "dataloader.order_version=1"
# A step has four micro-batches on one rank, and two on each of two.
SMALL = ["packing.seq_len=16", "packing.window=16", "dataloader.global_batch_size=4"]
ALL, ONCE = "data.stopping_strategy=all_exhausted", "data.stopping_strategy=all_exhausted_without_replacement"
BY_SAMPLES = "data.weight_unit=samples"


def indexed(*names):
    return [f"data.path=[{','.join(names)}]"]


def raw(data, *names):
    kind = ["data.kind=identity"] * (data == "stream")
    return [f"data={data}", f"data.path=[{','.join(f'{name}.jsonl' for name in names)}]", *kind]


def blend(**sources):
    return ["data=blend", *(f"+data.sources.{name}={{{options}}}" for name, options in sources.items())]


def source(path, more=""):
    return f"type:indexed,path:{path}" + (more and f",{more}")


A, BOOKS = indexed("a"), indexed("books")
CACHED, STREAM = raw("text", "part0", "part1"), raw("stream", "part0", "part1")
UNCACHED = [*CACHED, "data.cache=false"]
BLEND = blend(a=source("a", "weight:3"), b=source("b", "weight:2"))
UNWEIGHTED = blend(a=source("a"), b=source("b"))
WITH_TINY = [*blend(a=source("a", "weight:2"), tiny=source("tiny", "weight:1")), ALL]
WITH_BOOKS = blend(a=source("a", "weight:1"), books=source("books", "weight:1"))
STREAMED = "type:stream,kind:identity,path:[part0.jsonl,part1.jsonl]"
MIXED = blend(a=source("a", "weight:1"), raw="type:text,cache:false,path:part2.jsonl", stream=STREAMED)
SCHEDULED = blend(a=source("a", "weight:[[0,3],[400,1]]"), stream=f"{STREAMED},weight:[[0,1],[400,2]]")
LOCAL = [*BLEND, "data.blend_strategy=local_weighted"]
SHARDING = [*A, "dataloader.data_sharding=true"]
SEVERAL = f"+data.data_transform={{_target_:{USER}.listed_samples}}"
SKIP = "data.on_error=skip"
PAIRS = ["data=preference", "data.path=pairs.jsonl", TOKENIZER, "packing.seq_len=32"]
TURNS = ["data=chat", "data.path=turns.jsonl", "data.train_on=each_turn", TOKENIZER, "packing.seq_len=48"]
MEDIA = ["data=omni", "data.path=omni.jsonl", "tokenizer.name=processor", "packing.seq_len=32"]
GPT = ["data=gpt", "data.path=a"]
GPT_BLEND = ["data=gpt", "data.path=[0.3,a,0.7,b]", "data.num_samples=60"]
LONGER_ROWS = "phases=[{start:180,seq_len:40},{start:480,seq_len:12}]"
PHASES = "phases=[{start:180,seq_len:28,weights:{books:3}},{start:480,seq_len:12,global_batch_size:8,weights:{a:3}}]"
LARGER_STEPS = "phases=[{start:100,global_batch_size:2},{start:190,global_batch_size:6}]"
EXCLUDE = "[{file:a.bin,record:3},{file:a.bin,record:11},{file:a.bin,record:20},{file:a.bin,record:29}]"
# Short records, and enough of them for two strata, for two pools of a rare source, and for two of a lone one.
SHORT = ["data=dummy", "data.min_length=2", "data.max_length=2", "packing.seq_len=128", "packing.window=600"]
STRATA = [*SHORT, "data.num_samples=2060", "+dataloader.sampler.strata=2"]
POOLS = [*SHORT, "data.num_samples=264000", "packing.seq_len=512", "packing.window=3000"]
RARE = [
    *blend(a=source("a", "weight:99"), many="type:dummy,num_samples:4120,min_length:2,max_length:2,weight:1"),
    "packing.seq_len=128",
    "packing.window=600",
    "phases=[{start:400,weights:{a:1,many:20}}]",
]


def run(overrides, stop, **options):
    return Run([Start(overrides, stop)], **options)


def changed(before, after, first=2, second=4, **options):
    """A run whose settings changed on a resume before its state."""
    return Run([Start(before, at(first)), Start(after, at(second))], **options)


# Each of these is stored in both orders.
IN_BOTH_ORDERS = {
    "indexed_at_the_start": run(A, at(0)),
    "indexed_at_a_windows_edge": run([*A, "dataloader.global_batch_size=2"], at_a_windows_edge),
    "indexed": run(A, at(2)),
    "indexed_inside_the_first_step": run(A, at(0, 1)),
    "indexed_inside_a_step": run(A, at(3, 3)),
    "indexed_at_an_epochs_end": run(A, in_epoch(1)),
    "indexed_in_a_later_epoch": run(A, in_epoch(2, 3)),
    "two_ranks_inside_a_step": run(BOOKS, at(2, 1), ranks=2),
    "balance_window_inside_a_step": run([*BOOKS, "packing.balance=window"], at(3, 1), ranks=2),
    "lockstep_inside_a_step": run(
        [*BOOKS, "packing.balance=lockstep", "packing.attention_ratio=4", "dataloader.global_batch_size=8"],
        at(1, 2),
        ranks=2,
    ),
    "cached": run(CACHED, at(3)),
    "uncached": run(UNCACHED, in_epoch(1, 2, 1)),
    "stream": run(STREAM, at(3)),
    "stream_in_a_later_epoch": run(STREAM, in_epoch(1, 2, 1), ranks=2),
    "stream_single": run([*STREAM, "sampler=single"], at(3)),
    "books": run(BOOKS, at(4)),
    "books_single": run([*BOOKS, "sampler=single"], at(4)),
    "books_concat": run([*BOOKS, "packing=concat"], at(4, 1)),
    "books_concat_single": run([*BOOKS, "packing=concat", "sampler=single"], at(4)),
    "books_stream": run(raw("stream", "books"), at(4)),
    "rearranged": run([*A, "sampler=single", "dataloader.data_rearrange_map=order.json"], at(2)),
    "own_sampler": run([*BOOKS, f"dataloader.sampler._target_={USER}.Backwards"], in_epoch(1, 3)),
    "own_assign_rows": run([*A, f"packing._target_={USER}.AtMostTwo"], at(2, 1)),
    "batch_size_phases": run([*A, LARGER_STEPS], at(3)),
    "skip_steps": run([*BOOKS, "train.skip_steps=[2,6]"], at(3)),
    "drop_last": run([*A, "dataloader.drop_last=true"], in_epoch(1, 2)),
    "set_epoch": Run([Start(A, at(2), set_epoch=3), Start(A, at(4))]),
    "several_samples": run([*raw("text", "several"), SEVERAL, "data.cache=false"], at(2)),
    "several_samples_stream": run([*raw("stream", "several"), SEVERAL], at(2, 1)),
    "bad_records": run([*raw("text", "bad"), SKIP, "data.cache=false"], at(2)),
    "bad_records_stream": run([*raw("stream", "bad"), SKIP], at(2)),
    "pairs": run(PAIRS, at(2, 1)),
    "each_turn": run([*TURNS, "data.cache=false"], at(2)),
    "truncated": run([*raw("text", "masked"), "packing.oversized=truncate"], at(2)),
    "dropped": run([*BOOKS, "packing.oversized=drop", "dataloader.global_batch_size=2"], at(1)),
    "media": run([*MEDIA, "packing.max_patches=32"], at(2, 1)),
    "blend": run(BLEND, at(3)),
    "blend_at_an_epochs_end": run(BLEND, in_epoch(1)),
    "blend_in_a_later_epoch": run(BLEND, in_epoch(2, 2, 1), ranks=2),
    "blend_by_samples": run([*BLEND, BY_SAMPLES], in_epoch(1, 2)),
    "blend_unweighted": run(UNWEIGHTED, at(4)),
    "blend_all_exhausted": run([*BLEND, ALL], at(3)),
    "blend_all_exhausted_in_a_later_pass": run([*WITH_BOOKS, ALL], at(14, 1)),
    "blend_all_exhausted_by_samples": run([*UNWEIGHTED, ALL, BY_SAMPLES], in_epoch(1, 3)),
    "blend_with_a_tiny_source": run(WITH_TINY, at(5)),
    "blend_without_replacement": run([*WITH_BOOKS, ONCE], at(13)),
    "blend_without_replacement_by_samples": run([*UNWEIGHTED, ONCE, BY_SAMPLES], in_epoch(1, 3)),
    "blend_of_both_routes": run(MIXED, at(4, 2)),
    "blend_of_both_routes_in_a_later_pass": run([*MIXED, ALL], at(11)),
    "blend_scheduled": run(SCHEDULED, at(4)),
    "blend_concat": run([*WITH_BOOKS, "packing=concat"], at(5)),
    "blend_set_epoch": Run([Start(BLEND, at(2), set_epoch=2), Start(BLEND, at(4))]),
    "blend_reweighted": changed(BLEND, blend(a=source("a", "weight:1"), b=source("b", "weight:2")), 1, 2),
}
# The settings of these decide their order.
IN_ONE_ORDER = {
    "own_plan": run([*BOOKS, f"packing._target_={USER}.LastRowFirst"], at(3, 1)),
    "data_sharding": run(SHARDING, at(2), ranks=2),
    "data_sharding_in_a_later_epoch": run([*SHARDING, *BOOKS], in_epoch(1, 3, 1), ranks=2),
    "data_sharding_uncached": run([*UNCACHED, "dataloader.data_sharding=true"], at(2), ranks=2),
    "local_weighted": run(LOCAL, at(3, 1), ranks=2),
    "local_weighted_in_a_later_pass": run([*WITH_BOOKS, LOCAL[-1], ALL], at(14), ranks=2),
    "local_weighted_with_a_stream": run([*MIXED, LOCAL[-1], ONCE], at(4), ranks=2),
    "validation": run([*BOOKS, "data.split=[1,1]"], at(1, 1), split="valid"),
    "validation_blend": run([*BLEND, "data.split=[1,1]"], at(1), split="valid", ranks=2),
    "gpt_blend": run(GPT_BLEND, at(3), ranks=2),
    "gpt_consumed_samples": run([*GPT_BLEND, "data.consumed_samples=10"], at(2)),
    "gpt_consumed_samples_at_the_start": run([*GPT_BLEND, "data.consumed_samples=10"], at(0)),
    "gpt_inside_a_step": run(GPT, at(2, 1), ranks=2),
    "gpt_at_an_epochs_end": run(GPT, in_epoch(1)),
    "gpt_in_a_later_epoch": run([*GPT, "data.consumed_samples=3"], in_epoch(1, 2)),
    "gpt_batch_size_phases": run([*GPT_BLEND, LARGER_STEPS], at(3)),
    "seq_len_phases_before": run([*BOOKS, LONGER_ROWS], at(2)),
    "seq_len_phases_at_the_change": run([*BOOKS, LONGER_ROWS], lambda state: '"tokens":{"":2' in state["window"]),
    "seq_len_phases_in": run([*BOOKS, LONGER_ROWS], at(5, 1)),
    "seq_len_phases_after": run([*BOOKS, LONGER_ROWS, "packing=concat"], at(6)),
    "seq_len_phases_stream": run([*raw("stream", "books"), LONGER_ROWS], at(5)),
    "seq_len_changes_now": run(BOOKS, at(4), resumed=[*BOOKS, "packing.seq_len=40"]),
    "blend_phases_before": run([*WITH_BOOKS, PHASES], at(2)),
    "blend_phases_in": run([*WITH_BOOKS, PHASES], at(5)),
    "blend_phases_after": run([*WITH_BOOKS, PHASES], at(8, 1), ranks=2),
    "source_joins_in_a_phase": run(
        [*blend(a=source("a"), b=source("b", "weight:0")), "phases=[{start:200,weights:{b:1}}]"], at(2)
    ),
    "source_retired_in_a_phase": run([*BLEND, "phases=[{start:150,weights:{b:0}}]"], at(5), unfinished=("b",)),
    "max_passes": run([*A, "data.max_passes=2"], at(2)),
    "max_passes_run_out": run([*A, "data.max_passes=1"], in_epoch(1)),
    "max_passes_fraction": run([*BOOKS, "data.max_passes=1.5"], in_epoch(1, 1)),
    "blend_max_passes": run(
        [*blend(a=source("a", "max_passes:2"), b=source("b", "max_passes:1"), books=source("books")), ALL], at(14)
    ),
    "blend_max_passes_fraction": run(blend(a=source("a", "max_passes:1.5"), b=source("b", "max_passes:0.75")), at(2)),
    "exclude": run([*A, f"data.exclude={EXCLUDE}"], at(2)),
    "exclude_added": changed(BLEND, blend(a=source("a", f"weight:3,exclude:{EXCLUDE}"), b=source("b", "weight:2"))),
    "exclude_stream": run([*STREAM, "data.exclude=[{file:part0.jsonl,record:4},{file:part1.jsonl,record:9}]"], at(2)),
    "shard_appended": changed(A, indexed("a", "books")),
    "shard_removed": changed(indexed("a", "b", "books"), indexed("b", "books")),
    "shard_comes_back": Run(
        [Start(indexed("a", "books"), at(2)), Start(BOOKS, at(3)), Start(indexed("a", "books"), at(4))]
    ),
    "shards_change_now": run(indexed("a", "books"), at(4), resumed=indexed("books", "b")),
    "shards_changed_cached": changed(CACHED, raw("text", "part1", "part2"), 1, 2),
    "shards_changed_stream": changed(STREAM, raw("stream", "part1", "part2"), 1, 2),
    "blend_shard_appended": changed(UNWEIGHTED, blend(a=source("[a,books]"), b=source("b"))),
    "source_removed": changed([*WITH_BOOKS, *UNWEIGHTED], UNWEIGHTED),
    "source_renamed": changed(UNWEIGHTED, blend(a=source("a"), other=source("b"))),
    "becomes_a_source": changed(A, BLEND),
    "pools_of_a_lone_source": run(POOLS, at(256)),
    "pools_in_the_first": run(RARE, at(6)),
    "pools_in_the_second": run(RARE, at(13)),
    "strata": run(STRATA, at(4)),
    "several_samples_cached": run([*raw("text", "several"), SEVERAL.replace("listed_samples", "ListedSamples")], at(2)),
    "bad_records_cached": run([*raw("text", "bad"), SKIP], at(2)),
    "each_turn_shared": run([*TURNS, "packing.share_prefixes=true"], at(1, 1), ranks=2),
    "pad_multiple": run([*BOOKS, "packing.pad_multiple=4"], at(3)),
    "oversized_single": run([*BOOKS, "packing.oversized=single"], at(2)),
    "default_window": run([*WITH_BOOKS, "packing.window=null", "packing.balance=window"], at(5), ranks=2),
}

# Run folders, which are kept whole. Each has the checkpoints of steps 2 and 3.
TINY_MODEL = ["model.hidden_size=8", "model.layers=1"]
FOLDERS = {
    "indexed": [*A, *TINY_MODEL],
    "indexed_order_1": [*A, *TINY_MODEL, FIRST_ORDER],
    "recipe": [*WITH_BOOKS, PHASES, "model=none"],
    "blend_order_1": [*MIXED, FIRST_ORDER, "model=none"],
    "gpt": [*GPT_BLEND, "model=none"],
}


def _with(run, before=(), after=()):
    starts = [start._replace(overrides=[*before, *start.overrides, *after]) for start in run.starts]
    return run._replace(starts=starts, resumed=run.resumed and [*before, *run.resumed, *after])


def new_runs():
    """Those of `v2_full`."""
    first = {f"{name}_order_1": _with(each, after=[FIRST_ORDER]) for name, each in IN_BOTH_ORDERS.items()}
    runs = {**IN_BOTH_ORDERS, **first, **IN_ONE_ORDER}
    for name, overrides in FOLDERS.items():
        runs[f"run_{name}"] = run(overrides, at(3), state=f"v2_full/runs/{name}/checkpoints/step-00000003/{MANIFEST}")
    return {name: _with(each, before=SMALL) for name, each in runs.items()}


# The older folders. The scripts that wrote them, and their inputs, are in commit c18fafd.
MANIFEST = "manifest.json#loader"


def _file(data, path, *more):
    return [f"data={data}", f"data.path={path}", TOKENIZER, *more]


def _parts(data, *numbers, more=()):
    return _file(data, f"[{','.join(f'part{number}.jsonl' for number in numbers)}]", *more)


RECORDS = _file("text", "text.jsonl")
CLASS = f"+data.data_transform={{_target_:{USER}.WordNumbers,offset:3}}"
FUNCTION = f"+data.data_transform={{_target_:{USER}.word_numbers}}"
BOUND = f"+data.data_transform={{_target_:{USER}.shifted_word_numbers,offset:2}}"
PREPARED_BLEND = blend(a=source("prepared", "weight:2"), b=source("unmasked", "weight:1"))
LONG = _file("text", "long.jsonl", "packing.oversized=split")
V1_MORE = {
    "omni": ["data=omni", "tokenizer.name=processor", "data.path=omni.jsonl"],
    "omni_in_a_store": ["data=omni", "tokenizer.name=processor", "data.path=memory://stored/omni.jsonl"],
    "omni_transform_class": _file("omni", "memory://stored/text.jsonl", CLASS),
    "omni_transform_bound": _file("omni", "memory://stored/text.jsonl", BOUND),
    "chat_cached": _file("chat", "chat.jsonl"),
    "text_cached": RECORDS,
    "text_uncached": [*RECORDS, "data.cache=false"],
    "csv_cached": _file("text", "text.csv"),
    "csv_uncached": _file("text", "text.csv", "data.cache=false"),
    "csv_stream": _file("stream", "text.csv"),
    "parquet_cached": _file("text", "text.parquet"),
    "parquet_uncached": _file("text", "text.parquet", "data.cache=false"),
    "parquet_stream": _file("stream", "text.parquet"),
    "txt_cached": _file("text", "text.txt"),
    "txt_stream": _file("stream", "text.txt"),
    "gzip_stream": _file("stream", "text.jsonl.gz"),
    "transform_class_cached": [*RECORDS, CLASS],
    "transform_class_uncached": [*RECORDS, CLASS, "data.cache=false"],
    "transform_class_stream": _file("stream", "text.jsonl", CLASS),
    "transform_function_uncached": [*RECORDS, FUNCTION, "data.cache=false"],
    "transform_function_stream": _file("stream", "text.jsonl", FUNCTION),
    "transform_bound_uncached": [*RECORDS, BOUND, "data.cache=false"],
    "transform_bound_stream": _file("stream", "text.jsonl", BOUND),
    "dataset_with_lengths": [f"data._target_={USER}.counting", "+data.with_lengths=True"],
    "dataset_without_lengths": [f"data._target_={USER}.counting", "+data.with_lengths=False"],
    "dummy": ["data=dummy", "data.num_samples=50", "data.min_length=2", "data.max_length=30", "data.vocab_size=40"],
    "blend_first_exhausted": [*PREPARED_BLEND, "data.stopping_strategy=first_exhausted"],
    "blend_all_exhausted": [*PREPARED_BLEND, ALL],
    "blend_without_replacement": [*PREPARED_BLEND, ONCE],
    "blend_local_weighted": [*PREPARED_BLEND, "data.blend_strategy=local_weighted"],
    "data_sharding": ["data.path=prepared", "dataloader.data_sharding=true"],
    "long_documents": LONG,
    "long_documents_concat": [*LONG, "packing=concat"],
}
LONG_PAIRS = ["data.path=pairs.jsonl", TOKENIZER, "packing.seq_len=48"]
LOCKSTEP = ["packing.balance=lockstep", "packing.attention_ratio=4", "dataloader.global_batch_size=12"]
MANY = ["data=dummy", "data.num_samples=3000", "data.min_length=8", "data.max_length=70", "packing.seq_len=128"]
V2_MORE = {
    "pairs": ["data=preference", *LONG_PAIRS],
    "pairs_stream": ["data=stream", "data.kind=preference", *LONG_PAIRS],
    "pairs_shared": ["data=preference", *LONG_PAIRS, "packing.share_prefixes=true"],
    "pairs_lockstep": ["data=preference", *LONG_PAIRS, *LOCKSTEP],
    "turns_shared": [*TURNS, "packing.share_prefixes=true"],
    "fields": _file("text", "scored.jsonl", "+fields={score:sample,logprobs:token}"),
    "large_window": [*MANY, "packing.window=2000"],
    "lockstep": [*MANY, "packing.window=200", *LOCKSTEP],
    "datatrove": ["data.path=memory://stored/tokens.ds"],
    "numpy": ["data.path=memory://stored/tokens.npy", "data.eod_id=1"],
    "hash_split": ["data.path=prepared", "data.split=[3,1]", "data.split_by=hash"],
    "plan": ["data.path=memory://stored/prepared/", "packing.window=8"],
}
ON_TWO_RANKS = {"blend_local_weighted", "data_sharding", "lockstep", "pairs_lockstep"}
# The starts before the last, of two steps each, of the cases of v2 that were resumed under other settings.
V2_EARLIER_STARTS = {
    "hash_split": [_parts("text", 0, 1, more=["data.split=[3,1]", "data.split_by=hash"])],
    "becomes_a_source": [["data.path=prepared"]],
    "excluded": [_parts("text", 0, 1, 2)],
    **{f"{data}_shards": [_parts(data, 0, 1), _parts(data, 0, 1, 2)] for data in ("text", "stream")},
}


def _stored(state, overrides, earlier=(), **options):
    saved = read_stored(state)
    order = [FIRST_ORDER] * (saved["version"] == 1)
    starts = [Start([*each, *SHAPE], at(2 * number)) for number, each in enumerate(earlier, 1)]
    starts = starts or [Start([*overrides, *order], at(saved["step"], saved["micro_batch"]))]
    return Run(starts, overrides, state=state, **options)


def older_runs(here):
    """By folder and name."""
    runs = {}
    for path in sorted(here.glob("v[12]/states/*.json")):
        folder, name, file = path.parts[-3], path.stem, path.relative_to(here)
        overrides = [*read_stored(f"{file}#overrides"), *SHAPE]
        earlier = V2_EARLIER_STARTS.get(name, ())
        runs[folder, name] = _stored(f"{file}#state", overrides, earlier, unfinished=("data",) * (name == "strata"))
    for folder, cases in (("v1_more", V1_MORE), ("v2_more", V2_MORE)):
        for name, own in cases.items():
            state, ranks = f"{folder}/loaders/{name}.json#state", 2 if name in ON_TWO_RANKS else 1
            runs[folder, name] = _stored(state, [*SHAPE, *own], ranks=ranks)
    for folder, path in (("v1", "checkpoint"), ("v2", "checkpoint"), ("v2_more", "sharded")):
        runs[folder, path] = _stored(f"{folder}/{path}/{MANIFEST}", TRAINING)
    runs["v1_more", "run"] = _stored(f"v1_more/runs/indexed/checkpoints/step-00000004/{MANIFEST}", TRAINING)
    # Its records were made by its test, and are now among the inputs of v2_full.
    runs["v2_full", "plain_labels"] = _stored("v1_more/plain_labels.json#state", [*raw("text", "a"), *SHAPE])
    return runs
