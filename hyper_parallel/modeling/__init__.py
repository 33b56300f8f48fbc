"""What a model needs of a packed batch."""
