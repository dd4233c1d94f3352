"""What holds for every format that is registered. A new one gets these tests by being in `formats.STORED`."""

from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import FORMATS, FP16, FP32, Case, Problem, has_packed_form
from support.gradients import Training
from turnout import Weight, formats, reference, testing
from turnout.backends import triton as triton_backend
from turnout.convert.prepare import pack, unprepare
from turnout.convert.quantization import quantize_into
from turnout.convert.sharding import Share, shard
from turnout.convert.stacking import stack_experts
from turnout.dispatch.selection import GLUON
from turnout.nn import ExpertsModule
from turnout.weights import gate_and_up, projections

# Each format as it comes, and then with the other blocks that it has a loop or a layout for.
VARIANTS = [(format, None) for format in FORMATS]
VARIANTS += [("fp8_block", block) for block in ((1, None), (None, None), (1, 32))]
VARIANTS += [("int4", (1, group)) for group in (32, 64, 256, None)]
FORMS = [(*variant, packed) for variant in VARIANTS for packed in (False, True)[: 1 + has_packed_form(variant[0])]]
WORST_ROUNDING = {"dense": 0, "fp8_block": 0.04, "mxfp4": 0.16, "nvfp4": 0.13, "int4": 0.15}

every_variant = pytest.mark.parametrize(("format", "block"), VARIANTS, ids=str)
every_form = pytest.mark.parametrize(("format", "block", "packed"), FORMS, ids=str)


def layer(format, block, packed=False, count=4, **options):
    experts = testing.random_experts(count, 192, 320, format=format, block=block, bias=True, **options)
    return pack(experts) if packed else experts


def values(weight):
    return turnout.dequantize(weight, dtype=torch.float64)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert tensor.dtype == expected[name].dtype, name
        assert torch.equal(tensor.contiguous().view(torch.uint8), expected[name].contiguous().view(torch.uint8)), name


@every_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP16])
def test_quantising_is_near_and_clips_nothing(format, block, dtype):
    original = testing.random_weight(2, 64, 320, dtype=dtype).data
    original[0, 3], original[1, 5, 7] = 0, 1
    for zero_point in (False, True)[: 1 + ("zero_point" in formats.STORED[format].SUFFIXES)]:
        weight = turnout.quantize(original, format, block=block, zero_point=zero_point)
        assert (weight.format, weight.shape, weight.zero_point is not None) == (format, original.shape, zero_point)
        assert testing.row_errors(values(weight)[0].flatten(), original[0].flatten()) <= WORST_ROUNDING[format]
        assert not values(weight)[0, 3].any() and abs(values(weight)[1, 5, 7] - 1) <= 0.08


@pytest.mark.parametrize("format", formats.QUANTIZED)
def test_a_value_that_is_not_finite_does_not_become_one_that_is(format):
    original = testing.random_weight(2, 64, 128).data
    original[0, 3, 5] = torch.nan
    rounded = values(turnout.quantize(original, format))
    assert rounded[0, 3, 5].isnan() and rounded[1].isfinite().all()


@every_variant
@pytest.mark.parametrize("layout", ["gate_up", "interleaved"])
def test_packing_changes_no_value_and_is_undone_to_the_bit(format, block, layout):
    experts = layer(format, block, layout=layout)
    packed = pack(experts)
    assert (packed.down.format in formats.PACKED, packed.layout) == (has_packed_form(format), layout)
    for before, during, after in zip(*map(projections, (experts, packed, unprepare(packed))), strict=True):
        assert torch.equal(values(during), values(before)) and during.bias is before.bias
        assert_same_bits(after.tensors(), before.tensors())
        assert after.block == before.block
        assert sum(each.nbytes for each in during.tensors().values()) < 1.2 * sum(
            each.nbytes for each in before.tensors().values()
        )


@pytest.mark.parametrize(("format", "block", "packed"), [form for form in FORMS if form[0] != "dense"], ids=str)
def test_rounding_in_place_gives_what_quantize_does(format, block, packed, device):
    target = layer(format, block, packed, layout="interleaved", device=device)
    new = layer("dense", None, layout="interleaved", device=device)
    zero_point = format == "int4"
    expected = new.map(lambda weight: turnout.quantize(weight, format, block=block, zero_point=zero_point))
    expected = pack(expected) if packed else expected
    for weight, source, wanted in zip(*map(projections, (target, new, expected)), strict=True):
        quantize_into(weight, source.data.mT.contiguous().mT)
        assert_same_bits(weight.parts.tensors(), wanted.parts.tensors())


