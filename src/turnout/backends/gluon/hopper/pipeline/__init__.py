"""What the warp-specialised kernels are built from."""
