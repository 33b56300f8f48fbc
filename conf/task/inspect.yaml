# What does a rank train on at a step? Shows its rows in the terminal and in inspect.html, in one process.
_target_: hyper_parallel.tasks.inspect.run
step: 1           # from 1 over all epochs, as in metrics.jsonl
dp_rank: 0        # from 0. With dp_size 1 it has the whole step, unless ranks own shards
dp_size: null     # data-parallel ranks. Unset: those of task.run, or as many as this command would train on
run: null         # a past run's folder, whose settings are used under this command's overrides
state: null       # a loader state whose changes are followed: JSON, or a checkpoint (ours, DCP or transformers)
trust_run: false  # let that run's config import code that is not part of this package
