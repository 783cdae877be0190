"""Turns a GPU's Tile IR into device source, binaries, and the host code that launches them."""
