# @package _global_
# Conversations: messages in any vendor's form, instruction/input/output or prompt/completion.
defaults:
  - _self_
  - /chat_options@data
  - /reader_options@data

data:
  type: null
  _target_: ${hp.builder:${.type},chat}
  path: null    # a file, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
  source: null  # in place of path: the _target_ of a map-style dataset, such as datasets.load_dataset
  split: null   # train, valid and test weights, such as [969,30,1]
  cache: true   # tokenise once into cache_dir; false transforms records as they are read

  train_on: assistant  # assistant, last, each_turn or all

packing:
  default_seq_len: 2048  # a tool schema or a long prompt alone can fill a shorter row
