"""Lowerings that the PyTorch and ONNX front ends share, one operator family a file."""
