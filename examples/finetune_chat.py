"""Fine-tune a chat model on packed conversations, and save a folder that from_pretrained loads.

python examples/finetune_chat.py chats.jsonl outputs/tuned
python examples/finetune_chat.py calls.jsonl outputs/tuned --template chatml dataloader.global_batch_size=16

On many ranks, with checkpoints, the same data trains with:
python train.py data=chat data.path=chats.jsonl model=pretrained model.name=HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import itertools

import torch
from transformers import AutoModelForCausalLM

import hyper_parallel as hp
from hyper_parallel.data.text import build_tokenizer
from hyper_parallel.trainer.serving import keep_chat_template


@torch.no_grad()
def held_out_loss(model, loader):
    model.eval()
    logprobs = torch.cat([hp.target_logprobs(model, *loader.get_batch(batch)) for batch in loader])
    model.train()
    return -logprobs.mean().item()


def finetune(data, output, name, template, steps, lr, overrides):
    cfg = hp.compose_config(
        [
            *("data=chat", f"data.path='{data}'", "data.split=[98,2,0]", f"tokenizer.name='{name}'"),
            *([f"data.model_assets.chat_template='{template}'"] if template else []),
            *("dataloader.global_batch_size=8", *overrides),
        ]
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = hp.prepare_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    with hp.build_dataloader(cfg) as loader, hp.build_dataloader(cfg, split="valid") as valid:
        print(f"held-out loss before: {held_out_loss(model, valid):.4f}")
        for step in itertools.islice(loader.steps(), steps):
            loss = 0.0
            for batch in step:
                share = hp.loss_share(model, *loader.get_batch(batch))
                share.backward()
                loss += share.item()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {loader.step}  loss {loss:.4f}")
        print(f"held-out loss after:  {held_out_loss(model, valid):.4f}")

    tokenizer = build_tokenizer(name)
    keep_chat_template(model, tokenizer, loader.source)  # the model must be served as it was trained
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="a file, glob or folder of conversations")
    parser.add_argument("output")
    parser.add_argument("--model", dest="name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", help="chatml, plain or a .jinja file; by default the model's own")
    parser.add_argument("--steps", type=int, help="by default one epoch")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("overrides", nargs="*", help="such as data.train_on=last")
    finetune(**vars(parser.parse_intermixed_args()))
