"""Tensors and training across a mesh of processes."""
