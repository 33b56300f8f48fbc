# Plain text in JSON, Parquet, Arrow, CSV or text files, one document a record.
type: null
_target_: ${hp.builder:${.type},text}
path: null    # a file, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
source: null  # in place of path: the _target_ of a map-style dataset, such as datasets.load_dataset
split: null   # train, valid and test weights, such as [969,30,1]
cache: true   # tokenise once into cache_dir; false transforms records as they are read

text_key: null  # the column; unset: text, or the only one
document: line  # what a text file's record is: line, paragraph or file

on_error: raise             # skip passes over bad records,
max_skipped: 1000           # up to this many
max_record_bytes: 67108864  # a larger record is a bad one
csv_delimiter: null         # unset: taken from the file
csv_header_line: null       # unset: taken from the file; 0: there is none
csv_quotes: true            # false reads " as ordinary text
