# The sampler's order; a new row when the next sample does not fit.
strategy: greedy
