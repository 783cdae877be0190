"""Kernel families, and the machinery with which they write TIR for CPUs and GPUs."""
