"""Comparisons with other runtimes. Run them from the repository's root with `python -m`."""
