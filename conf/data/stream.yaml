# Raw files read as they are needed, with no pass over them first.
defaults:
  - _self_
  - /chat_options@_here_
  - /reader_options@_here_

type: null
_target_: ${hp.builder:${.type},stream}
path: null      # a file, glob, folder, URL or list; or {train: ..., valid: ...}. Unset: demo data
kind: text      # text, chat, preference, or identity for records that hold input_ids
split: null     # train, valid and test weights, such as [969,30,1]
interleave: 16  # how many blocks a shuffled window draws from

text_key: null       # the column; unset: text, or the only one
document: line       # what a text file's record is: line, paragraph or file
train_on: assistant  # assistant, last, each_turn or all
