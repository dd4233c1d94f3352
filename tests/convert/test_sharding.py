"""Shares hold exactly the layer's values, and their results add up to its own."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import turnout
from support.gradients import adapted
from support.hardware import GPU
from support.stored import FP8, INDEX, mxfp4_codes, to_fp8
from support.tiny_models import LAYER, build, save_converted
from turnout import Placement, Router, reference, testing
from turnout.convert.prepare import pack
from turnout.dispatch.selection import candidates
from turnout.parallel import Share, shard
from turnout.weights import projections

ROUTER = Router(3, scale=2.5)


def shares(experts, ranks, **options):
    return [shard(experts, Share(rank, ranks, **options)) for rank in range(ranks)]


def problem(experts, tokens=9):
    device = experts.down.data.device
    x = testing.random_rows(tokens, experts.hidden_size, device=device)
    return x, testing.random_rows(tokens, experts.total_experts, device=device, seed=1), ROUTER


def assert_add_up_exactly(parts, whole):
    total = sum(reference.moe(*problem(whole), replace(part, shared=None)) for part in parts)
    testing.assert_rows_close(total, reference.moe(*problem(whole), replace(whole, shared=None)), limit=1e-12)


@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved", "up", "pair"])
@pytest.mark.parametrize(
    ("format", "intermediate", "ranks", "even", "widths"),
    [
        ("dense", 96, 4, False, [32, 32, 16, 16]),
        ("dense", 30, 3, False, [10, 10, 10]),
        ("fp8_block", 384, 2, False, [256, 128]),
        ("fp8_block", 384, 2, True, [192, 192]),
        ("fp8_block", 320, 4, True, [80] * 4),
        ("fp8_block", 320, 3, False, [128, 128, 64]),
        ("fp8_block", 256, 4, False, [64] * 4),
        ("mxfp4", 192, 2, False, [128, 64]),
        ("mxfp4", 192, 2, True, [96, 96]),
        ("mxfp4", 160, 4, False, [64, 32, 32, 32]),
    ],
)
def test_channels_are_cut_without_changing_a_value(format, intermediate, ranks, even, widths, layout):
    whole = testing.random_experts(4, 160, intermediate, format=format, layout=layout, bias=True)
    parts = shares(whole, ranks, split="intermediate", even=even)
    assert [part.intermediate_size for part in parts] == widths
    assert_add_up_exactly(parts, whole)


def test_fp8_blocks_shrink_only_where_a_cut_goes_through_one():
    whole = testing.random_experts(4, 128, 384, format="fp8_block")
    blocks = [[w.block for w in projections(part)] for part in shares(whole, 2, split="intermediate", even=True)]
    assert blocks == [[(128, 128)] * 3, [(64, 128), (64, 128), (128, 64)]]
    assert {w.block for part in shares(whole, 2, split="intermediate") for w in projections(part)} == {(128, 128)}


@pytest.mark.parametrize("split", ["experts", "intermediate"])
def test_prepared_weights_stay_prepared_and_can_be_undone(split):
    whole = testing.random_experts(4, 64, 192, format="mxfp4", layout="interleaved", bias=True)
    parts = shares(pack(whole), 3, split=split)
    assert {part.down.format for part in parts} == {"mxfp4_packed"}
    assert_add_up_exactly(parts, whole)
    for part, plain in zip(parts, shares(whole, 3, split=split), strict=True):
        assert torch.equal(turnout.unprepare(part).gate_up.data, plain.gate_up.data)


def test_a_share_of_a_share_owns_its_memory():
    whole = testing.random_experts(10, 64, 32, shared=testing.random_experts(1, 64, 32))
    whole.down.data.requires_grad_()
    parts = [quarter for half in shares(whole, 2) for quarter in shares(half, 2)]
    assert [(part.placement.offset, part.num_experts) for part in parts] == [(0, 3), (3, 2), (5, 3), (8, 2)]
    assert_add_up_exactly(parts, whole)
    for part in parts:
        down = part.down.data
        assert down.is_leaf and down.requires_grad and down.untyped_storage().nbytes() == down.nbytes
        assert part.shared is whole.shared


@pytest.mark.parametrize(("format", "intermediate", "ranks"), [("fp8_block", 384, 2), ("fp8_block", 160, 2)])
def test_the_triton_kernels_read_shrunken_blocks(format, intermediate, ranks, device):
    whole = testing.random_experts(3, 128, intermediate, format=format, device=device)
    parts = shares(whole, ranks, split="intermediate", even=True)
    options = {"backend": "triton", "precision": "high", "out_dtype": torch.float32}
    total = sum(turnout.moe(*problem(whole), part, **options) for part in parts)
    testing.assert_rows_close(total, reference.moe(*problem(whole), whole))


@pytest.mark.gpu
@pytest.mark.parametrize("split", ["experts", "intermediate"])
@pytest.mark.parametrize("format", ["dense", "fp8_block", "mxfp4"])
def test_eight_ranks_in_turn_on_the_best_backend(format, split, device):
    whole = testing.random_experts(16, 256, 1152, format=format, device=device)
    parts = [turnout.prepare(part) for part in shares(whole, 8, split=split)]
    arguments = problem(whole, 130)
    best = candidates(GPU)[0]
    assert {turnout.explain(*arguments, part).backend for part in parts} == {best}
    total = sum(turnout.moe(*arguments, part).float() for part in parts)
    testing.assert_rows_close(total, reference.moe(*arguments, whole), limit=testing.error_limit(whole))


def test_what_cannot_be_cut_is_refused():
    dense, fp4 = testing.random_experts(4, 64, 96), testing.random_experts(4, 64, 96, format="mxfp4")
    channels = Share(0, 2, split="intermediate")
    for experts, share, message in (
        (dense, Share(0, 5), "the 4 experts give something to each, got 5 ranks"),
        (dense, Share(0, 3, even=True), "the 4 experts divide evenly"),
        (fp4, replace(channels, even=True), "96 intermediate channels divide evenly, in groups of 32"),
        (fp4, replace(channels, ranks=4), "give something to each, in groups of 32"),
        (replace(dense, placement=Placement(map=torch.arange(4))), Share(0, 2), "a placement with a map"),
        (replace(fp4, rounding="deepseek_v4", weight_on=None), channels, "share.split: expected 'experts'"),
        (adapted(dense, 2), channels, "not built for experts with LoRA"),
        (dense, (0, 2), "share: expected a Share"),
    ):
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            shard(experts, share)
    with pytest.raises(ValueError, match="rank: expected 0 to 1, got 2"):
        Share(2, 2)


def to_mxfp4(name, tensor):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return {name: tensor}
    codes, scale = mxfp4_codes(*tensor.mT.shape)
    return {name + "_blocks": codes.unflatten(2, (-1, 16)), name + "_scales": scale}


@pytest.mark.parametrize(
    ("model_type", "convert", "options"),
    [
        ("deepseek_v3", to_fp8, {"quantization_config": FP8}),
        ("deepseek_v3", to_fp8, {"quantization_config": FP8, "original_names": False}),
        ("gpt_oss", to_mxfp4, {"quantization_config": {"quant_method": "mxfp4"}}),
        ("gpt_oss", lambda name, tensor: {name: tensor}, {}),
    ],
    ids=["fp8-per-expert", "fp8-stacked", "mxfp4", "input-major"],
)
def test_loading_a_share_equals_cutting_the_layer(tmp_path, model_type, convert, options):
    save_converted(build(model_type), tmp_path, convert, **options)
    whole = turnout.load_experts(tmp_path, LAYER).experts
    for ranks, split in ((3, "experts"), (2 if convert is to_mxfp4 else 4, "intermediate")):
        loaded = [turnout.load_experts(tmp_path, LAYER, share=Share(r, ranks, split=split)) for r in range(ranks)]
        assert_add_up_exactly([each.experts for each in loaded], whole)
        for each, part in zip(loaded, shares(whole, ranks, split=split), strict=True):
            assert (each.experts.shared is None) == (whole.shared is None)
            for got, expected in zip(projections(each.experts), projections(part), strict=True):
                assert torch.equal(got.data.view(torch.uint8), expected.data.view(torch.uint8))
                assert got.data.untyped_storage().nbytes() == got.data.nbytes


def test_a_rank_needs_no_file_of_other_ranks_experts(tmp_path):
    build("deepseek_v3").save_pretrained(tmp_path / "whole")
    tensors = load_file(tmp_path / "whole/model.safetensors")
    files = {name: "absent" if any(f".experts.{e}." in name for e in range(4)) else "present" for name in tensors}
    save_file({name: tensors[name] for name in files if files[name] == "present"}, tmp_path / "present")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text((tmp_path / "whole/config.json").read_text())

    second = turnout.load_experts(tmp_path, LAYER, share=Share(1, 2)).experts
    assert torch.equal(second.down.data, turnout.load_experts(tmp_path / "whole", LAYER).experts.down.data[4:])
    with pytest.raises(FileNotFoundError, match="absent"):
        turnout.load_experts(tmp_path, LAYER, share=Share(0, 2))


def test_an_expert_of_another_shape_is_named(tmp_path):
    def convert(name, tensor):
        return {name: tensor[:1].clone() if "experts.5.up_proj" in name else tensor}

    save_converted(build("deepseek_v3"), tmp_path, convert)
    with pytest.raises(ValueError, match=r"experts\.5\.up_proj: expected .*\[1, 128\]"):
        turnout.load_experts(tmp_path, LAYER, share=Share(0, 2, split="intermediate"))
