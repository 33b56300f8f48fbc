"""Fused kernels. A test with a device runs on stand-ins on the CPU, and on the real kernels under `make test-gpu`."""

import copy
import inspect
import sys
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from torch.nn import attention as torch_attention
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers.integrations import flash_attention

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling import attention, attention_kernels, kernel_choice
from hyper_parallel.modeling.prepare import compile_layers, describe_kernels
from hyper_parallel.modeling.segments import Segments
from tests.modeling import cpu_kernels
from tests.modeling.families import (
    TEXT,
    VISION,
    distance,
    gradient_of,
    logprobs_alone,
    micro_batches,
    on_device,
    some_rows,
    tiny_model,
)
from tests.modeling.trees import saved_by_attention, tree_and_sample, turns

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

FLASH, FLEX, LOOP = "torch's flash attention", "FlexAttention", "a loop over samples"
OFFSETS, CARRIED, ROWS = "its own kernels with", "its own kernels, with the state carried", "padded rows"
# One sample is longer than a kernel's tile. The last row is all padding.
LENGTHS, WIDTH = ((140, 7, 13), (6, 19, 2, 1, 60), ()), 160
# Every token takes every expert, since rounding could tip a router's choice. Triton kernels need sizes of 16 or more.
FAMILIES = {
    "llama": ({}, [FLASH]),
    "qwen3": ({}, [FLASH]),
    "mistral": ({}, [FLASH]),
    "gemma2": ({}, [FLEX]),
    "gpt_oss": ({"num_experts_per_tok": 4}, [FLASH]),
    "deepseek_v3": ({"num_experts_per_tok": 4}, [FLASH]),
    "llama4_text": ({"num_experts_per_tok": 4}, [ROWS, FLEX, FLASH]),
    "qwen3_5_text": ({"linear_key_head_dim": 32, "linear_value_head_dim": 32}, [OFFSETS, FLASH]),
    "bamba": ({"mamba_expand": 4, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32}, [OFFSETS, FLASH]),
    "lfm2": ({}, [OFFSETS, FLASH]),
}
PACKAGES = {
    "qwen3_5_text": ("fla", "causal_conv1d"),
    "bamba": ("mamba_ssm", "causal_conv1d"),
    "lfm2": ("causal_conv1d",),
}
# On the CPU, bfloat16 moves these gradients by up to 0.013, and samples that see each other by 0.67.
ROUNDING = 0.06


