"""Whatever is attached to a `MoE` or its parts takes effect, or raises."""

import copy

import pytest
import torch
from torch.nn.utils import parametrize, prune

import turnout
from turnout import Router, testing
from turnout.convert.prepare import pack
from turnout.nn import ExpertsModule, MoE, add_lora

HIDDEN = 64
X = testing.random_rows(12, HIDDEN, dtype=torch.float32)
TENSORS = ["gate.weight", "shared_expert_gate.weight", "experts.down_proj", "experts.gate_up_proj_bias"]


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    shared = testing.random_experts(1, HIDDEN, 64, dtype=torch.float32, seed=1)
    experts = testing.random_experts(4, HIDDEN, 64, dtype=torch.float32, bias=True, shared=shared)
    weight = testing.random_rows(5, HIDDEN, dtype=torch.float32, seed=2) / 8
    return MoE.from_layer(
        turnout.LoadedLayer(experts=experts, router=Router(2), router_weight=weight[:4], shared_gate=weight[4])
    )


def owner_of(layer, key):
    path, _, name = key.rpartition(".")
    return layer.get_submodule(path), name


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("part", ["gate", "shared_expert_gate", "experts"])
def test_a_hook_on_a_part_is_called_once_and_changes_nothing(layer, part, kind):
    expected, calls = layer(X), []
    getattr(layer.get_submodule(part), f"register_{kind}_hook")(lambda *_: calls.append(part))
    y = layer(X.clone().requires_grad_())
    y.sum().backward()
    assert calls == [part]
    testing.assert_rows_close(y, expected, limit=1e-6)


@pytest.mark.parametrize("way", ["hook", "forward", "compiled"])
@pytest.mark.parametrize("part", ["gate", "shared_expert_gate", "experts"])
def test_what_a_part_returns_is_used(layer, part, way):
    expected, module = copy.deepcopy(layer), layer.get_submodule(part)
    for name, tensor in expected.named_parameters():
        if name == f"{part}.weight" or (part == "experts" and "down_proj" in name):
            tensor.data.neg_()
    if way == "forward":
        module.forward = lambda *args, forward=module.forward, **options: -forward(*args, **options)
    else:
        module.register_forward_hook(lambda _, args, y: -y)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="eager") if way == "compiled" else layer
    for ours, theirs in zip(run(X, return_loss=True), expected(X, return_loss=True), strict=True):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("key", TENSORS)
def test_a_pruned_layer_trains_casts_and_is_saved(layer, key):
    dense, restored = copy.deepcopy(layer), copy.deepcopy(layer)
    module, name = owner_of(layer, key)
    prune.l1_unstructured(module, name, 0.5)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(2):
        layer(X).sum().backward()
        optimizer.step()
    prune.identity(*owner_of(restored, key))
    restored.load_state_dict(layer.state_dict())
    prune.remove(*owner_of(restored, key))
    assert restored.get_parameter(key).eq(0).float().mean() == 0.5
    dense.load_state_dict(restored.state_dict())
    testing.assert_rows_close(layer(X), dense(X), limit=1e-6)
    testing.assert_rows_close(layer.bfloat16()(X.bfloat16()), dense.bfloat16()(X.bfloat16()), limit=1e-6)


@pytest.mark.parametrize("key", [*TENSORS, "experts.shared.down_proj"])
def test_a_parametrisation_is_used_and_saved(layer, key):
    expected, restored = copy.deepcopy(layer), copy.deepcopy(layer)
    expected.get_parameter(key).data.relu_()
    restored.get_parameter(key).data.zero_()
    for each in (layer, restored):
        parametrize.register_parametrization(*owner_of(each, key), torch.nn.ReLU())
    restored.load_state_dict(layer.state_dict())
    testing.assert_rows_close(restored(X), expected(X), limit=1e-6)


@pytest.mark.parametrize("part", ["experts.shared", "experts.adapter", "experts.adapter.down_proj"])
def test_a_hook_on_a_fused_part_raises_until_it_is_removed(layer, part):
    add_lora(layer, 2)
    expected = layer(X)
    with layer.get_submodule(part).register_forward_hook(print), pytest.raises(NotImplementedError, match="Hook the"):
        layer(X)
    assert torch.equal(layer(X), expected)


def test_pruning_is_never_lost_or_applied_to_codes(layer):
    prune.identity(layer.experts, "down_proj")
    with pytest.raises(NotImplementedError, match=r"prune\.remove"):
        layer.experts.quantize("mxfp4")
    prune.remove(layer.experts, "down_proj")
    prune.identity(layer.experts.quantize("fp8_block"), "down_proj_scale_inv")
    with pytest.raises(NotImplementedError, match="Make the experts dense first"):
        layer(X)


def test_a_users_own_tensors_and_hooks_outlast_every_conversion(layer):
    experts, seen = layer.experts, []
    experts.register_buffer("down_proj_calls", torch.zeros(()))
    experts.gain = torch.nn.Parameter(torch.ones(()))
    experts.register_forward_hook(lambda module, args, y: module.down_proj_calls.add_(1) * 0 + module.gain * y)
    experts.register_load_state_dict_pre_hook(lambda module, state, *_: seen.append(len(state)))
    for count, convert in enumerate([lambda: experts.quantize("mxfp4"), experts.prepare, experts.dequantize]):
        convert()
        layer.load_state_dict(layer.state_dict() | {"experts.gain": torch.tensor(0.0)})
        assert not layer.bfloat16()(X.bfloat16()).any() and experts.gain.requires_grad
        assert layer.state_dict()["experts.down_proj_calls"] == len(seen) == count + 1


@pytest.mark.parametrize("name", ["down_proj", "down_proj_scales", "gate_proj_bias"])
def test_a_tensor_that_would_not_be_read_is_not_taken(layer, name):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        setattr(layer.experts.quantize("mxfp4").prepare(), name, torch.nn.Parameter(torch.ones(4, HIDDEN, 64)))


@pytest.mark.parametrize("way", ["sliced", "replaced"])
def test_fewer_experts_than_the_router_has_choices_raise(layer, way):
    routing = turnout.route(layer.gate(X), layer.router)
    if way == "replaced":
        layer.experts = ExpertsModule(testing.random_experts(3, HIDDEN, 64, dtype=torch.float32))
    else:
        for name, tensor in list(layer.experts.named_parameters(recurse=False)):
            setattr(layer.experts, name, torch.nn.Parameter(tensor[:3]))
        with pytest.raises(ValueError, match="beyond the 3 that are held"):
            layer.experts(X, routing.expert_ids, routing.weights)
    with pytest.raises(ValueError, match=r"router_weight: expected shape \[3, 64\]"):
        layer(X)
