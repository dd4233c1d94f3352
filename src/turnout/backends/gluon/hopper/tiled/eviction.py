"""An L2 eviction policy for TMA loads, for which Gluon has no argument.

Weights that are read once should leave L2 first. The intermediate and the per-route outputs then stay there, which
is worth up to 5% from 64 to 1024 tokens. The kernel notes a policy's register in a PTX comment, and a compiler stage
moves it into the load that follows. Without that stage the results are the same.
"""

import re
from typing import Any

from triton import knobs
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_NOTED_LOAD = re.compile(r" L2 policy (%rd\d+)(.*?cp\.async\.bulk\.tensor\S+complete_tx::bytes)( [^;]*);", re.DOTALL)


@gluon.jit
def make_policy(read_once: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        """{ .reg .pred p; setp.ne.s32 p, $1, 0;
        createpolicy.fractional.L2::evict_normal.b64 $0; @p createpolicy.fractional.L2::evict_first.b64 $0; }""",
        "=l,r",
        [read_once.to(gl.int32)],
        gl.int64,
        True,
        1,
    )


@gluon.jit
def note_policy(policy: gl.tensor) -> None:
    """For the next TMA load."""
    gl.inline_asm_elementwise("// $0 L2 policy $1", "=r,l", [policy], gl.int32, False, 1)


def with_policies(kernel: Any) -> Any:
    """Adds the stage whenever this kernel may be compiled, and leaves other kernels alone. `launch` holds a lock."""
    run = kernel.run

    def run_with_stage(*args: Any, **options: Any) -> Any:
        before, knobs.runtime.add_stages_inspection_hook = knobs.runtime.add_stages_inspection_hook, _add_stage
        try:
            return run(*args, **options)
        finally:
            knobs.runtime.add_stages_inspection_hook = before

    kernel.run = run_with_stage
    return kernel


def _add_stage(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Newer Tritons also call this with no arguments, for a cache key."""
    if stages is not None:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *args: _NOTED_LOAD.sub(r"\2.L2::cache_hint\3, \1;", make_ptx(*args))
    return "turnout-l2-policy", "turnout-l2-policy"
