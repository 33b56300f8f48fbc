"""The command line, from a checkout: `python train.py --help`."""

from pathlib import Path

from hyper_parallel.tasks.cli import main

if __name__ == "__main__":
    main(config_path=str(Path(__file__).resolve().parent / "conf"))
