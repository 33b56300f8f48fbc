"""Configuration, assembly and the reference training loop."""
