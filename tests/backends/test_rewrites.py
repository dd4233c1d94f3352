"""The PTX that the tiled kernel's pieces become."""

import pytest

rewrites = pytest.importorskip("turnout.backends.gluon.hopper.pipeline.rewrites", exc_type=ImportError)

FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"


def product(width, sums, operands):
    return f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 {{{sums}}}, {operands}, %p1, 1, 1, 0, 0;"


def pieces(between):
    wide = product(64, "%r1,%r2", "%rd1, %rd2"), product(64, "%r1,%r2", "%rd3, %rd4")
    narrow = product(32, "%r3", "%rd1, %rd5"), product(32, "%r3", "%rd3, %rd6")
    return "\n".join(["// first piece", FENCE, *wide, COMMIT, between, FENCE, *narrow, COMMIT, "// last piece"])


def test_each_step_of_the_pieces_becomes_one_instruction():
    address = "add.s64 %rd5, %rd2, 512;"
    joined = product(96, "%r1,%r2,%r3", "%rd1, %rd2"), product(96, "%r1,%r2,%r3", "%rd3, %rd4")
    assert rewrites.join_pieces(pieces(address)).splitlines() == ["// first piece", address, FENCE, *joined, COMMIT]


def test_pieces_stay_apart_if_sums_are_touched_between_them():
    ptx = pieces("mov.b32 %r9, %r2;")
    assert rewrites.join_pieces(ptx) == ptx
