# Tokenise data=text or data=chat into a folder that data=indexed and Megatron read.
_target_: hyper_parallel.tasks.prepare.run
output: null       # a folder or a URL
workers: null      # processes a rank; unset: this machine's cores, shared between its ranks
shard_bytes: null  # input bytes a shard; unset: 64 MiB, or more past 64 GiB of input
array: true        # the jobs of a Slurm array divide the work; false where each has its own files
keep_columns: []   # columns to store beside the tokens for data.where, such as [quality,metadata.language]