@pytest.mark.parametrize("layout", ["up", "interleaved"])
def test_the_kernel_that_rounds_to_prepared_mxfp4_has_the_same_bits_at_every_size_and_tie(layout, device):
    target = pack(testing.random_experts(1, 128, 64, format="mxfp4", layout=layout, device=device))
    new = testing.random_experts(1, 128, 64, layout=layout, dtype=FP32, device=device)
    rows = new.gate_up.data[0]
    rows[:32] = torch.arange(-64, 64, device=device) / 8 % 13 - 6.5
    rows[1], rows[2, :32], rows[3, 5], rows[4, 32:64] = rows[1].clamp(-6, 6), 0, torch.inf, -0.0
    rows[8:56] *= torch.linspace(-140, 124, 48, device=device).round().exp2()[:, None]
    assert triton_backend.quantize_into(target.gate_up, new.gate_up.data)
    expected = pack(new.map(lambda weight: turnout.quantize(weight, "mxfp4")))
    assert_same_bits(target.gate_up.tensors(), expected.gate_up.tensors())


@every_form
def test_shares_of_the_experts_join_to_the_layer(format, block, packed):
    whole = layer(format, block, packed, layout="interleaved")
    joined = stack_experts([shard(whole, Share(rank, 3)) for rank in range(3)], whole.num_experts, torch.device("cpu"))
    for actual, expected in zip(projections(joined), projections(whole), strict=True):
        assert_same_bits(actual.tensors(), expected.tensors())


@every_form
@pytest.mark.parametrize(("ranks", "even"), [(2, False), (2, True), (5, True)])
def test_shares_of_the_channels_hold_the_layers_values(format, block, packed, ranks, even):
    whole = layer(format, block, packed)
    shares = [shard(whole, Share(rank, ranks, split="intermediate", even=even)) for rank in range(ranks)]
    assert torch.equal(torch.cat([values(share.down) for share in shares], 2), values(whole.down))
    halves = [values(gate_and_up(share)[half].weight) for half in range(2) for share in shares]
    assert torch.equal(torch.cat(halves, 1), values(whole.gate_up))


@every_form
def test_a_state_dict_is_the_same_packed_or_not_and_loads_in_place(format, block, packed):
    source = layer(format, block, layout="interleaved")
    target = ExpertsModule(layer(format, block, packed, layout="interleaved", seed=1))
    saved, addresses = ExpertsModule(source).state_dict(), [each.data_ptr() for each in target.parameters()]
    target.load_state_dict(saved)
    assert_same_bits(target.state_dict(), saved)
    assert torch.equal(values(target.as_experts().gate_up), values(source.gate_up))
    assert [each.data_ptr() for each in target.parameters()] == addresses


def small_case(format, block, packed, dtype=torch.bfloat16):
    experts = {"block": block, "bias": True, "layout": "interleaved"}
    return Case(format, format, dtype, (3, 192, 128), experts=experts, options={"precision": "high"}, prepared=packed)


@every_form
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_gradients_with_lora(format, block, packed, backend, device):
    Training(small_case(format, block, packed), device, backend, rank=4).check_step()


@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP16])
def test_each_backend_matches_the_oracle_or_declines(format, block, packed, dtype, backend, device):
    """Few tokens, as the cases of `test_layer.py` have the other tiles."""
    case = replace(small_case(format, block, packed, dtype), options={}, sizes=(3, 192, 128))
    problem = Problem(case, device, backend, tokens=2)
    if case.declines(backend) or (backend in GLUON and (format, block) == ("fp8_block", (1, 32))):
        with pytest.raises(ValueError, match=f"backend: .* '{backend}', which cannot"):
            problem.run()
    else:
        problem.check(problem.run())


@pytest.mark.parametrize("x", [torch.bfloat16, FP16])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2.0**-16), (FP16, 2.0**-8)])
@pytest.mark.parametrize("packed", [False, True])
def test_int4_scales_of_either_dtype_and_of_any_size(x, dtype, size, packed, backend, device):
    weight = testing.random_weight(2, 64, 256, format="int4", dtype=dtype, device=device)
    weight = replace(weight, scale=weight.scale * size)
    rows, ids = testing.random_rows(3, 256, dtype=x, device=device), torch.tensor([[0], [1], [0]], device=device)
    given = pack(weight) if packed or backend in GLUON else weight
    actual = turnout.grouped_mm(rows, given, ids, out_dtype=FP32, backend=backend)
    testing.assert_rows_close(actual, reference.grouped_mm(rows, weight, ids))


