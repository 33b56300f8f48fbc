tokenizer:
  name: null
  trust_remote_code: false
parallel:
  tp: 1
  cp: 1
  pp: 1
  cp_layout: contiguous
launcher:
  nproc: 1
train:
  max_steps: 3
  epochs: null
  skip_steps: []
  resume: null
  save_every: 2
  keep_checkpoints: 3
  eval_every: 1000
  eval_steps: 8
  lr: 0.003
  warmup_steps: 5
  decay_steps: null
  weight_decay: 0.01
  max_grad_norm: 1.0
  bf16: false
  hash_rows: false
  dpo_beta: 0.1
  fsdp: false
  max_tokens: null
  loggers: []
seed: 1234
cache_dir: cache
plugins: []
phases:
- start: 180
  seq_len: 28
  weights:
    books: 3
- start: 480
  seq_len: 12
  global_batch_size: 8
  weights:
    a: 3
fields: {}
storage:
  _target_: hyper_parallel.data.storage.Storage
  options: {}
  mode: range
  concurrency: 32
  retries: 5
  backoff: 0.5
data:
  model_assets:
    tokenizer:
      _target_: hyper_parallel.data.text.build_tokenizer
      name: null
      trust_remote_code: false
    chat_template: null
  data_transform: null
  split_by: null
  max_passes: null
  exclude: null
  type: null
  _target_: hyper_parallel.data.blend.build_blend_dataset
  sources:
    a:
      type: indexed
      path: a
      weight: 1
    books:
      type: indexed
      path: books
      weight: 1
  weight_unit: tokens
  blend_strategy: global_interleave
  stopping_strategy: first_exhausted
  split: null
packing:
  _target_: hyper_parallel.distributed_data.planner.Planner
  seq_len: 16
  window: 16
  oversized: null
  balance: step
  attention_ratio: 20480
  pad: seq_len
  share_prefixes: false
  pad_multiple: 1
  max_patches: null
  cost_model:
    _target_: hyper_parallel.distributed_data.cost.AttentionCost
  strategy: tight
dataloader:
  _target_: hyper_parallel.distributed_data.loader.PackingDataLoader
  global_batch_size: 4
  micro_batch_size: 1
  drop_last: false
  order_version: 2
  provenance: false
  data_rearrange_map: null
  data_sharding: false
  use_background_prefetcher: true
  prefetch_batches: 8
  device: auto
  exchange_timeout: 600
  num_workers: 0
  pin_memory: false
  prefetch_factor: null
  persistent_workers: false
  in_order: true
  dataloader_kwargs: {}
  metadata_fn: null
  sampler:
    _target_: hyper_parallel.data.samplers.Sampler
  constructor:
    _target_: hyper_parallel.batching.token_constructor.build_constructor
  pack_fn:
    _target_: hyper_parallel.batching.pack_fn.FieldPacker
    field_dims: null
  collate_fn:
    _target_: hyper_parallel.batching.collate_fn.RowCollator
    field_dims: null
  get_batch:
    _target_: hyper_parallel.batching.get_batch.GetBatch
    field_dims: null
    flatten: false
  sampler_type: cyclic
model:
  _target_: hyper_parallel.trainer.models.no_model
task:
  _target_: hyper_parallel.tasks.train.run
