"""Gloo processes that divide their rows get what each sample gives alone. One set of processes runs many checks."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import logsigmoid
from torch.nn.parallel import DistributedDataParallel

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import CP_LAYOUTS, GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.target_constructor import TargetConstructor
from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling import attention
from hyper_parallel.modeling.preference import REFERENCE_FIELDS, dpo_share
from hyper_parallel.modeling.prepare import compile_layers, describe_kernels
from hyper_parallel.trainer.launch.stopping import LoaderFailureGuard
from tests.modeling import cpu_kernels
from tests.modeling.families import (
    DENSE,
    HEADS,
    MROPE,
    SMALL,
    TEXT,
    VISION,
    distance,
    gradient_of,
    logprobs_alone,
    micro_batches,
    some_rows,
    tiny_model,
)
from tests.ranks import run_ranks
from tests.versions import is_older

# The second row leaves a contiguous slice empty, and the last leaves them all so.
LENGTHS = ((14, 7, 9, 10), (19,), (40,), (11, 2, 8, 1, 7), (3, 10), ())
OWN_ATTENTION = {"bloom", "mpt", "falcon alibi", *["gptj", "falcon"] * is_older("transformers", "5.27")}


def slices(rows, size, layout, **options):
    place = {"cp_rank": dist.get_rank(), "cp_size": dist.get_world_size()}
    return micro_batches(rows, size, cp_layout=layout, **place, **options)


def divided(model):
    return hp.prepare_model(model, cp_group=dist.group.WORLD)


def summed(tensor):
    dist.all_reduce(tensor := tensor.detach().clone())
    return tensor


def summed_gradient(model, batches):
    return summed(gradient_of(model, (hp.loss_share(model, *batch) for batch in batches)))


def gradient_alone(model, rows):
    return gradient_of(model, [-logprobs_alone(model, rows).mean()])


@contextmanager
def recording():
    """Each collective's name, and for an all-to-all the number of rows that arrive."""
    calls = []

    def record(collective, *args, **kwargs):
        calls.append((collective.__name__, len(args[0]) if collective.__name__ == "all_to_all_single" else None))
        return collective(*args, **kwargs)

    with mock.patch.multiple(
        dist, **{name: partial(record, getattr(dist, name)) for name in ("all_to_all_single", "all_reduce")}
    ):
        yield calls


def gradients_are_those_of_the_samples_alone(families):
    for family in families:
        model, rows = tiny_model(family), some_rows(family, LENGTHS)
        expected, orders = gradient_alone(model, rows), [None] * dist.get_world_size()
        divided(model)
        with recording() as calls:
            for number, layout in enumerate(CP_LAYOUTS):
                batches = slices(rows, 1 + number % 2, layout, flatten=number == 1)
                assert distance(summed_gradient(model, batches), expected) < 1e-4, (family, layout)
        dist.all_gather_object(orders, [name for name, _ in calls])
        assert all(order == orders[0] for order in orders), family


def only_the_keys_that_a_slice_sees_are_sent():
    rank, size = dist.get_rank(), dist.get_world_size()
    model, width = divided(tiny_model("gemma3_text")), 8 * size
    for lengths, expected in [
        ((8,) * size, []),
        ((width,), [4 * (rank > 0), 8 * rank]),
        ((9,), [4 * (rank == 1), 8 * (rank == 1)]),
    ]:
        with recording() as calls, torch.no_grad():
            hp.loss_share(model, *slices(some_rows(lengths=[lengths]), 1, "contiguous", seq_len=width)[0])
        assert [rows for _, rows in calls] == expected  # a layer with a window of 5, and one with none


def keys_that_would_take_much_memory_are_fetched_again():
    model, rows = tiny_model("llama"), some_rows(lengths=[(40,)])
    expected, counts = gradient_alone(model, rows), []
    divided(model)
    for most in (100, 0):
        with mock.patch.object(attention, "_MOST_KEPT", most), recording() as calls:
            assert distance(summed_gradient(model, slices(rows, 1, "zigzag")), expected) < 1e-4
        counts.append(sum(name == "all_to_all_single" for name, _ in calls))
    assert counts == [4, 6]


