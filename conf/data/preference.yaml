# @package _global_
# Pairs of a chosen and a rejected answer, as texts or as messages in any vendor's form.
data:
  type: null
  _target_: ${hp.builder:${.type},preference}
  path: null    # a file, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
  source: null  # in place of path: the _target_ of a map-style dataset, such as datasets.load_dataset
  split: null   # train, valid and test weights, such as [969,30,1]
  cache: true   # tokenise once into cache_dir; false transforms records as they are read

  keys: null                   # columns with unusual names, such as +data.keys.chosen=better
  roles: null                  # roles with unusual names, such as +data.roles.customer=user
  on_unrendered: warn          # or error, where the chat template leaves data out
  template_date: "2025-01-01"  # today's date, for templates that print it
  template_options: null       # more variables for the template

  on_error: raise             # skip passes over bad records,
  max_skipped: 1000           # up to this many
  max_record_bytes: 67108864  # a larger record is a bad one
  csv_delimiter: null         # unset: taken from the file
  csv_header_line: null       # unset: taken from the file; 0: there is none
  csv_quotes: true            # false reads " as ordinary text

packing:
  seq_len: 2048  # a row holds both sides of a pair

dataloader:
  global_batch_size: 4
