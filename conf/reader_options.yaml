# How raw files are read. data=text, chat, preference, stream and omni have these keys under `data`.
on_error: raise             # or skip, which passes over bad records
max_skipped: 1000           # how many may be skipped before the run stops
max_record_bytes: 67108864  # a larger record, counting its inline media, is a bad one
csv_delimiter: null         # unset: taken from the file
csv_header_line: null       # unset: taken from the file; 0: there is none
csv_quotes: null            # false reads " as ordinary text; unset: true, but a TSV row that may be several is bad