@pytest.fixture
def flash(monkeypatch):
    with cpu_kernels.kernels_on_the_cpu(monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture
def model_on(device, request, monkeypatch):
    """Makes a family's model on the device, with real kernels on a GPU and with their stand-ins on the CPU."""
    if device.type == "cpu":
        request.getfixturevalue("flash")

    def make(family, torchs_flex=False, **changes):
        model = model_of(family, **changes).to(device)
        if device.type == "cpu":
            cpu_kernels.install_sequence_kernels(monkeypatch, model)
            if torchs_flex:
                cpu_kernels.use_torchs_flex_attention(monkeypatch)
        elif not all(map(find_spec, PACKAGES.get(family, ()))):
            pytest.skip("needs the extra hyper-parallel[hybrid]")
        return model

    return make


def model_of(family, **changes):
    return tiny_model(family, noise=0.05, **FAMILIES.get(family, [{}])[0] | {"max_position_embeddings": 512} | changes)


@cache
def samples(shared=False):
    """Rows of samples. With `shared` there is one, in which a long and a short prompt have three answers each."""
    if not shared:
        return some_rows(lengths=LENGTHS)
    ((*prompts,), (*answers,)) = some_rows(lengths=((131, 4), (9, 1, 17)))
    joined = ((prompt["input_ids"], answer["input_ids"]) for prompt in prompts for answer in answers)
    return [[{"input_ids": np.r_[first, second], "labels": np.r_[first * 0 - 100, second]} for first, second in joined]]


@cache
def expected_gradient(family, shared=False):
    """In float32 on the CPU, from each sample alone."""
    model = model_of(family)
    return gradient_of(model, [-logprobs_alone(model, samples(shared)).mean()])


def batches_on(device, shared=False, rows=None):
    rows = rows or samples(shared)
    if shared:
        return on_device(hp.pack_step(rows[0], 256, share_prefixes=True).batches(0), device)
    return on_device(micro_batches(rows, 2, WIDTH), device)


def packed_gradient(model, shared=False, rows=None, bf16=True):
    device = model.device
    loss_share = torch.autocast(device.type, torch.bfloat16, enabled=bf16)(hp.loss_share)
    return gradient_of(model, [loss_share(model, *batch) for batch in batches_on(device, shared, rows)]).cpu()


def assert_kernels(model, kernels):
    lines = describe_kernels(model)
    assert len(lines) == len(kernels), lines
    assert all(line.partition(": ")[2].startswith(kernel) for line, kernel in zip(lines, kernels, strict=True)), lines


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_packed_and_the_shared_gradient_in_bf16_are_those_of_the_samples_alone(family, model_on):
    expected = [expected_gradient(family, shared) for shared in (False, True)]
    model = model_on(family).train()
    assert distance(packed_gradient(model), expected[0]) < ROUNDING
    assert_kernels(model, FAMILIES[family][1])
    assert distance(packed_gradient(model, shared=True), expected[1]) < ROUNDING
    assert any(CARRIED in line for line in describe_kernels(model)) == (OFFSETS in FAMILIES[family][1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*TEXT, *VISION])
def test_every_family_is_exact_in_float32_with_whatever_kernels_it_gets(family, flash, monkeypatch):
    model, rows = tiny_model(family), some_rows(family)
    expected = gradient_of(model, [-logprobs_alone(model, rows).mean()])
    cpu_kernels.install_sequence_kernels(monkeypatch, model)
    losses = (hp.loss_share(model, *batch) for batch in micro_batches(rows, 2))
    assert distance(gradient_of(model, losses), expected) < 1e-4
    # In Gemma 3, an image's tokens all see each other.
    assert any(LOOP in line for line in describe_kernels(model)) == (family == "gemma3")


def test_a_leak_is_far_larger_than_the_rounding_that_these_tests_allow():
    model = hp.prepare_model(model_of("llama"), form="given")
    rows = [[{name: np.concatenate([each[name] for each in row]) for name in row[0]}] for row in samples()[:2]]
    assert distance(packed_gradient(model, rows=rows), expected_gradient("llama")) > 5 * ROUNDING


def test_the_sinks_get_their_own_gradient(model_on):
    model, alone = model_on("gpt_oss"), model_of("gpt_oss")
    gradient_of(alone, [-logprobs_alone(alone, samples()).mean()])
    packed_gradient(model)
    for found, expected in zip(model.model.layers, alone.model.layers, strict=True):
        for name in ("sinks", "q_proj.weight", "k_proj.weight"):
            gradients = (layer.self_attn.get_parameter(name).grad.cpu() for layer in (found, expected))
            assert distance(*gradients) < ROUNDING, name


@pytest.mark.slow
def test_float32_goes_through_flex_attention_with_its_sinks_and_window(model_on):
    model = model_on("gpt_oss", torchs_flex=True)
    assert distance(packed_gradient(model, bf16=False), expected_gradient("gpt_oss")) < 1e-3
    assert_kernels(model, [FLEX])


def test_a_model_that_was_loaded_with_eager_attention_gets_a_kernel(model_on):
    model = model_on("llama", attention="eager")
    assert distance(packed_gradient(model), expected_gradient("llama")) < ROUNDING
    assert_kernels(model, [FLASH])


def test_dropout_is_the_kernels_and_a_checkpoint_repeats_it(model_on):
    gradients = []
    for checkpoints in (False, True):
        model = model_on("llama", attention_dropout=0.5).train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        gradients.append(packed_gradient(model))
        assert_kernels(model, [FLASH])
    assert distance(*gradients) < 0.01 and distance(gradients[0], expected_gradient("llama")) > 2 * ROUNDING


@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        ("mistral", LOOP),
        ("mistral", FLASH),
        ("lfm2", LOOP),
        ("lfm2", FLASH),
        pytest.param("gemma2", FLEX, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_text", FLASH, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
def test_selective_checkpointing_is_right_from_the_first_step(family, kernel, shared, model_on, monkeypatch):
    def save_what_is_not_overwritten(context, operator, *args, **kwargs):
        is_saved = any(word in str(operator) for word in ("mm.", "attention", "arange", "randn", "index_select"))
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    expected, model = expected_gradient(family, shared), model_on(family, torchs_flex=True).train()
    if kernel == LOOP:
        monkeypatch.setattr(kernel_choice, "DEVICES", set())
    contexts = partial(create_selective_checkpoint_contexts, save_what_is_not_overwritten)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert distance(packed_gradient(model, shared), expected) < ROUNDING
    is_cpus_own = kernel == LOOP and shared and family == "lfm2" and model.device.type == "cpu"
    kernel = attention_kernels.CPU_FLASH if is_cpus_own else kernel
    assert describe_kernels(model)[-1].partition(": ")[2].startswith(kernel)


def test_two_rows_are_one_call_of_the_kernel_and_the_trial_is_not_repeated(flash):
    model = model_of("llama")
    packed_gradient(model)
    flash.tokens.clear()
    packed_gradient(model)
    assert flash.tokens == [2 * WIDTH, 2 * WIDTH, WIDTH, WIDTH]
    assert describe_kernels(model) == ["LlamaAttention (2 layers): torch's flash attention 2"]
    assert describe_kernels(copy.deepcopy(model)) == []


def ignores_the_window(arguments):
    arguments.update(window_size_left=None, is_causal=True)


def is_wrong_above_128_tokens(arguments):
    arguments["scale"] *= 2 if arguments["max_q"] > 128 else 1


def has_a_wrong_backward_pass(arguments):
    if "out" in arguments:
        arguments["out"] = arguments["out"] * 0


def ignores_dropout(arguments):
    arguments["dropout_p"] = 0.0


def drops_other_scores_in_the_backward_pass(arguments):
    arguments["rng_state"] = torch.ones(2, dtype=torch.int64)


def refuses_the_card(arguments):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


@pytest.mark.parametrize(
    ("fault", "changes", "report"),
    [
        (ignores_the_window, {"sliding_window": 128}, "gave outputs on a long sample"),
        (is_wrong_above_128_tokens, {"sliding_window": None}, "gave outputs on a long sample"),
        (has_a_wrong_backward_pass, {}, "gave gradients on short samples"),
        (ignores_dropout, {"attention_dropout": 1e-6}, "gave a dropout other than"),
        (drops_other_scores_in_the_backward_pass, {"attention_dropout": 1e-6}, "gave a dropout other than"),
        (refuses_the_card, {"num_hidden_layers": 1}, "raised RuntimeError: FlashAttention only supports Ampere"),
    ],
)
def test_a_faulty_kernel_is_not_used(flash, logged, monkeypatch, fault, changes, report):
    monkeypatch.setattr(attention, "candidates", lambda *call: attention_kernels.candidates(*call)[:1])
    flash.change, model = fault, model_of("mistral", **changes).train()
    expected = gradient_of(model, [-logprobs_alone(model, samples()).mean()])
    kernel_choice.warn_once.cache_clear()
    assert distance(packed_gradient(model), expected) < ROUNDING
    assert_kernels(model, [f"{LOOP} ({FLASH} 2 {report}"])
    assert sum("has no fused kernel" in message and report in message for message in logged) == 1


def test_the_trial_crosses_a_window_that_is_longer_than_its_other_samples(flash, monkeypatch):
    monkeypatch.setattr(attention, "candidates", lambda *call: attention_kernels.candidates(*call)[:1])
    flash.change, model = ignores_the_window, model_of("mistral", sliding_window=600, num_hidden_layers=1)
    for width, kernel in ((512, FLASH), (640, LOOP)):
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            hp.loss_share(model, *micro_batches(samples()[:1], 1, width)[0])
        assert describe_kernels(model)[-1].partition(": ")[2].startswith(kernel)


ONE_CAPPED_LAYER = {"attn_logit_softcapping": 50.0, "num_hidden_layers": 1, "layer_types": ["full_attention"]}


@pytest.fixture
def flash_package(monkeypatch):
    def checked(*args, **options):
        inspect.signature(real).bind(*args, **options)
        return cpu_kernels.flash_package(*args, **options)

    real = flash_attention._flash_attention_forward
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", checked)


@pytest.mark.parametrize(
    ("family", "changes", "kernel"),
    [
        ("mistral", {}, "flash_attention_2"),
        ("gpt_oss", {}, f"{FLASH} 2 (flash_attention_2 gave outputs"),
        # Scores of the usual size would not show that the package's stand-in has no soft cap.
        ("gemma2", ONE_CAPPED_LAYER, f"{FLEX} (flash_attention_2 gave outputs on large scores"),
    ],
)
def test_the_flash_package_that_a_model_was_loaded_with_comes_first(flash, flash_package, family, changes, kernel):
    model = model_of(family, **changes)
    expected = gradient_of(model, [-logprobs_alone(model, samples(shared=True)).mean()])
    model.config._attn_implementation_internal = "flash_attention_2"
    assert distance(packed_gradient(model, shared=True), expected) < ROUNDING
    assert_kernels(model, [kernel])


@pytest.mark.parametrize(
    ("family", "changes", "kernel"),
    [
        ("mistral", {}, FLASH),
        ("gemma2", ONE_CAPPED_LAYER, FLEX),
        ("llama", {"num_hidden_layers": 1}, "flash_attention_2"),
    ],
)
def test_a_kernel_keeps_only_the_trees_own_keys_for_the_backward_pass(
    model_on, device, request, family, changes, kernel
):
    model = model_on(family, **changes)
    if kernel == "flash_attention_2":
        request.getfixturevalue("flash_package") if device.type == "cpu" else pytest.importorskip("flash_attn")
        model.config._attn_implementation_internal = kernel
    with torch.autocast(device.type, torch.bfloat16):
        assert saved_by_attention(model) < 1.2
    assert_kernels(model, [kernel])


def test_flash_attention_gets_at_most_a_trees_keys_at_a_time_in_both_directions(flash):
    model, rows = model_of("llama", num_hidden_layers=1), [turns(16)]
    expected = gradient_of(model, [-logprobs_alone(model, rows).mean()])
    packed_gradient(model, True, rows)
    calls, flash.change = [], lambda arguments: calls.append(("out" in arguments, len(arguments["key"])))
    assert distance(packed_gradient(model, True, rows), expected) < ROUNDING
    tree = batches_on(model.device, True, rows)[0][0]["input_ids"].numel()
    forward, backward = ([keys for is_backward, keys in calls if is_backward == side] for side in (False, True))
    assert forward == backward and max(forward) <= tree < sum(forward) / 5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_trees_peak_memory_on_the_gpu_is_about_that_of_one_sample_as_long(family):
    model, peaks = model_of(family, head_dim=64, num_key_value_heads=4).to("cuda", torch.bfloat16), []
    for batch in on_device(tree_and_sample(turns(40, 200)), model.device):
        for _ in range(2):  # the first has the trial
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            hp.loss_share(model, *batch).backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] < 1.75 * peaks[1]


def test_flash_attention_in_float32_is_refused():
    model = tiny_model("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ConfigError, match=r"only 16-bit.*train\.bf16=true"):
        packed_gradient(model, bf16=False)
    assert model.config._attn_implementation == "flash_attention_2"


def test_an_attention_function_with_a_weight_of_its_own_gets_no_kernel(flash, monkeypatch):
    from transformers.models.llama import modeling_llama

    def gated(module, query, *args, **options):
        return plain(module, query * (1 + module.gate), *args, **options)

    plain, model = modeling_llama.eager_attention_forward, model_of("llama", attention="eager", num_hidden_layers=1)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", gated)
    monkeypatch.setattr(attention, "candidates", lambda *call: attention_kernels.candidates(*call)[:1])
    gate = model.model.layers[0].self_attn.gate = torch.nn.Parameter(torch.zeros(()))
    packed_gradient(model)
    assert_kernels(model, [f"{LOOP} ({FLASH} 2 gave no gradient to a weight"])
    assert gate.grad != 0


@pytest.mark.parametrize(("dropout", "version"), [(0.0, "FA3"), (1e-6, "FA2")])
def test_the_newest_flash_attention_that_works_is_active_only_during_its_calls(flash, monkeypatch, dropout, version):
    def note(arguments):
        active.append(torch_attention.current_flash_attention_impl() or "FA2")
        if active[-1] == "FA3" and arguments["dropout_p"]:
            raise RuntimeError("dropout_p must be 0")

    # The card is a Hopper, and the package of version 4 is not installed.
    monkeypatch.setattr(attention_kernels, "_generation", lambda device: 9)
    registered = torch_attention._registry._FLASH_ATTENTION_IMPLS
    monkeypatch.setitem(registered, "FA4", partial(registered["FA4"], "no_such_package"))
    monkeypatch.setitem(registered, "FA3", lambda: SimpleNamespace(remove=lambda: None))
    active, flash.change, model = [], note, model_of("llama", attention_dropout=dropout).train()
    assert distance(packed_gradient(model), expected_gradient("llama")) < ROUNDING
    assert_kernels(model, [f"{FLASH} {version[-1]}"])
    assert set(active[-6:]) == {version} and torch_attention.current_flash_attention_impl() is None


@pytest.mark.parametrize(
    ("family", "kernel"),
    [("lfm2", "causal_conv1d_fn"), ("qwen3_5_text", "torch_chunk_gated_delta_rule"), ("bamba", "mamba2_chunk_scan")],
)
def test_a_layer_with_one_kernel_that_ignores_the_offsets_gets_padded_rows(flash, monkeypatch, family, kernel):
    expected, model = expected_gradient(family), model_of(family)
    cpu_kernels.install_sequence_kernels(monkeypatch, model, ignoring=[kernel])
    assert distance(packed_gradient(model), expected) < ROUNDING
    assert_kernels(model, [f"{ROWS} of one sample each ({OFFSETS} cu_seqlens and seq_idx gave", FLASH])


@pytest.mark.parametrize(
    ("family", "kernel", "fault"),
    [
        ("qwen3_5_text", "torch_chunk_gated_delta_rule", "outputs"),
        ("bamba", "mamba2_chunk_scan", "gradients"),
        pytest.param("qwen3_5_text", "torch_chunk_gated_delta_rule", "gradients", marks=pytest.mark.exhaustive),
        pytest.param("bamba", "mamba2_chunk_scan", "outputs", marks=pytest.mark.exhaustive),
    ],
)
def test_a_layer_whose_kernel_loses_the_state_or_its_gradient_unfolds_the_tree(
    flash, monkeypatch, family, kernel, fault
):
    def faulty(*args, **options):
        for name in options.keys() & {"initial_state", "initial_states"}:
            options[name] = None if options[name] is None or fault == "outputs" else options[name].detach()
        return right(*args, **options)

    expected, model = expected_gradient(family, True), model_of(family)
    right = getattr(sys.modules[type(model).__module__], kernel)
    monkeypatch.setattr(sys.modules[type(model).__module__], kernel, faulty)
    assert distance(packed_gradient(model, shared=True), expected) < ROUNDING
    assert_kernels(model, [ROWS, FLASH])
    assert f"its branches gave {fault}" in describe_kernels(model)[0]


def test_a_hybrid_without_its_packages_gets_padded_rows_and_is_told_of_the_extra(flash, logged):
    model = model_of("lfm2")
    kernel_choice.warn_once.cache_clear()
    assert distance(packed_gradient(model), expected_gradient("lfm2")) < ROUNDING
    assert_kernels(model, [ROWS, FLASH])
    assert sum("hyper-parallel[hybrid]" in message for message in logged) == 1


# The last segment goes on from the second, so the tree is not laid out depth first.
PREFIXES = [np.r_[:0], np.r_[:350], np.r_[:0], np.r_[:350, 520:523]]
SHARING_SEGMENTS = Segments((1, 1000), np.array([520, 290, 1, 189]), np.zeros(4, bool), torch.device("cpu"), PREFIXES)


def seen_keys(segments, window=None, chunk=None):
    """For each query, which tokens it sees."""
    allowed = torch.zeros(2 * segments.shape[1:], dtype=torch.bool)
    for prefix, start, length in zip(segments.prefixes, segments.starts, segments.lengths, strict=True):
        path = np.r_[prefix, start : start + length]
        for position in range(len(prefix), len(path)):
            first = max(position - window + 1, 0) if window else position - position % chunk if chunk else 0
            allowed[path[position], path[first : position + 1]] = True
    return allowed


@pytest.mark.parametrize("locality", [{}, {"window": 200}, {"chunk": 300}])
def test_the_blocks_for_flex_attention_cover_what_each_query_sees(locality):
    bounds = attention_kernels.Bounds.of(SHARING_SEGMENTS, attention_kernels.Locality(**locality), FLEX)
    allowed, lists = seen_keys(SHARING_SEGMENTS, **locality), bounds.blocks[4:]
    first, own, ends = (each[:1000] for each in bounds.blocks[:1] + bounds.blocks[2:4])
    assert allowed.equal((first[:, None] <= own) & (own <= own[:, None]) & (own[:, None] < ends))
    expected = create_block_mask(lambda b, h, query, key: allowed[query, key], None, None, *allowed.shape, device="cpu")
    found = BlockMask(allowed.shape, *lists, BLOCK_SIZE=(128, 128), mask_mod=None)
    # A block of queries from two segments may also get the blocks of keys between theirs.
    assert (found.to_dense() - expected.to_dense()).min() >= 0 and found.sparsity() > expected.sparsity() - 7
    assert found.full_kv_indices.equal(expected.full_kv_indices)
    assert found.full_kv_num_blocks.equal(expected.full_kv_num_blocks)
    transposed = BlockMask.from_kv_blocks(*lists[:4])
    for name in ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"):
        assert getattr(found, name).equal(getattr(transposed, name)), name


HAS_OLD_EXPERTS = Version(transformers.__version__) < Version("5.27")
EXPERTS_COMPILE = pytest.mark.skipif(HAS_OLD_EXPERTS, reason="its float32 experts run between graphs")


def counting_backend(graphs, device):
    """On a GPU it is the real compiler."""
    backend = torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")
    return lambda graph, inputs: graphs.append(graph) or backend(graph, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shared", "checkpoints", "kinds_of_layer"),
    [
        ("qwen3", False, False, 1),
        pytest.param("mistral", True, True, 1, marks=pytest.mark.exhaustive),
        pytest.param("gemma2", True, False, 2, marks=pytest.mark.exhaustive),
        pytest.param("gpt_oss", False, False, 2, marks=[pytest.mark.exhaustive, EXPERTS_COMPILE]),
        pytest.param("deepseek_v3", False, False, 2, marks=[pytest.mark.exhaustive, EXPERTS_COMPILE]),
    ],
)
def test_each_kind_of_layer_is_one_graph_for_all_lengths(model_on, device, family, shared, checkpoints, kinds_of_layer):
    graphs, alone, model = [], model_of(family), model_on(family, torchs_flex=True).train()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    names = list(model.state_dict())
    assert compile_layers(model, backend=counting_backend(graphs, device), fullgraph=True) is model
    counts = []
    for lengths in ((50, 50), (140, 7, 13), (30, 3, 3, 3, 3, 100), (150,)):
        rows = some_rows(lengths=[lengths])
        if shared:  # every sample is also the prompt of a second one
            rows[0] += [{name: np.r_[each[:-1], 5, 6] for name, each in sample.items()} for sample in rows[0]]
        expected = gradient_of(alone, [-logprobs_alone(alone, rows).mean()])
        assert distance(packed_gradient(model, shared, rows), expected) < ROUNDING
        counts.append(len(graphs))
    # `pack_step` does not pad, and a second width compiles once more, for all widths.
    assert counts == [kinds_of_layer * each for each in ((1, 2, 2, 2) if shared else (1, 1, 1, 1))]
    assert list(model.state_dict()) == names


@pytest.mark.slow
def test_compiled_layers_without_a_kernel_are_right_and_do_not_compile_again():
    graphs, counts, alone, model = [], [], model_of("lfm2"), model_of("lfm2").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    compile_layers(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    # Each row has padding. For a row without any, transformers gives a convolution no mask, which is another graph.
    for lengths in ((50, 50), (140, 7, 12), (3, 3, 3, 100), (155,)):
        rows = some_rows(lengths=[lengths])
        expected = gradient_of(alone, [-logprobs_alone(alone, rows).mean()])
        assert distance(packed_gradient(model, rows=rows, bf16=False), expected) < 1e-4
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]
    assert_kernels(model, [ROWS, LOOP])


@pytest.mark.slow
def test_the_first_micro_batch_is_compiled_too_and_draws_the_dropout_of_a_later_one(flash):
    def backend(graph, _):
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    calls, model = [], model_of("llama", attention_dropout=0.5, num_hidden_layers=1).train()
    torch.compiler.reset()
    compile_layers(model, backend=backend, fullgraph=True)
    gradients = []
    for _ in range(2):
        torch.manual_seed(0)
        gradients.append(packed_gradient(model, rows=samples()[:1]))
    assert len(calls) == 2 and gradients[0].equal(gradients[1])


@pytest.mark.exhaustive
def test_float32_experts_compile_without_an_error_of_the_backend():
    def backend(graph, inputs):
        try:
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        except Exception as error:  # torch would hide some
            errors.append(error)
            raise

    errors, model = [], model_of("gpt_oss").train()
    torch.compiler.reset()
    assert distance(packed_gradient(compile_layers(model, backend=backend)), expected_gradient("gpt_oss")) < ROUNDING
    assert not errors


@pytest.mark.exhaustive
def test_inductor_compiles_a_layer_around_flash_attention_with_dropout(flash):
    model = compile_layers(model_of("mistral", attention_dropout=1e-6).train(), fullgraph=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    for _ in range(2):
        assert distance(packed_gradient(model), expected_gradient("mistral")) < ROUNDING


@pytest.mark.exhaustive
def test_inductors_flex_attention_follows_the_blocks(monkeypatch):
    """The unfused version reads no blocks. The CPU's fused one does, in a forward pass of fixed sizes only."""
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda tensor, dim: None)
    torch.compiler.reset()
    locality, options = attention_kernels.Locality(window=300), {"softcap": 2.0, "scaling": 0.5}
    segments, states = SHARING_SEGMENTS, [torch.randn(1000, heads, 16) for heads in (4, 2, 2)]
    bounds = attention_kernels.Bounds.of(segments, locality, FLEX)
    call = attention_kernels.Attention(None, "eager", locality, options)
    key, value = (each.repeat_interleave(2, 1) for each in states[1:])
    scores = (torch.einsum("qhd,khd->hqk", states[0], key) * 0.5 / 2).tanh() * 2
    scores.masked_fill_(~seen_keys(segments, window=300), -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(2), value)
    assert distance(attention_kernels.run_kernel(FLEX, call, states, bounds), expected) < 1e-4


class BlockingCopies(TorchDispatchMode):
    """Raises at a copy to the device that would wait for it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            assert kwargs.get("non_blocking")
        return result


@pytest.mark.parametrize(("family", "shared"), [("qwen3", False), ("mistral", True)])
def test_a_prepared_model_reads_nothing_from_the_device(monkeypatch, family, shared):
    """A tensor on the meta device has no values, so reading one raises. The trial must read, and is left out."""
    monkeypatch.setattr(kernel_choice, "DEVICES", {"meta"})
    monkeypatch.setattr(attention, "try_kernel", lambda *trial: None)
    model = hp.prepare_model(model_of(family)).to("meta", torch.bfloat16).train()
    with BlockingCopies():
        model(**batches_on(model.device, shared)[0][0]).logits.sum().backward()
    assert_kernels(model, [FLASH])


@pytest.mark.parametrize(("family", "shared"), [("qwen3", False), ("mistral", True)])
def test_a_step_does_not_wait_for_the_gpu(model_on, device, family, shared):
    model = model_on(family).train()
    expected, batches = packed_gradient(model, shared), batches_on(device, shared)
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    try:
        set_mode("error")
        with torch.autocast(device.type, torch.bfloat16):
            losses = [hp.loss_share(model, *batch) for batch in batches]
        found = gradient_of(model, losses)
    finally:
        set_mode("default")
    assert distance(found.cpu(), expected) < 0.01
