"""Turns Tile IR into object files and GPU binaries, and links the former into a shared library."""
