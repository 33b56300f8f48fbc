# @package _global_
plugins: [fasta_format]
data:
  type: fasta
  path: null
dataloader:
  pack_fn:
    _target_: fasta_format.pack_complements
