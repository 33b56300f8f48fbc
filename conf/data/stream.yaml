# Raw files read as they are needed, with no pass over them first.
type: null
_target_: ${hp.builder:${.type},stream}
path: null      # a file, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
kind: text      # text, chat, preference, or identity for records that hold input_ids
split: null     # train, valid and test weights, such as [969,30,1]
interleave: 16  # how many blocks a shuffled window draws from

text_key: null               # the column; unset: text, or the only one
document: line               # what a text file's record is: line, paragraph or file
train_on: assistant          # assistant, last, each_turn or all
keys: null                   # columns with unusual names, such as +data.keys.prompt=query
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
