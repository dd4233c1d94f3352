"""Runs an older GPU's PTX on a Hopper GPU."""

import os
import runpy
import sys
from pathlib import Path

FOLDER = str(Path(__file__).parent)


def disguise(capability):
    """For this process and all that it starts. Their caches are apart, as they hold SM90 code under another's name."""
    cache = Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton" / "cache"), f"as-sm{capability}")
    os.environ["TURNOUT_AS_SM"] = str(capability)
    os.environ["TRITON_CACHE_DIR"], os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache), str(cache / "inductor")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    sys.path.insert(0, FOLDER)  # some children get this in place of the variable
    runpy.run_path(str(Path(FOLDER, "sitecustomize.py")))
