"""The PTX that the tiled kernel's notes become."""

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


NOTE = "// in both blocks\n"
LOAD = "@%p1 cp.async.bulk.tensor.3d.shared::{}.global.mbarrier::complete_tx::bytes{} [%r1], [%rd1, {{%r2}}], [%r3]{};"


@pytest.mark.parametrize("space", ["cta", "cluster"])
def test_every_load_of_a_pair_goes_to_both_blocks(space):
    """A box of input-major weights takes two instructions. If one block missed either, it would wait for ever."""
    plain, shared = LOAD.format(space, "", ""), LOAD.format("cluster", ".multicast::cluster", ", 3")
    alone = f".reqntid 384\n{plain}\n{plain}\n"
    assert rewrites.pair_blocks(alone) == alone
    paired = rewrites.pair_blocks(f"{alone}{NOTE}st.shared.b32 [%r1], %r2;")
    assert paired.splitlines()[:4] == [".reqnctapercluster 2", ".reqntid 384", shared, shared]


def test_a_noted_arrival_is_repeated_in_the_other_block():
    arrival = "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1+8];"
    paired = rewrites.pair_blocks(NOTE + arrival)
    assert arrival in paired and "mov.u32 there, %r1;" in paired
    assert "@%p1 mbarrier.arrive.shared::cluster.b64 _, [there+8];" in paired


@pytest.mark.parametrize("between", ["@%p2 bra $L1;\n", NOTE])
def test_a_note_that_is_parted_from_its_instruction_raises(between):
    with pytest.raises(RuntimeError, match="pair of blocks"):
        rewrites.pair_blocks(f"{NOTE}{between}st.shared.b32 [%r1], %r2;")
