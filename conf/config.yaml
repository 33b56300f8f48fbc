defaults:
  - hyper_parallel_tokenizer
  - hyper_parallel_parallel
  - hyper_parallel_launcher
  - hyper_parallel_train
  - _self_
  - sampler: cyclic
  - packing: tight
  - model: tiny
  - task: train
  # Last, so that a choice of data can select other groups.
  - data: indexed
  - override hydra/help: hyper_parallel
  - override hydra/job_logging: quiet
  - override hydra/callbacks: sweep_table

seed: 1234                   # of the order, and of model=tiny
cache_dir: ${hp.cache_dir:}  # demo data, tokens, remote files: $HYPER_PARALLEL_CACHE, or ~/.cache/hyper_parallel
plugins: []                  # modules to import, so that they can register formats
phases: []                   # each {start: tokens, seq_len, global_batch_size, weights, where, repeats}; see docs/recipes.md
fields: {}                   # values for the loss: +fields.advantage=sample, +fields.old_logprobs=token

storage:
  _target_: hyper_parallel.data.storage.Storage
  options: {}      # for the object store's client, such as an endpoint or a profile; never credentials
  mode: range      # range | download
  cache_size: null # for a node's blocks of token files, such as 200GB; 0 for none. Unset: 64GiB, less on a small disk
  concurrency: 32  # requests under way at once
  retries: 5       # further attempts once the client has given up
  backoff: 0.5     # seconds before the first of them; doubled each time

data:
  model_assets:
    tokenizer:
      _target_: hyper_parallel.data.text.build_tokenizer
      name: ${tokenizer.name}
      trust_remote_code: ${tokenizer.trust_remote_code}
    chat_template: null  # the tokenizer's own, a built-in name, a .jinja file or a _target_
  data_transform: null   # a _target_ that turns a record into samples
  split_by: null         # unset: data.split divides each file | hash: it goes by content | position: as in Megatron
  max_passes: null       # how often the data may be gone through; in a blend, each source has its own
  max_tokens: null       # the most tokens that it gives; likewise
  exclude: null          # a JSONL file of documents to pass over; likewise
  on_unmatched: null     # raise (unset) | skip: an entry of exclude that names no document; likewise
  attributes: null       # Parquet or JSON Lines files with a row for each document (docs/selection.md); likewise
  where: null            # SQL that chooses documents, such as "quality > 0.8 and length >= 512"; likewise
  repeats: null          # SQL for how often a document comes in a pass; a fraction is a seeded share; likewise
  join_by: null          # a column: consecutive documents with one value in it are one document; likewise
  fim: null              # fill-in-the-middle: {rate: 0.5, spm_rate: 0.5, tokens: [prefix, middle, suffix]}; likewise
  allow_overlap: null    # true accepts a file that is trained on through two sources, or is held out too

packing:
  _target_: hyper_parallel.distributed_data.planner.Planner
  seq_len: null           # tokens in a row; a longer chat or pair is refused. Unset: it gets a row of its own
  default_seq_len: 512    # tokens in a row where seq_len is unset; the built-in loop takes fewer for a small fine-tune
  window: null            # records packed together: 65536, or 4096 on the exchange route; balance=window may take more
  oversized: null         # split | truncate | drop | error | single | cut; unset: split plain text, and cut no chat
  balance: step           # none | step | lockstep | window
  attention_ratio: 20480  # or auto, from the size of model=pretrained
  pad: seq_len            # or longest: a micro-batch is as wide as its longest row, which suits packing=none
  share_prefixes: null    # true: samples of a row that begin alike hold those tokens once. Unset: the loop's pairs do
  pad_multiple: 1         # each sample takes the room of a multiple of this, for Megatron's context slices
  max_patches: null       # a cap on image patches in a row
  cost_model:
    _target_: hyper_parallel.distributed_data.cost.AttentionCost

dataloader:
  _target_: hyper_parallel.distributed_data.loader.PackingDataLoader
  global_batch_size: 24  # rows in a step: a multiple of data-parallel ranks x micro_batch_size
  micro_batch_size: 1    # rows in what the loader yields
  drop_last: false       # true drops an epoch's last, partial step
  provenance: false      # true: batches say which source, file and record each sample is from
  data_rearrange_map: null  # for sampler=single: position -> index, as a list, a dict, or a .npy, .json or .pt file
  data_sharding: false      # for sampler=cyclic: each rank reads only its own part, and resumes on as many ranks only
  use_background_prefetcher: true  # a thread builds the next batches, and on CUDA copies them ahead on a side stream
  prefetch_batches: 8              # how many it keeps ready
  device: auto           # of get_batch's tensors. auto: the current CUDA device once CUDA has been used, else the CPU
  exchange_timeout: 600  # seconds to wait for another rank
  # Processes for tokenising and decoding. For indexed tokens, passing a batch on costs more than building it.
  num_workers: 0
  pin_memory: false      # this and the next two are those of torch's DataLoader
  prefetch_factor: null
  persistent_workers: false
  in_order: true         # must stay true
  dataloader_kwargs: {}  # other options of the DataLoader, such as timeout
  metadata_fn: null      # a _target_ that measures a sample
  sampler:
    _target_: hyper_parallel.data.samplers.Sampler
  # One compiled pass for tokens and masks under the built-in pack_fn and collate_fn, and otherwise a
  # PackingDataConstructor. Both give the same batches.
  constructor:
    _target_: hyper_parallel.batching.token_constructor.build_constructor
  pack_fn:
    _target_: hyper_parallel.batching.pack_fn.FieldPacker
    field_dims: null
  collate_fn:
    _target_: hyper_parallel.batching.collate_fn.RowCollator
    field_dims: ${oc.select:dataloader.pack_fn.field_dims,null}
  get_batch:
    _target_: hyper_parallel.batching.get_batch.GetBatch
    field_dims: ${oc.select:dataloader.pack_fn.field_dims,null}
    flatten: false  # true: one row with cu_seq_lens, for variable-length attention kernels

hydra:
  # The command line sets the variable to one time for all ranks.
  run:
    dir: outputs/${oc.env:HYPER_PARALLEL_STARTED,${now:%Y-%m-%d/%H-%M-%S}}
  sweep:
    dir: multirun/${oc.env:HYPER_PARALLEL_STARTED,${now:%Y-%m-%d/%H-%M-%S}}
  callbacks:
    credential_guard:
      _target_: hyper_parallel.tasks.cli.CredentialGuard
