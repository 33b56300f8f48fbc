# The fewest rows that can be found quickly; never more than best_fit.
strategy: tight
