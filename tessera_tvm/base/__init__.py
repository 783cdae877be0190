"""What every layer shares: errors, logging, configuration, targets, files and caches."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]  # the folder that holds all of tessera_tvm
