# @package _global_
# A whole pre-training run in small, on demo data: a budget, three sources, a batch ramp and a long-context phase.
# Add task=plan to see it first. data.sources.web.shards=[0,1,3] takes a shard out, also on resume.
defaults:
  - override /data: blend

data:
  split: [99, 1]
  split_by: hash
  sources:
    web: {_target_: hyper_parallel.data.blend.demo.build_demo_source, part: short, shards: [0, 1, 2, 3], weight: 70}
    books: {_target_: hyper_parallel.data.blend.demo.build_demo_source, part: long, shards: [0, 1, 2, 3], weight: 20}
    chat: {type: chat, weight: 10, max_passes: 0.1}

packing:
  seq_len: 512
  oversized: cut  # the few demo chats that are longer; plain text is split

dataloader:
  global_batch_size: 4

phases:
  - {start: 2e4, global_batch_size: 8}
  - {start: 6e4, global_batch_size: 16}
  - {start: 2.4e5, seq_len: 2048, global_batch_size: 4, weights: {web: 30, books: 60}}

train:
  max_tokens: 3e5
  save_every: 10
  eval_every: 25
