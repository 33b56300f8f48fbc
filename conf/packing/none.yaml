# One sample a row.
strategy: none
