# Megatron .bin/.idx pairs, such as task=prepare writes, and other tools' token files (docs/prepare.md).
type: null
_target_: ${hp.builder:${.type},indexed}
path: null   # a prefix, .bin or .idx name, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
split: null  # train, valid and test weights, such as [969,30,1]
token_dtype: null  # uint16, uint32, ...: for token files that do not settle their width
eod_id: null  # for token files with no index, and MDS: the token that ends a document, or none
