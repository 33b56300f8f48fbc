# @package _global_
# A sweep that plans every packing strategy at two row lengths. Add data.path for your own data.
defaults:
  - override /task: plan

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      packing: tight,best_fit,greedy,concat,none
      packing.seq_len: 2048,8192
