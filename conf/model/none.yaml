# Only pull batches.
_target_: hyper_parallel.trainer.models.no_model