def each_image_is_encoded_on_one_rank():
    model, rows, seen = divided(tiny_model("llava")), some_rows("llava", LENGTHS), []
    embeddings = next(each for each in model.modules() if isinstance(each, torch.nn.Conv2d))
    embeddings.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    summed_gradient(model, slices(rows, 2, "per_document"))
    assert summed(torch.tensor(sum(seen))) == sum("pixel_values" in sample for row in rows for sample in row)


def videos_sounds_and_features_for_several_layers_reach_their_tokens():
    text = HEADS | {"rope_parameters": MROPE}
    eyes = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    eyes |= {"patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 1, "num_position_embeddings": 16}
    ears = SMALL | {"num_mel_bins": 4, "max_source_positions": 8}
    torch.manual_seed(0)
    seeing = transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=eyes | {"deepstack_visual_indexes": [0, 1]},
        image_token_id=95,
        video_token_id=94,
    )
    hearing = transformers.AudioFlamingo3Config(text_config=DENSE, audio_config=ears, audio_token_id=95)
    sights = {"pixel_values": torch.randn(8, 12), "image_grid_thw": torch.tensor([[1, 2, 1], [1, 2, 3]])}
    sights |= {"pixel_values_videos": torch.randn(4, 12), "video_grid_thw": torch.tensor([[1, 2, 2]])}
    sounds = {"input_features": torch.randn(2, 4, 16), "input_features_mask": torch.ones(2, 16, dtype=torch.int64)}
    image, video, audio = (TYPE2INDEX["input"][name] for name in ("image", "video", "audio"))
    for kind, config, media, tokens, runs in [
        (transformers.Qwen3VLForConditionalGeneration, seeing, sights, {image: 95, video: 94}, [image, video, image]),
        (transformers.AudioFlamingo3ForConditionalGeneration, hearing, sounds, {audio: 95}, [audio, 7, audio]),
    ]:
        ids = np.repeat([3, runs[0], 4, runs[1], 5, runs[2], 6, 8], [1, 2, 3, 4, 1, 6, 1, 1])
        batch = RowCollator()([FieldPacker()([{"input_ids": ids}], 20)]) | media | {"num_items_in_batch": 1}
        model, get_batch = divided(kind(config)), partial(GetBatch, media_token_ids=tokens)
        expected = gradient_of(model, [hp.loss_share(model, *get_batch()(batch))])
        own = get_batch(cp_rank=dist.get_rank(), cp_size=dist.get_world_size(), cp_layout="zigzag")(batch)
        assert distance(summed_gradient(model, [own]), expected) < 1e-4, kind


def a_routers_loss_is_that_of_the_whole_micro_batch():
    for family in ("mixtral", "gpt_oss", "qwen3_next", "jamba"):
        model = divided(tiny_model(family, output_router_logits=True, router_aux_loss_coef=2.0))
        rows = some_rows(lengths=LENGTHS)
        losses = [hp.loss_share(model, *batch) for batch in micro_batches(rows, 1)]
        expected = gradient_of(model, losses)
        for layout in CP_LAYOUTS:
            assert distance(summed_gradient(model, slices(rows, 1, layout)), expected) < 1e-4, (family, layout)
        own = sum(
            model(**inputs, **{name: given[name] for name in ("labels", "shift_labels", "num_items_in_batch")}).loss
            for inputs, given in slices(rows, 1, "zigzag")
        )
        torch.testing.assert_close(summed(own), sum(losses).detach())


