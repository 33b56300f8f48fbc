# A small Llama with random weights. For data=omni, a small model of the processor's family.
_target_: hyper_parallel.trainer.models.build_tiny_model
vocab_size: null  # null: from the data, else from tokenizer.name, else from a bounded scan of the ids
hidden_size: 64
layers: 2
heads: 2
