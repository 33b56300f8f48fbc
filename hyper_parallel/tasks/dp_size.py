"""How many data-parallel ranks a task stands in for, where `task.dp_size` does not say."""

from omegaconf import DictConfig

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.trainer.launch.ranks import launched_ranks


def training_dp_size(args: DictConfig, ranks: int | None = None) -> int:
    """Those that task=train has with these settings, on `ranks` processes or else on this command's."""
    ranks = ranks or launched_ranks() or args.launcher.nproc
    replica = args.parallel.tp * args.parallel.cp * args.parallel.pp
    if ranks > 1 and ranks % replica:
        raise ConfigError(
            f"parallel.tp x parallel.cp x parallel.pp = {replica} does not divide {ranks} ranks. Set task.dp_size."
        )
    return max(ranks // replica, 1)
