"""The machinery that GPU kernels share. The same code serves CUDA and ROCm."""
