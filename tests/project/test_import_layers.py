"""The contracts in pyproject.toml, and what importing the package may pull in."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_imports_point_down():
    linter = pytest.importorskip("importlinter.cli")
    assert linter.lint_imports(str(Path(__file__).parents[2] / "pyproject.toml"), no_cache=True) == 0


def test_importing_turnout_leaves_heavy_libraries_alone():
    heavy = {"huggingface_hub", "matplotlib", "sglang", "transformers", "triton", "typer", "vllm"}
    code = f"import sys, turnout; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
