# Seeded synthetic samples.
type: null
_target_: ${hp.builder:${.type},dummy}
num_samples: 10000
min_length: 16
max_length: 512
vocab_size: 1024
split: null
