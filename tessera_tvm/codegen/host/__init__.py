"""Generates the host function, which places tensors and calls the kernels, for CPUs and GPUs."""
