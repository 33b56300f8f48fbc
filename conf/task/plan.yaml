# What will this run do? Counts an epoch's steps, padding, cuts and idle time from metadata, in one process.
_target_: hyper_parallel.tasks.plan.run
dp_size: null    # data-parallel ranks to plan for. Unset: as many as this command would train on
nodes: null      # the nodes that share the reading of an object store. Unset: one for each 8 ranks
max_steps: null  # stop after this step. Unset: the epoch, or about 20,000 samples of data that must be read
report: true     # write plan.html, which needs the report extra
