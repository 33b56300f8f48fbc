# Megatron .bin/.idx pairs, such as task=prepare writes.
type: null
_target_: ${hp.builder:${.type},indexed}
path: null   # a prefix, .bin or .idx name, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
split: null  # train, valid and test weights, such as [969,30,1]
