"""Optimizations of Graph IR. They apply to every target."""
