"""Kernels in Gluon. Those outside `hopper` need only `mma.sync` and `cp.async`."""

import triton

# Gluon changes between releases, and a kernel that does not compile would only say so in the middle of a call.
if not triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9.")):
    raise ImportError(f"its kernels are written for Triton 3.6 to 3.9, and this is {triton.__version__}")
