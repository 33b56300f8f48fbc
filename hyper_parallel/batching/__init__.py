"""Samples to tensors."""
