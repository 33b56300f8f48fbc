"""Finding out what a chat template does with each part of a conversation."""
