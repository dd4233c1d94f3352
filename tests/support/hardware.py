"""What this machine can run."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
HOPPER = pytest.param("hopper", marks=[pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="needs SM90")])
