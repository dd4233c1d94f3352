"""Plain Triton kernels, for SM80 and up."""
