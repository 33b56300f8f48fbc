"""How built micro-batches reach the caller: workers, threads and the device."""
