# @package _global_
# Named sources of any type: +data.sources.web={type:indexed,path:corpus/web,weight:3}. With none: demo data.
data:
  type: null
  _target_: ${hp.builder:${.type},blend}
  sources: {}
  weight_unit: tokens                 # tokens | samples
  blend_strategy: global_interleave   # global_interleave | local_weighted
  # Unset, an epoch has each record once if no source has a weight, and else lasts until every source has been seen.
  stopping_strategy: null             # first_exhausted | all_exhausted | all_exhausted_without_replacement
  split: null                         # for each source that has none of its own

packing:
  default_seq_len: ${hp.longest_row:${data.sources}}  # the longest that any source's type has by default
