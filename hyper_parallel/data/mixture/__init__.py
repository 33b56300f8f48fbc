"""Version 2 of the order: one cursor a source, pieces spread apart, and a place that outlives any change.

A source is read in passes, a pass in pools, and a pool's records are cut into pieces that each have a key. Which
pieces are done is written in terms of those keys alone, so it stays true under other weights, rows and shards.
Stored states depend on every choice made in this package.
"""
