"""Lowers CPU kernels, and the host function that calls all kernels, to LLVM."""
