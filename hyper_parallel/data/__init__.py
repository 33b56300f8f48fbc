"""What the samples are, and their order."""