def test_every_nvfp4_scale_and_code_is_read_exactly(backend, device):
    weight = testing.random_weight(1, 64, 64, format="nvfp4", device=device)
    weight.scale.view(torch.uint8).view(-1).copy_(torch.arange(256))
    weight.global_scale.fill_(0.25)
    rows, ids = torch.eye(64, dtype=torch.bfloat16, device=device), torch.zeros(64, 1, dtype=torch.int32, device=device)
    expected = turnout.dequantize(weight, dtype=FP32)[0].T
    expected[:, [31, 63]] = torch.nan  # these have the two scales that are NaN
    for given in (pack(weight), weight)[: 2 - (backend in GLUON)]:
        actual = turnout.grouped_mm(rows, given, ids, out_dtype=FP32, backend=backend)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", [format for format in FORMATS if has_packed_form(format)])
def test_a_bias_that_changes_after_preparing_reaches_the_result(format, backend, device):
    problem = Problem(replace(small_case(format, None, True), options={}), device, backend, tokens=2)
    problem.original.gate_up.bias.mul_(-3)
    problem.check(problem.run())
    ids = torch.tensor([[0], [2]], device=device)
    product = turnout.grouped_mm(problem.x, problem.experts.gate_up, ids, backend=backend)
    testing.assert_rows_close(product, reference.grouped_mm(problem.x, problem.original.gate_up, ids))
    with pytest.raises(ValueError, match=r"layout \(for weights that were prepared interleaved\)"):
        replace(problem.experts, layout="gate_up")


def test_a_backend_declines_a_format_that_is_not_in_its_table(kernel_backend, device, monkeypatch):
    monkeypatch.setitem(formats.FORMATS, "new", formats.fp8_block)
    problem = Problem(Case("new", "fp8_block"), device, kernel_backend)
    problem.experts = problem.experts.map(lambda weight: replace(weight, format="new"))
    with pytest.raises(ValueError, match="it has no loop for new weights"):
        problem.run()
    problem.check(problem.run(backend="torch"))


def test_int4_and_nvfp4_by_hand():
    codes = torch.tensor([0xF0, 0x98] * 16, dtype=torch.uint8).view(1, 1, 32)
    scale, zeros = torch.tensor([[[0.5, -2]]]), torch.tensor([[[3, 15]]], dtype=torch.uint8)
    assert values(Weight(codes, "int4", scale=scale))[0, 0, 28:36].tolist() == [-4, 3.5, 0, 0.5, 16, -14, 0, -2]
    shifted = values(Weight(codes, "int4", scale=scale, zero_point=zeros))
    assert shifted[0, 0, 28:36].tolist() == [-1.5, 6, 2.5, 3, 30, 0, 14, 12]
    scale = torch.tensor([[[1, 1.5, 2, 3]]]).to(torch.float8_e4m3fn)
    nvfp4 = values(Weight(codes, "nvfp4", scale=scale, global_scale=torch.tensor([10.0])))
    assert nvfp4[0, 0, 12:20].tolist() == [0, -60, 0, -5, 0, -90, 0, -7.5]


def test_a_huge_block_takes_no_more_memory_than_the_matrix():
    weight = turnout.quantize(torch.randn(1, 8, 32), "fp8_block", block=(2**40, 2**40))
    assert weight.scale.shape == (1, 1, 1) and values(weight).shape == (1, 8, 32)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("dense", {"zero_point": torch.zeros(1)}, "zero_point: expected None for dense weights"),
        ("mxfp4", {"global_scale": torch.ones(2)}, "global_scale: expected None for mxfp4 weights"),
        ("nvfp4", {"global_scale": None}, "global_scale: expected a tensor"),
        ("nvfp4", {"global_scale": torch.ones(2, 3)}, r"global_scale: expected shape \[2, 8\]"),
        ("int4", {"block": (1, 48)}, r"block: expected \(1, a multiple of 32\)"),
        ("int4", {"block": (1, 32)}, r"scale: expected shape \[2, 8, 4\]"),
        ("int4", {"zero_point": torch.zeros(2, 8, 1)}, "zero_point: expected dtype torch.uint8"),
    ],
)
def test_bad_parts_are_named(format, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        replace(testing.random_weight(2, 8, 128, format=format), **changes)
