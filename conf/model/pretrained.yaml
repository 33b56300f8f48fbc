# @package _global_
# A transformers model. The data is tokenised with its tokenizer, unless tokenizer.name says otherwise.
model:
  _target_: hyper_parallel.trainer.models.build_pretrained_model
  name: null  # a hub name or a folder
  attn_implementation: null  # null: transformers' choice; or eager, sdpa, flash_attention_2, ...
  trust_remote_code: false
  form: null  # null: the fastest form of input that is proven right; see docs/model.md
  lora:
    r: null        # the adapter's rank. Set, the model is frozen and only PEFT's LoRA is trained
    alpha: null    # the adapter is scaled by alpha / r; null: twice r
    dropout: null  # on the adapter's input; null: none
    targets: null  # layers, such as [q_proj,v_proj]; null: every linear layer but the output layer
tokenizer:
  name: ${model.name}
train:
  lr: 2e-5