def pairs_and_fields_give_the_loss_of_whole_rows():
    samples = [sample for row in some_rows(lengths=[(14, 9), (3, 30), (5, 4)]) for sample in row]
    pairs = [
        {name: np.concatenate([first[name], second[name]]) for name in first}
        | {"group_lengths": [len(first["labels"]), len(second["labels"])], "is_pair": True}
        | dict(zip(REFERENCE_FIELDS, (-40.0 - number, -60.0), strict=True))
        for number, (first, second) in enumerate(zip(samples[::2], samples[1::2], strict=True))
    ]
    fields = dict.fromkeys(REFERENCE_FIELDS, "sample")
    constructor = TargetConstructor(FieldPacker(), RowCollator(), seq_len=44, fields=fields, pairs=True)
    batch = constructor.build([pairs[:1], pairs[1:]]) | {"num_pairs_in_batch": torch.tensor(3)}
    model = divided(tiny_model("mixtral", router_aux_loss_coef=2.0))
    reference = divided(tiny_model("llama"))

    def own_loss(inputs, given):
        chosen, rejected = hp.sample_logprobs(model, inputs, given)[given["pairs"]].T
        return (
            -logsigmoid((chosen - rejected) / 50).sum()
            + (hp.target_logprobs(model, inputs, given) * given[REFERENCE_FIELDS[0]]).sum() / 1e4
        )

    shares = [
        lambda *inputs, other=other: dpo_share(model, other, *inputs)[0] for other in (None, copy.deepcopy(reference))
    ]
    for loss in (*shares, own_loss):
        expected = gradient_of(model, [whole := loss(*GetBatch()(batch))])
        for layout in CP_LAYOUTS:
            found = loss(*GetBatch(cp_rank=dist.get_rank(), cp_size=dist.get_world_size(), cp_layout=layout)(batch))
            assert distance(summed(gradient_of(model, [found])), expected) < 1e-4, layout
            assert loss is own_loss or torch.isclose(summed(found), whole, rtol=1e-4)


def the_gpus_kernels_take_slices():
    rows = some_rows(lengths=((290, 7, 13), (6, 19, 2, 1, 160), ()))
    for family, kernel in [
        ("mistral", "flash"),
        ("gpt_oss", "flash"),
        ("deepseek_v3", "flash"),
        ("gemma2", "Flex"),
        ("llama4_text", "Flex"),
    ]:
        model = tiny_model(family, noise=0.05, num_experts_per_tok=4, max_position_embeddings=512)
        expected = gradient_alone(model, rows)
        with pytest.MonkeyPatch.context() as patches, cpu_kernels.kernels_on_the_cpu(patches):
            patches.setattr(attention, "_MOST_KEPT", 0)
            share = torch.autocast("cpu", torch.bfloat16, enabled=kernel == "flash")(hp.loss_share)
            divided(model)
            for layout in ("zigzag", "per_sample"):
                losses = (share(model, *batch) for batch in slices(rows, 2, layout, seq_len=320))
                error = distance(summed(gradient_of(model, losses)), expected)
                assert error < (0.06 if kernel == "flash" else 1e-4), (family, layout)
            assert kernel in " ".join(describe_kernels(model)), family


