# In which steps was, or will, a document be trained on? Follows the plan in one process.
_target_: hyper_parallel.tasks.locate.run
file: null        # with record: a document, as task=inspect names it. Alone: all of a file's
record: null
source: null      # in a blend. Unset: any
documents: null   # in place of those: a file like a source's exclude list
first_step: 1
last_step: null   # unset: the run's end; without a budget, that of the epoch it has reached
run: null         # a past run's folder, whose settings are used under this command's overrides
state: null       # a loader state whose changes are followed: JSON, or a checkpoint (ours, DCP or transformers)
trust_run: false  # let that run's config import code that is not part of this package
