# Is this corpus fit to train on? Reads all of it. The exit code is 1 after an error, and 0 otherwise.
_target_: hyper_parallel.tasks.verify.run
examples: 5  # shown for each kind of finding
