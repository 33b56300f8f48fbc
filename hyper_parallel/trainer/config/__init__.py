"""The config: its sections, its targets and its checks."""
