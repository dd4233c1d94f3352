"""Kernels in Gluon. Those outside `hopper` need only `mma.sync`."""
