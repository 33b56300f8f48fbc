# @package _global_
# Megatron's GPTDataset, token for token. docs/trainers.md maps its flags to these.
defaults:
  - override /sampler: single
  - override /packing: none

data:
  type: null
  _target_: ${hp.builder:${.type},gpt}
  path: null                   # a prefix, [a,b], [0.3,a,0.7,b], or {train: ..., valid: ...}. Unset: demo data
  split: null                  # train, valid and test weights, such as [969,30,1]
  num_samples: null            # for train, or [train,valid,test]. A split without one has one epoch
  consumed_samples: 0          # where a Megatron checkpoint stopped; need not be a multiple of the batch size
  reset_position_ids: false
  reset_attention_mask: false
  eod_mask_loss: false
  eod_id: null                 # the end-of-document token, for files with no index, and for the three flags above
                               # (they find it themselves in the output of task=prepare)
  token_dtype: null            # uint16, uint32, ...: for token files that do not settle their width
  masked_id: null              # a pad token in the data: never a target, and read as 0
  blend_surplus: 0.005         # Megatron's mid_level_dataset_surplus

packing:
  balance: none

parallel:
  cp_layout: zigzag

dataloader:
  constructor:
    _target_: hyper_parallel.batching.gpt_batch.GPTConstructor
  get_batch:
    _target_: hyper_parallel.batching.gpt_batch.GPTGetBatch
