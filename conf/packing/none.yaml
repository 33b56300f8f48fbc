# One sample a row. Add packing.pad=longest to pad only to the longest sample of a micro-batch.
strategy: none
