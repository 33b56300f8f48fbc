"""The readers of raw files, chosen by ending."""
