"""Three things that Gluon cannot say. A kernel notes them in PTX comments, and a compiler stage carries them out.

- An L2 policy for TMA loads. Weights that are read once should leave L2 first. The intermediate and the per-route
  outputs then stay there, which is worth up to 5% from 64 to 1024 tokens.
- A wgmma whose width is no power of two. Each of its pieces would read the weights from shared memory again.
- An instruction that acts in both blocks of a pair. This alone changes results, so it raises if it is in doubt.
"""

import re
from typing import Any

from triton import knobs
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...intrinsics import run

_NOTED_LOAD = re.compile(r" L2 policy (%rd\d+)(.*?cp\.async\.bulk\.tensor\S+complete_tx::bytes\S*)( [^;]*);", re.DOTALL)
_NOTED_PIECES = re.compile(r"// first piece.*?// last piece", re.DOTALL)
_NOTED_BOTH = re.compile(
    r"// in both blocks((?:(?!\bbra\b|// in both).)*?)"
    r"((?:@\S+ )?(?:mbarrier\.arrive|st\.shared)\S+)\s+([^;]*);",
    re.DOTALL,
)
_LOAD = re.compile(r"(cp\.async\.bulk\.tensor\.\dd)\.shared::\w+(\S+)( [^;]*);")
_WGMMA = re.compile(r"(?P<head>wgmma\.mma_async\S+?n)(?P<width>\d+)(?P<kind>k\S+) \{(?P<sums>.*?)\}(?P<operands>.*;)")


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


@gluon.jit
def note_both_blocks() -> None:
    """For the next store to shared memory, or arrival at a barrier. In such a kernel, every TMA load goes to both."""
    run("// in both blocks")


@gluon.jit
def begin_pieces() -> None:
    """The products up to `end_pieces` share their weights, and their tokens follow each other in shared memory.

    A wait must be right whether they count as one group or as several.
    """
    run("// first piece")


@gluon.jit
def end_pieces() -> None:
    run("// last piece")


def join_pieces(ptx: str) -> str:
    """Each instruction of the first piece takes on the sums of the others, unless anything touches those between."""
    pieces: dict[str, list[re.Match[str]]] = {}
    others, in_flight = [], set()
    for line in ptx.splitlines()[:-1]:
        if product := _WGMMA.search(line):
            pieces.setdefault(product["sums"], []).append(product)
            in_flight.update(re.findall(r"%\w+", product["sums"]))
        elif in_flight.intersection(re.findall(r"%\w+", line)):
            return ptx
        elif "wgmma" not in line:
            others.append(line)
    if len(pieces) < 2:
        return ptx
    width, sums = sum(int(each[0]["width"]) for each in pieces.values()), ",".join(pieces)
    joined = [
        f"{first['head']}{width}{first['kind']} {{{sums}}}{first['operands']}"
        for first, *_ in zip(*pieces.values(), strict=True)
    ]
    return "\n".join([*others, "wgmma.fence.sync.aligned;", *joined, "wgmma.commit_group.sync.aligned;"])


def pair_blocks(ptx: str) -> str:
    paired, count = _NOTED_BOTH.subn(lambda noted: noted[1] + _in_both_blocks(noted[2], noted[3]), ptx)
    if count != ptx.count("// in both blocks"):
        raise RuntimeError("This Triton's PTX for a pair of blocks is not what Turnout can rewrite")
    if not count:
        return ptx
    paired = _LOAD.sub(r"\1.shared::cluster\2.multicast::cluster\3, 3;", paired)  # a box may take several
    return paired.replace(".reqntid", ".reqnctapercluster 2\n.reqntid")


def _in_both_blocks(name: str, operands: str) -> str:
    remote = re.sub(r"\.shared(::cta)?", ".shared::cluster", name)
    left, address, right = re.split(r"\[\s*([%\w]+)", operands)
    return f"""{name} {operands};
{{ .reg .b32 other, there; mov.u32 other, %cluster_ctarank; xor.b32 other, other, 1; mov.u32 there, {address};
mapa.shared::cluster.u32 there, there, other; {remote} {left}[there{right}; }}"""


def with_rewrites(kernel: Any) -> Any:
    """Adds the stage whenever this kernel may be compiled, and leaves other kernels alone. `launch` holds a lock."""
    run_plainly = kernel.run

    def run_with_stage(*args: Any, **options: Any) -> Any:
        before, knobs.runtime.add_stages_inspection_hook = knobs.runtime.add_stages_inspection_hook, _add_stage
        try:
            return run_plainly(*args, **options)
        finally:
            knobs.runtime.add_stages_inspection_hook = before

    kernel.run = run_with_stage
    return kernel


def _rewrite(ptx: str) -> str:
    ptx = _NOTED_LOAD.sub(r"\2.L2::cache_hint\3, \1;", pair_blocks(ptx))
    return _NOTED_PIECES.sub(lambda noted: join_pieces(noted[0]), ptx)


def _add_stage(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Newer Tritons also call this with no arguments, for a cache key."""
    if stages is not None:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *args: _rewrite(make_ptx(*args))
    return "turnout-rewrites", "turnout-rewrites"
