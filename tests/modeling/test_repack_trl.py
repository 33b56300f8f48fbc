"""TRL's trainers, unchanged, take the same steps on a model that repacks."""

import copy

import pytest
import torch
import transformers

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from tests.modeling.families import distance, tiny_model
from tests.modeling.test_repack import counting

PROMPTS = ["The cat sees the dog, and the dog sees the cat. Who runs?", "Who sees the bird?"] * 2
ANSWERS = [(" The cat runs.", " The dog"), (" Nobody", " The cat does, at last."), (" Both", " No"), (" I", " You do")]
PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, (chosen, rejected) in zip(PROMPTS, ANSWERS, strict=True)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]
QUESTIONS = [{"prompt": prompt} for prompt in PROMPTS]
ROLLOUTS = {"num_generations": 2, "max_completion_length": 4, "temperature": 0.7}
TRAINERS = {
    "DPO": (PAIRS, {}),
    "KTO": (LABELLED, {}),
    "Reward": (PAIRS, {}),
    "GRPO": (QUESTIONS, ROLLOUTS | {"num_iterations": 2}),
    "RLOO": (QUESTIONS, ROLLOUTS | {"beta": 0.0}),
    "SFT": (LABELLED, {}),
    "Distillation": (QUESTIONS, {"max_completion_length": 4}),
}


def even_ids(completion_ids, **_):
    return [float(sum(token % 2 for token in ids)) + ids[0] / 100 for ids in completion_ids]


def train(name, family, has_lora, repack, tokenizer, folder):
    """Each step's loss and gradient, and the tokens that the model embedded."""
    import datasets
    import peft
    import trl

    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny_model(family, vocab_size=len(tokenizer), **ids)
    if name == "Reward":
        model.config.num_labels = 1
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    model = hp.prepare_model(model, repack=True) if repack else model
    records, settings = TRAINERS[name]
    config = getattr(trl, f"{name}Config")(
        folder, max_steps=2, per_device_train_batch_size=4, learning_rate=0.01, optim="sgd", logging_steps=1,
        save_strategy="no", report_to=[], use_cpu=True, bf16=False, disable_tqdm=True, **settings,
    )  # fmt: skip
    parts = {"reward_funcs": even_ids} if name in ("GRPO", "RLOO") else {}
    if name == "Distillation":
        parts["teacher_model"] = tiny_model(family, noise=0.1, vocab_size=len(tokenizer), **ids)
    if has_lora:
        parts["peft_config"] = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    elif name in ("DPO", "KTO"):
        parts["ref_model"] = copy.deepcopy(model)
    gradients = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))

    torch.manual_seed(0)
    table = datasets.Dataset.from_list(records)
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=config, train_dataset=table, processing_class=tokenizer, callbacks=[Recorder()], **parts
    )
    with counting(model) as counts:
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:2]], gradients, sum(counts)


QUICK = [("DPO", "llama", False), ("KTO", "llama", False), ("GRPO", "llama", False), ("Reward", "llama", False)]
WIDER = [
    *((name, "llama", not has_lora) for name, _, has_lora in QUICK),
    *((name, "llama", False) for name in ("RLOO", "SFT", "Distillation")),
    *((name, family, False) for name in ("DPO", "GRPO") for family in ("mixtral", "lfm2")),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "has_lora"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in WIDER)]
)
def test_a_trainer_takes_the_same_steps_on_fewer_tokens(name, family, has_lora, tmp_path, cache_dir):
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_tokenizer(cache_dir))
    (losses, gradients, tokens), (stock_losses, stock_gradients, stock_tokens) = (
        train(name, family, has_lora, repack, tokenizer, str(tmp_path)) for repack in (True, False)
    )
    assert losses == pytest.approx(stock_losses, abs=2e-4)
    assert len(gradients) == 2 and all(error < 1e-4 for error in map(distance, gradients, stock_gradients))
    assert tokens < 0.9 * stock_tokens
