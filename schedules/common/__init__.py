"""The parts of kernels that are the same on every device: indices, vectors, math and fusion."""
