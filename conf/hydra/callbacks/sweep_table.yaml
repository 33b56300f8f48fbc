# Closes a sweep with a ranked table, sweep.csv and sweep.png.
sweep_table:
  _target_: hyper_parallel.tasks.sweep.SweepTable
