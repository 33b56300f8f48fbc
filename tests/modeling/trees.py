"""Samples that share their prefixes as an agent's turns do, and the memory that attention takes for them."""

import numpy as np
import torch

import hyper_parallel as hp
from tests.modeling.families import on_device


def turns(count=4, length=5, seed=0):
    """A sample for each turn of a conversation, whose last answer begins otherwise than it does in the history."""
    random, history, samples = np.random.default_rng(seed), [], []
    for _ in range(count):
        history += random.integers(3, 90, random.integers(1, 2 * length)).tolist()
        answer = random.integers(3, 90, random.integers(1, length)).tolist()
        ids = np.array([*history, random.choice([2, 91]), *answer])
        samples.append({"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(history), -100, ids)})
        history += answer
    return samples


def tree_and_sample(samples):
    """A micro-batch of these samples as a tree, and one of a single sample with as many tokens."""
    (tree,) = hp.pack_step(samples, 1 << 16, share_prefixes=True).batches(0)
    return [tree, *hp.pack_step([{"input_ids": tree[0]["input_ids"][0].numpy()}], 1 << 16).batches(0)]


def saved_by_attention(model):
    """The bytes that the first attention layer saves for a tree whose paths are 8 times as long, over one sample's."""

    def note(tensor):
        if tensor.is_floating_point():
            sizes[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hp.prepare_model(model)
    layer, sizes, hooks = (
        model.model.layers[0].self_attn,
        [],
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
    )
    with (
        layer.register_forward_pre_hook(lambda *_: hooks.__enter__()),
        layer.register_forward_hook(lambda *_: hooks.__exit__(), always_call=True),
    ):
        for batch in on_device(tree_and_sample(turns(20)), model.device):
            sizes.append({})
            hp.loss_share(model, *batch).backward()
    return sum(sizes[0].values()) / sum(sizes[1].values())
