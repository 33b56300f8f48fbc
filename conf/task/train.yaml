# Train `model` on `data`. The options are under `train`.
_target_: hyper_parallel.tasks.train.run
