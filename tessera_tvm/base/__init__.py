"""The utilities that every layer shares: errors, logging, configuration, targets and files."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]  # the folder that holds all of tessera_tvm
