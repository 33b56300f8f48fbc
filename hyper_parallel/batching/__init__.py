"""Turns samples into micro-batches of tensors, and those into the inputs of a model and its loss."""
