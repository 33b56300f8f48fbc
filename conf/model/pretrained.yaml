# @package _global_
# A transformers model. The data is tokenised with its tokenizer, unless tokenizer.name says otherwise.
model:
  _target_: hyper_parallel.trainer.models.build_pretrained_model
  name: null  # a hub name or a folder
  attn_implementation: null  # null: transformers' choice; or eager, sdpa, flash_attention_2, ...
  trust_remote_code: false
  form: null  # null: the fastest form of input that is proven right; see docs/model.md
tokenizer:
  name: ${model.name}
train:
  lr: 2e-5
