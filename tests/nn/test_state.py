"""The experts' state dict: dense updates, loads that fail, and tools that write into it."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import turnout
from support.ranks import Ranks
from turnout import Router, reference, testing
from turnout.convert.prepare import pack
from turnout.formats import QUANTIZED
from turnout.nn import ExpertsModule, MoE
from turnout.parallel import Share, shard

HIDDEN = 128
PREPARED = ["mxfp4", "nvfp4", "int4"]
X = testing.random_rows(12, HIDDEN)


def build(format="dense", seed=0, layout="interleaved", prepared=True, **options):
    experts = testing.random_experts(4, HIDDEN, 64, layout=layout, bias=True, seed=seed, **options)
    weight = testing.random_rows(4, HIDDEN, seed=seed + 1, device=experts.down.data.device) / 8
    if format != "dense":
        experts = experts.map(lambda weight: turnout.quantize(weight, format))
    experts = pack(experts) if prepared else experts
    return MoE.from_layer(turnout.LoadedLayer(experts=experts, router=Router(2), router_weight=weight))


def assert_same(first, second):
    """Also as the kernels will read them, since a state dict that is written to could agree with itself."""
    for pair in zip(*(each.experts.as_experts().tensors() for each in (first, second)), strict=True):
        assert torch.equal(*(each.contiguous().view(torch.uint8) for each in pair))


@pytest.mark.parametrize("layout", ["interleaved", "pair"])
@pytest.mark.parametrize("format", QUANTIZED)
def test_dense_weights_are_rounded_in_place(format, layout):
    layer, policy = build(format, layout=layout), build(seed=5, layout=layout)
    addresses = [each.data_ptr() for each in layer.parameters()]
    torch.nn.Sequential(layer).load_state_dict(torch.nn.Sequential(policy).state_dict())
    assert addresses == [each.data_ptr() for each in layer.parameters()]
    assert_same(layer, build(format, 5, layout))


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["dense", "codes", "in place"])
@torch.no_grad()
def test_a_graph_that_was_captured_before_an_update_gives_the_new_output(source, device):
    layer, new = (build("mxfp4", seed, prepared=False, device=device) for seed in (0, 5))
    layer.experts.prepare(), new.experts.prepare()
    x, graph = X.to(device), torch.cuda.CUDAGraph()
    before = layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    if source == "in place":
        for tensor, values in zip(layer.state_dict().values(), new.state_dict().values(), strict=True):
            tensor.copy_(values)
    else:
        layer.load_state_dict((build(seed=5, device=device) if source == "dense" else new).state_dict())
    graph.replay()
    assert torch.equal(y, new(x)) and not torch.equal(y, before)
    logits = x.float() @ new.gate.weight.float().T
    testing.assert_rows_close(y, reference.moe(x, logits, new.router, new.experts.as_experts()))


DAMAGE = {
    "shape": lambda state: state | {"experts.down_proj": state["experts.down_proj"][:2]},
    "integers": lambda state: state | {"experts.down_proj": state["experts.down_proj"].long()},
    "no tensor": lambda state: state | {"experts.down_proj": None},
    "meta": lambda state: state | {"experts.down_proj": state["experts.down_proj"].to("meta")},
    "bias": lambda state: state | {"experts.down_proj_bias": torch.ones(3)},
    "shared": lambda state: state | {"experts.shared.down_proj": torch.ones(3)},
    "router": lambda state: state | {"gate.weight": torch.ones(3)},
    "missing": lambda state: {key: each for key, each in state.items() if key != "experts.down_proj"},
    "unexpected": lambda state: state | {"other": torch.ones(3)},
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("format", ["dense", "mxfp4", "fp8_block"])
def test_a_load_that_fails_leaves_the_experts_alone(format, damage):
    layer, policy = (
        build(each, seed, shared=testing.random_experts(1, HIDDEN, 64, seed=seed + 9))
        for each, seed in ((format, 0), ("dense", 5))
    )
    before, state = copy.deepcopy(layer), DAMAGE[damage](policy.state_dict())
    if (format, damage) == ("dense", "integers"):  # which PyTorch casts
        state["experts.down_proj"] = state["experts.down_proj"].char()
    with pytest.raises(RuntimeError, match="loading state_dict"):
        layer.load_state_dict(state)
    if damage not in ("missing", "unexpected"):  # a parent does not say whether it is strict
        with pytest.raises(RuntimeError, match="loading state_dict"):
            torch.nn.Sequential(layer).load_state_dict({f"0.{key}": each for key, each in state.items()})
    assert_same(layer, before)
    torch.nn.Sequential(layer).load_state_dict(torch.nn.Sequential(policy).state_dict())
    assert torch.equal(layer.experts.down_proj_bias, policy.experts.down_proj_bias)


@pytest.mark.parametrize(
    ("held", "saved"), [({}, {"format": "mxfp4"}), ({"format": "int4"}, {"format": "nvfp4"}), ({}, {"layout": "pair"})]
)
def test_another_format_is_refused_even_without_strict(held, saved):
    layer = build(**held, layout="gate_up")
    with pytest.raises(RuntimeError, match="is of another format or layout"):
        torch.nn.Sequential(layer).load_state_dict(torch.nn.Sequential(build(seed=5, **saved)).state_dict(), False)
    assert_same(layer, build(**held, layout="gate_up"))


@pytest.mark.parametrize("format", QUANTIZED)
def test_quantised_experts_become_dense_and_train(format):
    layer = build(format)
    values = turnout.dequantize(layer.experts.as_experts().gate_up)
    layer.experts.dequantize()
    assert torch.equal(layer.experts.gate_up_proj, values) and layer.state_dict().keys() == build().state_dict().keys()
    layer(X).sum().backward()
    assert all(each.grad.any() for each in layer.parameters())


def copy_by_experts(tensor, values):
    for rows, new in zip(tensor, values, strict=True):
        rows.data[:] = new


WRITES = {
    "copy_": torch.Tensor.copy_,
    "views": copy_by_experts,
    "data": lambda tensor, values: setattr(tensor, "data", values),
    "out": lambda tensor, values: torch.cat([values], out=tensor),
    "foreach": lambda tensor, values: torch._foreach_copy_([tensor], [values]),
    "bytes": lambda tensor, values: tensor.view(torch.uint8).zero_().add_(values.view(torch.uint8)),
}


@pytest.mark.parametrize("way", [*WRITES, "attributes", "assignment", "inference mode"])
@pytest.mark.parametrize("format", PREPARED)
def test_what_is_written_under_a_name_reaches_prepared_experts(format, way):
    layer, state = build(format), build(format, 5, prepared=False).experts.state_dict()
    tensors = (
        {name: getattr(layer.experts, name) for name in state}
        if way in ("attributes", "data")
        else layer.experts.state_dict()
    )
    with torch.inference_mode(way == "inference mode"), torch.no_grad():
        for name, values in state.items():
            if way == "assignment":
                setattr(layer.experts, name, torch.nn.Parameter(values, False))
            else:
                WRITES.get(way, torch.Tensor.copy_)(tensors[name], values)
    assert_same(layer, build(format, 5))


def test_a_write_to_part_of_an_old_state_dict_changes_only_that_part():
    layer, new = build("mxfp4"), build("mxfp4", 5)
    old = layer.state_dict()["experts.down_proj_scales"]
    layer.load_state_dict(new.state_dict())
    old[1] = new.experts.down_proj_scales[1] = 120
    assert_same(layer, new)
    assert layer.experts.unprepare().down_proj_scales[1].eq(120).all()


def pickled(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("store", [pickled, copy.deepcopy, lambda state: load(save(state))])
def test_a_stored_state_dict_has_plain_tensors_of_its_own(store):
    layer, other = build("mxfp4"), build("mxfp4", 5)
    state = store(layer.state_dict())
    other.load_state_dict(state)
    assert {type(each.zero_()) for each in state.values()} == {torch.Tensor}
    assert_same(layer, other)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("format", PREPARED)
def test_a_distributed_checkpoint_restores_prepared_experts(tmp_path, format):
    dcp.save(build(format, 5).state_dict(), checkpoint_id=tmp_path)
    for state_of in (MoE.state_dict, get_model_state_dict):
        layer = build(format)
        dcp.load(state_of(layer), checkpoint_id=tmp_path)
        assert_same(layer, build(format, 5))


def sync_between_ranks(folder):
    rank, expected = dist.get_rank(), build("mxfp4")
    for exchange in (
        lambda tensor: dist.broadcast(tensor, 0),
        lambda each: (dist.send, dist.recv)[rank](each, 1 - rank),
    ):
        layer = build("mxfp4", rank)
        for tensor in layer.state_dict().values():
            exchange(tensor)
        assert_same(layer, expected)

    sharded = partial(fully_shard, mesh=dist.init_device_mesh("cpu", (2,)))
    dcp.save(sharded(build("mxfp4")).state_dict(), checkpoint_id=folder)
    layer = sharded(build("mxfp4", 5))
    dcp.load(layer.state_dict(), checkpoint_id=folder)
    assert torch.equal(layer(X), expected(X))

    for layer in (build("mxfp4", 5), sharded(build("mxfp4", 5))):
        set_model_state_dict(layer, expected.state_dict(), options=StateDictOptions(full_state_dict=True))
        assert torch.equal(layer(X), expected(X))


@pytest.mark.slow
def test_ranks_fill_each_others_prepared_experts(tmp_path):
    ranks = Ranks(2, tmp_path, patience=40)
    ranks.run(sync_between_ranks, tmp_path / "checkpoint")
    ranks.stop()


def without_metadata(state):
    return dict(pickled(state))


def without_marks_on_tensors(state):
    state.update({key: each.clone() for key, each in state.items()})
    return state


@pytest.mark.parametrize("carry", [pickled, without_metadata, without_marks_on_tensors])
@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_another_layout_or_share_is_refused(format, carry):
    whole = build(format, prepared=False).experts.as_experts()
    pairs = [[build(format, layout=layout).experts for layout in ("gate_up", "up_gate")]]
    pairs += [
        [ExpertsModule(shard(whole, Share(rank, 2, split=by))) for rank in (0, 1)] for by in ("experts", "intermediate")
    ]
    for module, other in pairs:
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(RuntimeError, match=r"were saved in layout|Load this rank's own"):
            module.load_state_dict(carry(other.state_dict()))
        assert all(map(torch.equal, module.state_dict().values(), before.values()))
        module.load_state_dict(carry(before))

        version_1 = without_marks_on_tensors(other.state_dict())
        version_1._metadata[""] = {"version": 1}
        module.load_state_dict(version_1, strict=False)  # of the channels' shares, only the first has down's bias
        assert all(torch.equal(module.state_dict()[key], each) for key, each in version_1.items())
