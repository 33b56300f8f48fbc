# @package _global_
# Pairs of a chosen and a rejected answer, or rankings of several, as texts or as messages in any vendor's form.
defaults:
  - _self_
  - /chat_options@data
  - /reader_options@data

data:
  type: null
  _target_: ${hp.builder:${.type},preference}
  path: null    # a file, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
  source: null  # in place of path: the _target_ of a map-style dataset, such as datasets.load_dataset
  split: null   # train, valid and test weights, such as [969,30,1]
  cache: true   # tokenise once into cache_dir; false transforms records as they are read

packing:
  default_seq_len: 2048  # a row holds both sides of a pair

dataloader:
  global_batch_size: 4
