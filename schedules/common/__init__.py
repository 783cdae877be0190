"""What kernels compute, whatever the device: operators, indices and fusion."""
