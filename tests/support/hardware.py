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


GLUON_BACKENDS = [_gluon(name) for name in selection.GLUON]
GLUON_HERE = tuple(name for name in selection.GLUON if selection._absence(name, GPU) is None)
HOPPER, AMPERE = GLUON_BACKENDS
