"""Scripts for those who work on Tessera. Run them from the root of a clone, with `python -m`."""
