"""Runs compiled models. It needs NumPy, and neither PyTorch, TVM nor a C compiler."""
