"""What people do to a transformers model's experts: it acts as on transformers' own, or raises."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.nn.utils import parametrize, prune
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from support.tiny_models import HIDDEN, VOCABULARY, build, save_quantized
from turnout import testing
from turnout.convert.prepare import pack
from turnout.integrations.transformers import dequantize_experts, quantize_experts, register

register()
TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def packs_anywhere(monkeypatch):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)


def on_turnout(model_type="qwen3_moe", format=None, dtype=torch.bfloat16, factor=1):
    model = build(model_type, dtype)
    for tensor in model.parameters():
        tensor.data *= factor
    quantize_experts(model, format) if format else model.set_experts_implementation("turnout")
    return model


def experts_of(model):
    return [module for path, module in model.named_modules() if path.endswith(".experts")][-1]


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.flatten(0, 1)


@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "granitemoe"])
def test_a_rollout_model_takes_the_policys_dense_weights(model_type, format):
    rollout, state = on_turnout(model_type, format), on_turnout(model_type, factor=-1.1).state_dict()
    before, addresses = logits(rollout), [each.data_ptr() for each in rollout.parameters()]
    last = [key for key in state if key.endswith("experts.down_proj")][-1]
    wrong = {key: each for key, each in state.items() if ".experts." in key} | {last: state[last][:1]}
    with pytest.raises(RuntimeError, match=f"{last}: expected dense values"):
        rollout.load_state_dict(wrong, strict=False)
    assert torch.equal(logits(rollout), before)
    rollout.load_state_dict(state)
    assert addresses == [each.data_ptr() for each in rollout.parameters()]
    assert torch.equal(logits(rollout), logits(on_turnout(model_type, format, factor=-1.1)))


def test_transformers_own_fp8_experts_take_dense_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    policy = save_quantized(tmp_path, "qwen3_moe", "fp8_block").bfloat16()
    rollout = type(policy).from_pretrained(tmp_path, experts_implementation="turnout")
    before, state = logits(rollout), {key: each.mul_(-1.1) for key, each in policy.state_dict().items()}
    with pytest.raises(RuntimeError, match="Missing key"):
        rollout.load_state_dict({key: each for key, each in state.items() if ".experts." in key})
    assert torch.equal(logits(rollout), before)
    rollout.load_state_dict(state)
    quantize_experts(policy, "fp8_block")
    for key, tensor in policy.state_dict().items():
        assert torch.equal(rollout.state_dict()[key].float(), tensor.float()), key


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_gpt_oss_is_filled_in_place(tmp_path):
    model, new = (on_turnout("gpt_oss", "mxfp4", factor=factor) for factor in (1, -1.1))
    dcp.save(new.state_dict(), checkpoint_id=tmp_path)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(logits(model), logits(new))
    bias = experts_of(build("gpt_oss")).gate_up_proj_bias.data
    experts_of(model).gate_up_proj_bias.copy_(bias)
    dequantize_experts(new)
    experts_of(new).gate_up_proj_bias.data.copy_(bias)
    assert torch.equal(logits(model), logits(new))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_hooks_attributes_and_own_tensors_outlast_quantising_and_back(model_type):
    model = on_turnout(model_type)
    old = experts_of(model)
    old.label, old.gain = "mine", torch.nn.Parameter(torch.ones(()))
    old.register_buffer("calls", torch.zeros(()))
    old.register_buffer("scratch", torch.zeros(()), persistent=False)
    handle = old.register_forward_pre_hook(lambda module, args: module.calls.add_(1).numel() and None)
    logits(model)
    for count, convert in enumerate([lambda: quantize_experts(model, "mxfp4"), lambda: dequantize_experts(model)], 2):
        convert()
        logits(model)
        new = experts_of(model)
        assert new is not old and (new.label, new.calls, new.training) == ("mine", count, False)
        assert new.gain is old.gain and new.gain.requires_grad and new.scratch is old.scratch
        assert {"calls", "gain", "scratch"} & new.state_dict().keys() == {"calls", "gain"}
        assert all(hasattr(new, name) for name in (*vars(old), *dict(old.named_children())))
    handle.remove()
    logits(model)
    assert new.calls == 3


def test_a_tensor_that_the_experts_own_code_names_is_refused():
    model = on_turnout()

    class Scaled(type(experts_of(model))):
        def rescale(self, y):
            return y * self.output_gain

    experts_of(model).__class__ = Scaled
    experts_of(model).register_buffer("output_gain", torch.ones(()))
    with pytest.raises(NotImplementedError, match="it has output_gain"):
        logits(model)


def test_a_config_that_another_model_shares_is_left_alone(tmp_path):
    config = build("qwen3_moe").config
    first, second = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    before = copy.deepcopy(vars(second.config))
    quantize_experts(first, "mxfp4")
    first.save_pretrained(tmp_path)
    assert vars(second.config) == before
    second.set_experts_implementation("batched_mm")
    assert first.get_experts_implementation() == first.model.get_experts_implementation() == {"": "turnout"}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_vl_moe"])
def test_quantised_experts_leave_turnout_only_when_dense_again(model_type):
    model = on_turnout(model_type, "mxfp4", torch.float32)
    reported, expected = model.get_experts_implementation(), logits(model)
    assert reported[""] == reported.get("text_config", "turnout") == "turnout"
    for part, wanted in ((model, "eager"), (model, dict.fromkeys(reported, "eager")), (model.get_decoder(), "eager")):
        with pytest.raises(ValueError, match=r"dequantize_experts\(model\) first"):
            part.set_experts_implementation(wanted)
    model.set_experts_implementation(reported)
    assert model.get_experts_implementation() == reported
    dequantize_experts(model)
    model.set_experts_implementation("eager")
    assert experts_of(model).config._experts_implementation == "eager" and experts_of(model).down_proj.requires_grad
    testing.assert_rows_close(logits(model), expected, limit=1e-4)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_hook_on_the_activation_raises_until_it_is_removed(format):
    model = on_turnout(format=format)
    expected = logits(model)
    with experts_of(model).act_fn.register_forward_hook(print), pytest.raises(NotImplementedError, match="Hook the"):
        logits(model)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    ("model_type", "name", "value"), [("mixtral", "act_fn", torch.nn.ReLU()), ("gpt_oss", "limit", 1)]
)
def test_the_activation_of_quantised_experts_is_not_changed_in_vain(model_type, name, value):
    with pytest.raises(NotImplementedError, match=f"{name}: .* before quantize_experts"):
        setattr(experts_of(on_turnout(model_type, "mxfp4")), name, value)


@pytest.mark.parametrize(
    "attach",
    [
        lambda module: prune.l1_unstructured(module, "down_proj", 0.5),
        lambda module: parametrize.register_parametrization(module, "gate_up_proj", torch.nn.ReLU()),
        lambda module: torch.nn.utils.weight_norm(module, "down_proj").down_proj_g.data.neg_(),
    ],
    ids=["pruning", "parametrisation", "weight_norm"],
)
def test_pruning_and_parametrisations_act_as_on_eager_and_are_never_lost(attach):
    eager, ours = build("gpt_oss", torch.float32), on_turnout("gpt_oss", dtype=torch.float32)
    attach(experts_of(eager)), attach(experts_of(ours))
    testing.assert_rows_close(logits(ours), logits(eager), limit=1e-4)
    with pytest.raises(NotImplementedError, match="Make that permanent first"):
        quantize_experts(ours, "mxfp4")


def keep_three(module):
    for name, tensor in list(module.named_parameters()):
        setattr(module, name, torch.nn.Parameter(tensor[:3], False))
    module.num_experts = 3


@pytest.mark.parametrize("when", ["before switching", "dense", "before quantising", "after quantising"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gemma4_text"])
def test_fewer_experts_than_the_router_has_choices_raise(model_type, when):
    model = on_turnout(model_type, "fp8_block" if when == "after quantising" else None)
    model = build(model_type) if when == "before switching" else model
    keep_three(experts_of(model))
    model.set_experts_implementation("turnout")
    if when == "before quantising":
        quantize_experts(model, "mxfp4")
    with pytest.raises(ValueError, match="beyond the 3 that are held"):
        logits(model)


@pytest.mark.parametrize("part", ["experts", "gate"])
def test_a_part_that_is_replaced_by_one_of_another_size_is_checked_too(part):
    model = on_turnout()
    block, config = model.model.layers[1].mlp, copy.deepcopy(model.config)
    config.num_experts = {"experts": 2, "gate": 8}[part]
    new = type(getattr(block, part))(config).bfloat16()
    for tensor in new.parameters():
        tensor.data.normal_()
    setattr(block, part, new)
    with pytest.raises(ValueError, match="the router chose an expert beyond"):
        logits(model)


def test_experts_that_are_removed_from_the_router_too_act_as_on_eager():
    eager, ours = build("qwen3_moe", torch.float32), on_turnout(dtype=torch.float32)
    for model in (eager, ours):
        keep_three(experts_of(model)), keep_three(model.model.layers[-1].mlp.gate)
    testing.assert_rows_close(logits(ours), logits(eager), limit=1e-4)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_the_checks_compile_into_one_graph(format):
    block, x = on_turnout(format=format).model.layers[1].mlp, testing.random_rows(9, HIDDEN)[None]
    block.experts.register_buffer("mine", torch.ones(()))
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), block(x))
    keep_three(block.experts)
    with pytest.raises(RuntimeError, match="beyond the 3 that are held"):
        compiled(x)
