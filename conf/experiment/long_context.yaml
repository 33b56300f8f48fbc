# @package _global_
# Plans 32k rows on 8 ranks, where attention makes rows unequal and balancing pays. Add task=train to run it.
defaults:
  - override /task: plan

packing:
  seq_len: 32768

dataloader:
  global_batch_size: 32
  drop_last: true

launcher:
  nproc: 8
