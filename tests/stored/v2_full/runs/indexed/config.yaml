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
  keep_checkpoints: 1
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
phases: []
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
  _target_: hyper_parallel.data.text.build_dataset.build_indexed_text_dataset
  path:
  - a
  split: null
  token_dtype: null
  eod_id: null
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
  _target_: hyper_parallel.trainer.models.build_tiny_model
  vocab_size: null
  hidden_size: 8
  layers: 1
  heads: 2
task:
  _target_: hyper_parallel.tasks.train.run
