"""Tile IR for a GPU, to device source, binaries and the host code that launches them."""
