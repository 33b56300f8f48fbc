"""A job's processes: starting them, agreeing between them, and stopping them."""
