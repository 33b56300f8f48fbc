"""Starts a job's processes, connects them, and stops them."""
