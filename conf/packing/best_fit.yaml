# Best-fit-decreasing.
strategy: best_fit
