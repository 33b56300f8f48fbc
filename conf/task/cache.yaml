# List cache_dir. Each option removes the entries that were used longest ago, but none that a running job uses.
_target_: hyper_parallel.tasks.cache.run
keep: null         # prune now, down to a size such as 50GB; 0 removes all
unused_days: null  # prune now what no job has opened for this long
cap: null          # a size that every job holds this cache to from now on; none lifts it
shown: 20          # the largest entries to list
