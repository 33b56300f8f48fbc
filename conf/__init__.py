"""The Hydra config groups, shipped as `hyper_parallel.conf`."""
