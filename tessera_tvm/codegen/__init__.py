"""Turns Tile IR into binaries, and links them into one shared library."""
