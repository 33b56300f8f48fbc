# Is this corpus fit to train on? Reads all of it. The exit code is 0 if it is, and 1 if not.
_target_: hyper_parallel.tasks.verify.run
examples: 5  # shown for each kind of finding
