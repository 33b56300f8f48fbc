# A small Llama with random weights.
_target_: hyper_parallel.trainer.models.build_tiny_model
vocab_size: null  # null: from the data or the tokenizer
hidden_size: 64
layers: 2
heads: 2
