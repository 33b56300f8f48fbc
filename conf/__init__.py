"""The Hydra config groups, shipped as `hyper_parallel.conf`."""

from hyper_parallel.trainer.config.composition import register

# Hydra imports this package to search it, so `pkg://hyper_parallel.conf` works in anyone's application.
register()
