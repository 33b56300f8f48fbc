# Plain text in JSON, Parquet, Arrow, CSV or text files, one document a record.
defaults:
  - _self_
  - /reader_options@_here_

type: null
_target_: ${hp.builder:${.type},text}
path: null    # a file, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
source: null  # in place of path: the _target_ of a map-style dataset, such as datasets.load_dataset
split: null   # train, valid and test weights, such as [969,30,1]
cache: true   # tokenise once into cache_dir; false transforms records as they are read

text_key: null  # the column; unset: text, or the only one
special_tokens: auto  # in the data they are text, unless a record is templated; text or keep: in every record
document: line  # what a text file's record is: line, paragraph or file
