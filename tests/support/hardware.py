"""What this machine can run, or passes for with `--as-sm`."""

import pytest
import torch

from turnout import device
from turnout.dispatch import selection

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
GPU = device.gpu_of(DEVICE)
IS_EMULATED = GPU is not None and not HAS_GPU


def _gluon(name):
    absence = selection._absence(name, GPU)
    return pytest.param(name, marks=[pytest.mark.compiled, pytest.mark.skipif(bool(absence), reason=absence or "")])


_NAMES = [name for name in selection._PACKAGES if name not in ("torch", "triton")]
GLUON = [_gluon(name) for name in _NAMES]
GLUON_HERE = tuple(name for name in _NAMES if selection._absence(name, GPU) is None)
HOPPER = _gluon("hopper")
