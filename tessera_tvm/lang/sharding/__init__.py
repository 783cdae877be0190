"""Tensors that lie across a mesh of ranks."""