def wrappers_and_checkpoints_change_nothing():
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (size,))

    def sharded(model):
        for module in reversed(list(model.modules())[1:]):
            if type(module).__name__.endswith("Layer"):
                fully_shard(module, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def compiled(model):
        return compile_layers(sharded(model), backend="aot_eager")

    # The vision models' rows have one image each, and no wrapper is told that a rank may not use the encoder.
    cases = [("lfm2", sharded), ("llama", compiled), ("idefics3", sharded), ("qwen2_vl", DistributedDataParallel)]
    for family, wrap in cases:
        model, rows = tiny_model(family).train(), some_rows(family, ((14, 7, 9), (19,)))
        expected = gradient_alone(model, rows)
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        wrapped = wrap(divided(model))
        for batch in slices(rows, 1, "contiguous"):
            (size * hp.loss_share(wrapped, *batch)).backward()
        grads = [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]
        assert distance(torch.cat([each.flatten() for each in grads]), expected) < 1e-4, family


def after_one_loaders_failure_all_repeat_the_same_micro_batch():
    def batches():
        for number in range(4):
            if number == 2 and dist.get_rank() == 1:
                raise OSError("The disk is gone.")
            yield number

    halt = LoaderFailureGuard()
    given = halt.together(halt.guard(batches()), range(dist.get_world_size()), timeout=60)
    assert [next(given) for _ in range(4)] == [0, 1, 1, 1]


def run_checks(*checks):
    for check in checks:
        check()
    return len(checks)


def on_families(*families):
    return partial(gradients_are_those_of_the_samples_alone, families)


CHECKS = {
    "2 ranks": (
        2,
        on_families("mistral", "lfm2_vl"),
        only_the_keys_that_a_slice_sees_are_sent,
        keys_that_would_take_much_memory_are_fetched_again,
        after_one_loaders_failure_all_repeat_the_same_micro_batch,
    ),
    "every family": (2, on_families(*(family for family in (*TEXT, *VISION) if family not in OWN_ATTENTION))),
    "3 ranks": (
        3,
        only_the_keys_that_a_slice_sees_are_sent,
        each_image_is_encoded_on_one_rank,
        videos_sounds_and_features_for_several_layers_reach_their_tokens,
        a_routers_loss_is_that_of_the_whole_micro_batch,
        pairs_and_fields_give_the_loss_of_whole_rows,
        the_gpus_kernels_take_slices,
        wrappers_and_checkpoints_change_nothing,
    ),
    "4 ranks": (4, on_families("gemma2", "gpt_oss", "deepseek_v3", "phi3", "qwen3_5_text", "gemma3", "qwen2_vl")),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow if name == "2 ranks" else pytest.mark.exhaustive) for name in CHECKS],
)
def test_context_ranks_learn_what_whole_samples_teach(name):
    ranks, *checks = CHECKS[name]
    assert run_ranks(ranks, run_checks, *checks, timeout=900) == [len(checks)] * ranks


def first_of(size):
    """A process group's first rank, which is enough for all that happens before a collective."""
    return dist.ProcessGroup(dist.HashStore(), 0, size)


def test_a_model_that_would_get_a_divided_sample_wrong_is_refused():
    with pytest.raises(ConfigError, match="cannot take context slices: its attention cannot be replaced"):
        hp.prepare_model(tiny_model("bloom"), cp_group=first_of(2))
    model = tiny_model("llama")
    rotary = type(model.model.rotary_emb)

    class CountingItself(rotary):
        """Right on packed rows, since attention sees only the distances within a sample."""

        def forward(self, x, position_ids):
            return super().forward(x, torch.arange(position_ids.shape[1]).expand_as(position_ids))

    model.model.rotary_emb.__class__ = CountingItself
    hp.prepare_model(model)
    with pytest.raises(ConfigError, match="a divided sample's output is not what it gives whole"):
        hp.prepare_model(model, cp_group=first_of(2))


def test_inputs_and_options_that_do_not_fit_a_slice_are_refused():
    model = hp.prepare_model(tiny_model("llama"), cp_group=first_of(2))
    (inputs, given), *_ = micro_batches(some_rows(), 1, cp_size=2)
    for message, change in {
        "is a copy of the tensor": {"cp_token_index": inputs["cp_token_index"].clone()},
        "Give the model shift_labels too": {"labels": given["labels"]},
        "takes no attention_mask": {"attention_mask": given["loss_mask"]},
        "slice 1 of 3, on rank 0 of the 2": micro_batches(some_rows(), 1, cp_rank=1, cp_size=3)[0][0],
    }.items():
        with pytest.raises(ConfigError, match=message):
            model(**inputs | change)
    for message, options in {"repack=True": {"repack": True}, "form rows": {"form": "rows"}}.items():
        with pytest.raises(ConfigError, match=f"cp_group.* does not go with .*{message}"):
            hp.prepare_model(model, cp_group=first_of(2), **options)
    with pytest.raises(ConfigError, match="must be a process group"):
        hp.prepare_model(model, cp_group=2)
