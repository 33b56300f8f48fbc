"""The output layer: its precision, its compiled form, and heads that PEFT and FSDP2 have wrapped."""

import pytest
import torch
from torch.nn.functional import linear

import hyper_parallel as hp
from hyper_parallel.modeling import head, linear_head
from hyper_parallel.modeling.linear_head import FusedSoftmax, LinearLogprobs, LogitTransform
from hyper_parallel.trainer.models import build_tiny_model
from tests.modeling.families import distance, gradient_of, logprobs_alone, micro_batches, some_rows, tiny_model
from tests.ranks import run_ranks
from tests.runs import SMALL

ROWS = some_rows()


def some_layer(device, count=50, vocab_size=300, spread=1.0):
    """States, a weight, a bias and targets, whose values 16 bits hold exactly."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(count, 16), (vocab_size, 16), (vocab_size,)]
    states, weight, bias = (torch.randn(shape, generator=generator).mul(8).round() / 8 for shape in shapes)
    trained = [each.to(device).requires_grad_() for each in (states * spread, weight / 4 / spread, bias)]
    return *trained, torch.randint(vocab_size, (count,), generator=generator).to(device)


def chunked(states, weight, bias, targets, *, summed, transform=LogitTransform(), size=16):  # noqa: B008
    return LinearLogprobs.apply(states, weight, bias, targets, transform, size, summed, states.new_zeros(1))[0]


def whole(states, weight, bias, targets, *, summed, transform=LogitTransform()):  # noqa: B008
    logprobs = transform(linear(states, weight, bias)).log_softmax(1).gather(1, targets[:, None])[:, 0]
    return logprobs.sum() if summed else logprobs


def gradients(logprobs, layer, scale=1.0):
    """Of a sum in which each target has another weight, taken under a loss scale."""
    weights = torch.linspace(1, 2, logprobs.numel(), device=logprobs.device)
    return [each / scale for each in torch.autograd.grad((logprobs * weights).sum() * scale, layer[:3])]


def assert_same_gradients(found, expected, tolerance):
    assert max(map(distance, found, expected)) < tolerance


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.25), LogitTransform(2.0, 3.0)])
def test_chunks_give_the_values_and_gradients_of_whole_logits(device, summed, transform):
    layer = some_layer(device)
    found, expected = (score(*layer, summed=summed, transform=transform) for score in (chunked, whole))
    torch.testing.assert_close(found, expected)
    assert_same_gradients(gradients(found, layer), gradients(expected, layer), 1e-5)


@pytest.mark.parametrize("summed", [True, False])
def test_a_lower_loss_scale_cures_an_overflow_in_float16(device, summed):
    # All targets pull one row of the weight the same way, so its gradient is far beyond float16 before it is scaled.
    states, weight, bias, targets = some_layer(device, count=200, spread=1024.0)
    layer = states.detach().abs().requires_grad_(), weight, bias, targets * 0
    expected = gradients(whole(*layer, summed=summed), layer)
    assert expected[1].abs().max() > torch.finfo(torch.float16).max
    with torch.autocast(device.type, torch.float16):
        found = chunked(*layer, summed=summed, size=200)
    assert_same_gradients(gradients(found, layer, scale=2.0**-8), expected, 0.01)


def test_a_grad_scaler_gives_float16_the_gradient_of_float32(device):
    """The loss scale starts too high, so the first steps overflow and are skipped."""
    model, scaler = build_tiny_model(vocab_size=64, layers=1).to(device), torch.GradScaler(device.type, 2.0**24)
    with hp.build_dataloader(hp.compose_config([*SMALL, f"dataloader.device={device}"])) as loader:
        batch = loader.get_batch(next(iter(loader)))
    expected = gradient_of(model, [hp.loss_share(model, *batch)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = hp.loss_share(model, *batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**24
    assert distance(torch.cat([weight.grad.flatten() for weight in model.parameters()]), expected) < 0.01


@pytest.mark.parametrize("summed", [True, False])
def test_small_probabilities_keep_their_gradient_in_float16(device, summed):
    states, weight, bias, targets = some_layer(device)
    bias = bias.detach().index_fill(0, torch.tensor([0], device=device), -15.0).requires_grad_()
    layer = states, weight, bias, targets.clamp(min=1)
    with torch.autocast(device.type, torch.float16):
        found = chunked(*layer, summed=summed)
    found, expected = (gradients(each, layer, scale=2.0**14)[2][0] for each in (found, whole(*layer, summed=summed)))
    assert 0 < -expected < 50 * 2.0**-24 and found.item() == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.parametrize("summed", [True, False])
def test_the_chunks_weight_gradients_are_not_rounded_before_they_are_summed(device, summed):
    layer = some_layer(device)
    with torch.autocast(device.type, torch.bfloat16):
        small, large = (chunked(*layer, summed=summed, size=size) for size in (5, 50))
    assert distance(gradients(small, layer)[1], gradients(large, layer)[1]) < 1e-4


def test_a_wrapped_heads_gradient_is_summed_in_float32_too(monkeypatch):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny_model("llama", tie_word_embeddings=False), config)
    monkeypatch.setattr(head, "chunk_size", lambda *_: 8)
    with torch.autocast("cpu", torch.bfloat16):
        loss = hp.loss_share(model, *micro_batches(ROWS, 4)[0])
    (found,) = torch.autograd.grad(loss, model.get_output_embeddings().weight)
    assert (found.bfloat16() != found).float().mean() > 0.9


def test_a_wrapped_head_with_sixteen_bit_weights_loses_no_chunks_gradient(monkeypatch):
    """Every chunk adds the same, and a sum in bfloat16 would stop growing at 256 of them."""
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny_model("llama", tie_word_embeddings=False), config).bfloat16()
    (batch,) = hp.pack_step([{"input_ids": [3, 4]}] * 400, 800).batches(0)
    gradients = []
    for size in (1, 400):
        monkeypatch.setattr(head, "chunk_size", lambda *_, size=size: size)
        gradients += torch.autograd.grad(hp.loss_share(model, *batch), model.get_output_embeddings().weight)
    assert distance(*(each.float() for each in gradients)) < 0.01


@pytest.mark.slow
def test_the_compiled_softmax_is_the_plain_one_and_serves_any_number_of_targets(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend, fullgraph=True))
    layers = [some_layer("cpu", count) for count in (50, 23)]
    with torch.autocast("cpu", torch.bfloat16):
        expected = [chunked(*layer, summed=False, transform=LogitTransform(2.0, 3.0)) for layer in layers]
        expected = [(each, gradients(each, layer)) for each, layer in zip(expected, layers, strict=True)]
        monkeypatch.setattr(linear_head, "_softmax", FusedSoftmax(devices=("cpu",)))
        found = [chunked(*layer, summed=False, transform=LogitTransform(2.0, 3.0)) for layer in layers]
    torch.testing.assert_close([(each, gradients(each, at)) for each, at in zip(found, layers, strict=True)], expected)
    assert len(graphs) == 1


@pytest.mark.slow
def test_without_a_compiler_the_plain_softmax_runs_and_says_so(monkeypatch, logged):
    def backend(*_):
        raise RuntimeError("Failed to find C compiler.")

    layer, compile = some_layer("cpu"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    monkeypatch.setattr(linear_head, "_softmax", FusedSoftmax(devices=("cpu",)))
    torch.testing.assert_close(chunked(*layer, summed=False), whole(*layer, summed=False))
    assert len(logged) == 1 and "could not be compiled" in logged[0]


@pytest.mark.parametrize("is_prepared_first", [False, True])
def test_adaloras_regulariser_counts_once_a_step(is_prepared_first):
    import peft

    base = hp.prepare_model(tiny_model("llama")) if is_prepared_first else tiny_model("llama")
    config = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=10, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    ids = torch.tensor([[3, 4, 5]])
    regulariser = model(ids, labels=ids).loss - base(ids, labels=ids).loss
    cross_entropy = -logprobs_alone(model, ROWS).mean()
    batches = micro_batches(ROWS, 2)
    assert regulariser > 0.1
    found = gradient_of(model, (hp.loss_share(model, *batch) for batch in batches))
    assert distance(found, gradient_of(model, [cross_entropy + regulariser])) < 1e-4
    without = sum(hp.loss_share(model, *batch, auxiliary=False) for batch in batches)
    assert without.item() == pytest.approx(cross_entropy.item(), rel=1e-5)


def _wrapped_heads():
    """For each way to wrap and shard a head: the gradient's error, and the most tokens that got logits at once."""
    import peft
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def adapted(options):
        config = peft.LoraConfig(**options, init_lora_weights=False)
        return peft.get_peft_model(tiny_model("llama", tie_word_embeddings=False), config)

    adapters = {
        "lora": {"target_modules": ["q_proj", "lm_head"]},
        "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    }
    policies = {
        "the head": lambda module, output_layer: module is output_layer,
        "trained leaves": lambda module, _: isinstance(module, torch.nn.Linear) and module.weight.requires_grad,
        "all leaves": lambda module, _: isinstance(module, torch.nn.Linear),
    }
    head.chunk_size = lambda *_: 8  # the ranks then have different numbers of chunks
    mesh, results = init_device_mesh("cpu", (2,)), {}
    first, second = micro_batches(ROWS, 1)[dist.get_rank() :: 2]
    for adapter, options in adapters.items():
        alone = adapted(options)
        expected = gradient_of(alone, [-logprobs_alone(alone, ROWS).mean()])
        for policy, is_sharded in policies.items():
            model, tokens = hp.prepare_model(adapted(options)), []
            output_layer = model.get_output_embeddings()
            for module in reversed(list(model.modules())):
                if type(module) is torch.nn.Linear and module.out_features == alone.config.vocab_size:
                    module.register_forward_hook(lambda _, __, logits, tokens=tokens: tokens.append(logits.shape[1]))
                if module is model or is_sharded(module, output_layer):
                    fully_shard(module, mesh=mesh, reshard_after_forward=True)
            (2 * hp.loss_share(model, *first)).backward()
            (-2 * hp.target_logprobs(model, *second).sum() / second[1]["num_items_in_batch"]).backward()
            found = [each.grad.full_tensor().flatten() for each in model.parameters() if each.requires_grad]
            results[adapter, policy] = distance(torch.cat(found), expected), max(tokens)
    return results, _under_fsdp1(adapted, adapters.values(), first, second)


def _under_fsdp1(adapted, adapters, first, second):
    """The gradient's error for each adapter, with each trained leaf wrapped as PEFT's policy does."""
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    def is_wrapped(module, recurse, **_):
        return recurse or (isinstance(module, torch.nn.Linear) and module.weight.requires_grad)

    errors = []
    for options in adapters:
        alone, model = adapted(options), hp.prepare_model(adapted(options))
        expected = gradient_of(alone, [-logprobs_alone(alone, ROWS).mean()])
        model = FSDP(model, auto_wrap_policy=is_wrapped, device_id=torch.device("cpu"), use_orig_params=True)
        (2 * hp.loss_share(model, *first)).backward()
        (-2 * hp.target_logprobs(model, *second).sum() / second[1]["num_items_in_batch"]).backward()
        with FSDP.summon_full_params(model, with_grads=True):
            found = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
        errors.append(distance(found, expected))
    return errors


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_head_under_peft_is_right_under_fsdp1_and_makes_a_chunk_at_a_time_under_fsdp2():
    for results, errors in run_ranks(2, _wrapped_heads):
        assert len(errors) == 2 and max(errors) < 1e-4, errors
        assert len(results) == 6 and all(error < 1e-4 and tokens == 8 for error, tokens in results.values()), results
