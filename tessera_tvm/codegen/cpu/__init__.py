"""Lowers the kernels of a CPU target to the TIR that LLVM compiles."""
