"""The kernel families of a GPU. CUDA and ROCm share them all."""
