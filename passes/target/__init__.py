"""From Tile IR to LLVM: the kernels, and the host function that calls them."""
