"""Turnout as a FlashInfer-Bench solution: one JSON object that carries all the source that `run` needs."""

import inspect
from pathlib import Path
from typing import Any

from ...errors import bad_value, check_choice
from . import run

DEFINITION = "moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048"
_PACKAGE = Path(__file__).parents[2]
_LEFT_OUT = (
    *("cli", "checkpoints", "compat/flashinfer/solution.py", "compat/triton_kernels*", "compat/vllm*"),
    *("integrations", "nn", "parallel", "convert"),
    *("dryrun", "reference.py", "testing.py"),
)
# The package's own __init__ would import all of the public API, and what that depends on.
_BARE_INIT = '"""The part of Turnout that this solution runs. Apache License 2.0."""\n'


def solution(*, name: str, author: str, precision: str) -> dict[str, Any]:
    check_choice("precision", precision, ("fast", "high"))
    for field, value in (("name", name), ("author", author)):
        if not value.strip():
            raise bad_value(field, "some text", repr(value))
    sources = {"main.py": _entry_point(precision)} | _library() | {"turnout/__init__.py": _BARE_INIT}
    return {
        "name": name,
        "definition": DEFINITION,
        "author": author,
        "description": f"Turnout's MoE layer at precision {precision!r}: Gluon and Triton kernels.",
        "spec": {
            "language": "triton",
            "target_hardware": ["NVIDIA_H100", "NVIDIA_H200", "NVIDIA_B200"],
            "entry_point": "main.py::run",
            "dependencies": ["torch>=2.11", "triton>=3.6"],
            "destination_passing_style": True,
        },
        "sources": [{"path": path, "content": content} for path, content in sources.items()],
    }


def _entry_point(precision: str) -> str:
    """The harness counts the parameters, so the precision cannot be one of them."""
    names = ", ".join(name for name in inspect.signature(run).parameters if name != "precision")
    return (
        "from .turnout.compat import flashinfer\n\n\n"
        f"def run({names}):\n"
        f"    flashinfer.run({names}, precision={precision!r})\n"
    )


def _library() -> dict[str, str]:
    left_out = {path for pattern in _LEFT_OUT for path in _PACKAGE.glob(pattern)}
    return {
        # The format does not allow an empty file.
        f"turnout/{path.relative_to(_PACKAGE).as_posix()}": path.read_text(encoding="utf-8") or "\n"
        for path in sorted(_PACKAGE.rglob("*.py"))
        if left_out.isdisjoint((path, *path.parents))
    }
