"""Analyses and rewrites of FX graphs, which run between tracing and conversion to Relax."""
