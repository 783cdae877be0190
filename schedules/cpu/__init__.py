"""Kernels for CPUs, written as explicit vector TIR for the target's width and caches."""
