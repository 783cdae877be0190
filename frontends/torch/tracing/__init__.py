"""Hooks into PyTorch's tracer, which every trace uses: source lines, errors and symbolic sizes."""
