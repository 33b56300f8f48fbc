"""The order in which samples come. Every loader follows it, and a lone dataset is a blend of one source.

    source ─► passes ─► pools ─► pieces ─► windows

A source is read in passes, each under a new shuffle (`readers`). A pass is read a pool of records at a time
(`pool_size`). Within a pool, long documents are cut into pieces, and every piece gets a sort key (`pool`). A cursor
walks each source's pieces in the order of their keys (`cursor`), and a window takes the pieces of all sources that
are due first under their weights (`window`), until the epoch ends (`stopping`). `sources` ties these together.

A position (`position`) says which pieces are done in terms of their keys alone. It therefore stays true when the
weights, the row length, the shards or the number of ranks change (`changes`).

Under `where` and `repeats` the shuffle still runs over all records, and the readers pass over those that are not
chosen. If the rule changes within a pass, `rule_change` closes the open pools and `sweeps` counts what is still owed.

Stored states depend on every choice that is made in this package. A change to one needs a migration.
"""
