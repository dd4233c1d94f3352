"""The transformers plugin: quantised checkpoints, refusals, autocast and compilation."""

import copy
import inspect
import subprocess
import sys
import warnings
from unittest.mock import patch

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, Fp8Dequantize, FP8Experts
from transformers.integrations.moe import use_experts_implementation
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import turnout
from support.hooked_models import LAST_LAYER_ON_DISK, on_our_kernels, relative_error
from support.pretend import pretend_gpu
from support.tiny_models import HIDDEN, VOCABULARY, build, edit_json, round_experts, save_quantized
from turnout import reference, testing
from turnout.convert.prepare import pack
from turnout.integrations.transformers import quantize_experts, register
from turnout.integrations.transformers.experts import read_experts
from turnout.unchecked import UncheckedExperts

register()
TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
QUANTIZED = [("qwen3_moe", "fp8_block"), ("gpt_oss", "mxfp4")]


@pytest.fixture
def load(monkeypatch):
    # Without a GPU, transformers would expand FP8 to bf16.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    return lambda folder, **options: transformers.AutoModelForCausalLM.from_pretrained(
        folder, **{"experts_implementation": "turnout"} | options
    )


def on_turnout(model):
    model = copy.deepcopy(model)
    model.set_experts_implementation("turnout")
    return model


def experts_of(model, layer=1):
    return model.model.layers[layer].mlp.experts


def routed_input(dtype=torch.float32, device="cpu"):
    routing = turnout.route(testing.random_rows(9, 4), turnout.Router(2))
    x = testing.random_rows(9, HIDDEN, seed=1).to(device, dtype)
    return x, routing.expert_ids.long().to(device), routing.weights.bfloat16().to(device, dtype)


def test_importing_changes_nothing():
    code = """
import turnout.integrations.transformers
from transformers.integrations import finegrained_fp8, moe
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
assert "turnout" not in [*moe.ALL_EXPERTS_FUNCTIONS, *finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS]
assert AUTO_QUANTIZER_MAPPING["mxfp4"].__module__.startswith("transformers")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("model_type", "format"), QUANTIZED)
def test_quantized_checkpoint_matches_its_values(tmp_path, load, model_type, format):
    dense, model = save_quantized(tmp_path, model_type, format), load(tmp_path, dtype=torch.float32)
    assert sum(each.nbytes for each in experts_of(model).parameters()) < 0.3 * 4 * 3 * 4 * 128 * HIDDEN
    results = [each(TOKENS, labels=TOKENS) for each in (model, dense)]
    for result in results:
        result.loss.backward()
    testing.assert_rows_close(*(result.logits.flatten(0, 1) for result in results), limit=1e-4)
    assert relative_error(*(each.model.embed_tokens.weight.grad for each in (model, dense))) < 1e-3


@pytest.mark.parametrize(("model_type", "format"), QUANTIZED)
def test_quantized_checkpoint_in_bf16(tmp_path, load, device, model_type, format):
    dense = save_quantized(tmp_path, model_type, format)
    model = load(tmp_path, dtype=torch.bfloat16, device_map=device)
    inputs, exact_inputs = routed_input(torch.bfloat16, device), routed_input()
    with on_our_kernels(device):
        y = experts_of(model)(inputs[0].requires_grad_(), *inputs[1:])
    expected = experts_of(dense)(exact_inputs[0].requires_grad_(), *exact_inputs[1:])
    limit = 0.08 if format == "fp8_block" else 0.01
    testing.assert_rows_close(y.detach().cpu(), expected.detach(), limit=limit)
    for each in (y, expected):
        each.backward(testing.random_rows(9, HIDDEN, seed=2).to(each))
    testing.assert_rows_close(inputs[0].grad.cpu(), exact_inputs[0].grad, limit=max(limit, 0.02))

    with on_our_kernels(device), torch.no_grad():
        logits = model(TOKENS.to(device)).logits.cpu()
        assert model.generate(TOKENS[:1].to(device), max_new_tokens=2, min_new_tokens=2).shape == (1, 14)
    # The median, since rounding changes a few tokens' choice of experts.
    assert testing.row_errors(logits, dense(TOKENS).logits.detach()).median() < 2 * limit + 0.01


def test_prepared_gpt_oss_saves_what_it_loaded(tmp_path, load, monkeypatch):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    save_quantized(tmp_path / "in", "gpt_oss", "mxfp4")
    model = load(tmp_path / "in", dtype=torch.bfloat16)
    assert experts_of(model).as_experts().down.format == "mxfp4_packed"
    model.save_pretrained(tmp_path / "out")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert before.keys() == after.keys() and all(torch.equal(before[key], after[key]) for key in before)
    assert torch.equal(load(tmp_path / "out", dtype=torch.bfloat16)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("way", ["cpu", "disk", "whole blocks", "hook", "while loading"])
def test_prepared_gpt_oss_is_offloaded(tmp_path, load, monkeypatch, way):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    save_quantized(tmp_path, "gpt_oss", "mxfp4")
    model, cpu = load(tmp_path, dtype=torch.bfloat16), torch.device("cpu")
    expected = model(TOKENS).logits
    if way == "cpu":
        accelerate.cpu_offload(model, cpu)
    elif way == "disk":
        accelerate.disk_offload(model, tmp_path / "offload", cpu)
    elif way == "whole blocks":
        accelerate.cpu_offload(model, cpu, preload_module_classes=["GptOssMLP"])
    elif way == "hook":
        accelerate.hooks.add_hook_to_module(experts_of(model), accelerate.hooks.AlignDevicesHook(cpu, offload=True))
    else:
        model = load(tmp_path, dtype=torch.bfloat16, device_map=LAST_LAYER_ON_DISK, offload_folder=tmp_path / "offload")
    for _ in range(2):
        assert experts_of(model).down_proj_blocks.is_meta
        assert torch.equal(model(TOKENS).logits, expected)


def test_mxfp4_has_the_limit_of_its_config(tmp_path, load):
    dense = experts_of(save_quantized(tmp_path, "gpt_oss", "mxfp4"))
    edit_json(tmp_path / "config.json", lambda fields: fields.update(swiglu_limit=0.5))
    model = load(tmp_path, dtype=torch.float32)
    with torch.device("meta"):
        dense.limit = Mxfp4GptOssExperts(model.config).limit
    assert dense.limit == 0.5
    testing.assert_rows_close(experts_of(model)(*routed_input()), dense(*routed_input()), limit=1e-4)


def test_mxfp4_is_left_to_transformers_unless_we_are_asked(tmp_path, load):
    dense = save_quantized(tmp_path, "gpt_oss", "mxfp4")
    expanded = transformers.Mxfp4Config(dequantize=True)
    for options in ({"experts_implementation": "eager"}, {"quantization_config": expanded}):
        model = load(tmp_path, **options)
        assert not any(isinstance(module, turnout.nn.ExpertsModule) for module in model.modules())
    assert torch.equal(experts_of(model).down_proj.float(), experts_of(dense).down_proj)


def fp8_experts(block, *, intermediate=64, fp4=False, **options):
    config = build("deepseek_v4", moe_intermediate_size=intermediate).config
    config._experts_implementation, config.expert_dtype = "turnout", "fp4" if fp4 else "fp8"
    if fp4 and "expert_dtype" in inspect.signature(FP8Experts).parameters:  # newer than 5.17
        options["expert_dtype"] = "fp4"
    kind = use_experts_implementation(
        type("FP8Experts", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS
    )
    return kind(config, block_size=block, **options)


SCALES = {
    "fp32": lambda values: values,
    "bf16": lambda values: values.bfloat16(),
    "e8m0": lambda values: values.to(torch.float8_e8m0fnu),
    "bytes": lambda values: (values.log2() + 127).to(torch.uint8),
}


@pytest.mark.parametrize("stored_as", SCALES)
@pytest.mark.parametrize(("block", "fp4"), [(None, False), ((32, 32), False), ((1, 32), False), ((32, 32), True)])
def test_other_scales_of_the_fp8_class(block, fp4, stored_as):
    module, weights = fp8_experts(block, fp4=fp4), []
    for name in ("gate_up_proj", "down_proj"):
        data, shape = getattr(module, name).data, getattr(module, f"{name}_scale_inv").shape
        data.copy_(torch.randint(-128, 128, data.shape) if fp4 else torch.randn(data.shape))
        scale = SCALES[stored_as](torch.randint(-5, -2, shape).exp2())
        setattr(module, f"{name}_scale_inv", torch.nn.Parameter(scale, False))
        weights.append(Fp8Dequantize(None)._dequantize_one(data, scale, torch.float32))
    x, ids, route_weights = routed_input()
    experts = turnout.Experts(*weights, activation=turnout.Activation(limit=1.5))
    expected = reference.apply_experts(x, turnout.Routing(ids, route_weights), experts)
    testing.assert_rows_close(module(x, ids, route_weights), expected, limit=1e-4)
    turnout.nn.add_lora(torch.nn.Sequential(module), 2)
    testing.assert_rows_close(module(x, ids, route_weights), expected, limit=1e-4)


def test_fp4_scales_are_never_rounded():
    module = fp8_experts((32, 32), fp4=True)
    module.gate_up_proj_scale_inv.data.fill_(0.25), module.down_proj_scale_inv.data.fill_(0.3)
    with pytest.raises(NotImplementedError, match="not powers of two, in down_proj_scale_inv"):
        module(*routed_input())
    torch.compiler.reset()
    assert torch.compile(module, fullgraph=True, backend="eager")(*routed_input()).isnan().all()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda module: module.bfloat16(), "the model was cast"),
        (lambda module: setattr(module, "block_size", (64, 64)), "weight_block_size is"),
        (lambda module: setattr(module.down_proj_scale_inv, "data", torch.ones(8, 4, 2).int()), "is torch.int32"),
    ],
)
def test_fp8_whose_scales_no_longer_fit_is_refused(damage, reason):
    module = fp8_experts((32, 32)).requires_grad_(False)
    damage(module)
    with pytest.raises(NotImplementedError, match=reason):
        module(*routed_input())


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"activation_scheme": "static"}, "static scales"), ({"intermediate": 48}, "inside a scale")],
)
def test_fp8_that_would_differ_is_refused(options, reason):
    with pytest.raises(NotImplementedError, match=f"FP8Experts of 'deepseek_v4' exactly: .*{reason}"):
        fp8_experts((32, 32), **options)(*routed_input())


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu_10", "prelu"])
def test_other_activations_are_refused(activation):
    with pytest.raises(NotImplementedError, match="MixtralExperts of 'mixtral' exactly: its activation"):
        on_turnout(build("mixtral", hidden_act=activation))(TOKENS)


@pytest.mark.parametrize("activation", ["gelu", "gelu_python", "gelu_new", "relu"])
def test_gelu_and_relu(activation):
    eager = build("mixtral", torch.float32, hidden_act=activation)
    testing.assert_rows_close(on_turnout(eager)(TOKENS).logits[0], eager(TOKENS).logits[0], limit=1e-5)


def test_a_changed_module_is_read_again():
    eager = experts_of(build("gpt_oss", torch.float32))
    ours = copy.deepcopy(eager)
    ours.config._experts_implementation = "turnout"
    x, *routing = routed_input()
    for changes in ({}, {"limit": 3.0, "alpha": 1.25}, {"down_proj": torch.nn.Parameter(eager.down_proj.flip(0))}):
        for name, value in changes.items():
            setattr(eager, name, value), setattr(ours, name, value)
        testing.assert_rows_close(ours(8 * x, *routing), eager(8 * x, *routing), limit=1e-5)
    ours.norm = torch.nn.LayerNorm(HIDDEN)
    with pytest.raises(NotImplementedError, match="it has norm"):
        ours(x, *routing)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v4"])
@torch.no_grad()
def test_an_eager_call_gives_the_bits_of_apply_experts_and_follows_the_module(model_type, device):
    module = experts_of(on_turnout(build(model_type)).to(device))
    x, ids, weights = routed_input(torch.bfloat16, device)
    for tokens, is_transposed in ((9, False), (1, False), (1, True), (0, True)):
        rows, routing = 4 * x[:tokens], (ids[:tokens], weights[:tokens])
        for name, matrix in list(module.named_parameters()):
            turned = matrix.mT if is_transposed != module.is_transposed else matrix
            setattr(module, name, torch.nn.Parameter(turned.flip(0).contiguous(), False))
        module.is_transposed = is_transposed
        expected = turnout.apply_experts(rows, turnout.Routing(*routing), read_experts(module))
        assert torch.equal(module(rows, *routing), expected) and torch.equal(module(rows, *routing), expected)
    with pytest.raises(TypeError, match=r"x: expected dtype torch\.bfloat16"):
        module(x.half(), ids, weights)


@torch.no_grad()
def test_a_known_script_does_not_hide_a_call_from_pytorch():
    module = experts_of(on_turnout(build("mixtral")))
    x, ids, weights = routed_input(torch.bfloat16, "cpu")
    spy = patch.object(UncheckedExperts, "build", autospec=True, side_effect=UncheckedExperts.build)
    with pretend_gpu() as (_, started), spy as builds:
        module(x, ids, weights), module(x, ids, weights.float())

        def takes_the_script(*inputs):
            builds.reset_mock()
            module(*inputs)
            return not builds.called

        assert takes_the_script(x, ids, weights) and started
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"(?i)forward.mode"):
            module(forward_ad.make_dual(x, torch.ones_like(x)), ids, weights)
        with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace"):
            torch.jit.trace(module, (x, ids, weights))
        with FlopCounterMode(display=False):
            assert not takes_the_script(x, ids, weights)
        with torch.enable_grad():
            assert module(x, ids, weights).requires_grad
        assert not takes_the_script(x, ids, torch._neg_view(weights.float()))
        turnout.nn.add_lora(torch.nn.Sequential(module), 2)
        assert not takes_the_script(x, ids, weights) and not takes_the_script(x, ids, weights)


@pytest.mark.parametrize(("tracer", "limit"), [("real", 1.125), ("fake", 1.375), ("export", 1.625)])
@torch.no_grad()
def test_a_tracer_may_be_the_first_to_meet_an_activation(device, tracer, limit):
    module = experts_of(on_turnout(build("deepseek_v4", swiglu_limit=limit)).to(device))
    x, *routing = routed_input(torch.bfloat16, device)
    if tracer == "export":
        graph = torch.export.export(module, (x, *routing)).module()
    else:
        graph = make_fx(module, tracing_mode=tracer, _allow_non_fake_inputs=True)(x, *routing)
    assert torch.equal(graph(4 * x, *routing), module(4 * x, *routing))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast(dtype):
    model = build("mixtral", dtype)
    ours, (x, ids, weights) = experts_of(on_turnout(model)), routed_input()
    with torch.autocast("cpu", torch.bfloat16):
        y = ours(x.requires_grad_(), ids, weights.bfloat16())
    assert y.dtype == torch.float32
    testing.assert_rows_close(y, experts_of(model).float()(x, ids, weights))
    y.sum().backward()
    assert (x.grad.dtype, ours.down_proj.grad.dtype) == (torch.float32, dtype)


@pytest.mark.parametrize(("model_type", "format"), [("qwen3_moe", None), *QUANTIZED])
def test_compiles_as_one_graph(tmp_path, load, model_type, format):
    torch.compiler.reset()
    if format is None:
        model = on_turnout(build(model_type))
    else:
        save_quantized(tmp_path, model_type, format)
        model = load(tmp_path)
    turnout.nn.add_lora(model, 2)
    block = model.model.layers[1].mlp
    block.experts.adapter.down_proj.b.data.normal_()
    results = []
    for run in (torch.compile(block, fullgraph=True, backend="aot_eager"), block):
        y = run(testing.random_rows(9, HIDDEN)[None])
        y = y[0] if isinstance(y, tuple) else y
        results.append((y, *torch.autograd.grad(y.sum(), block.experts.adapter.down_proj.a)))
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_layers_keep_their_own_clamps(dynamic):
    def run(modules, *inputs):
        return torch.cat([module(*inputs) for module in modules])

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="eager", dynamic=dynamic)
    models = [build("deepseek_v4", torch.float32, swiglu_limit=limit) for limit in (0.5, 1.0, 2.0)]
    for some in (models[:2], models[1:], models[::2]):
        y = compiled([experts_of(on_turnout(model)) for model in some], *routed_input())
        testing.assert_rows_close(y, run(map(experts_of, some), *routed_input()), limit=1e-5)


def test_generates_compiled_with_a_static_cache():
    torch.compiler.reset()
    model = build("qwen3_moe", torch.float32)
    ours, options = on_turnout(model), {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static"}
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    assert torch.equal(ours.generate(TOKENS, **options), model.generate(TOKENS, **options))


@pytest.mark.parametrize(("model_type", "format"), [("gpt_oss", "fp8_block"), ("granitemoe", "mxfp4")])
def test_quantize_experts(model_type, format):
    model = build(model_type, torch.float32)
    ours = copy.deepcopy(model)
    quantize_experts(ours, format)
    expected = round_experts(model, format)(TOKENS).logits
    testing.assert_rows_close(ours(TOKENS).logits.flatten(0, 1), expected.flatten(0, 1), limit=1e-4)


@pytest.mark.parametrize(
    ("format", "options"),
    [("nvfp4", {}), ("int4", {"block": (1, 32), "zero_point": True}), ("fp8_block", {"block": (1, None)})],
)
def test_quantize_experts_with_options(format, options):
    model = build("mixtral", torch.float32)
    ours = copy.deepcopy(model)
    quantize_experts(ours, format, **options)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            tensor.copy_(turnout.dequantize(turnout.quantize(tensor, format, **options), dtype=torch.float32))
    testing.assert_rows_close(ours(TOKENS).logits[0], model(TOKENS).logits[0], limit=1e-4)


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.bfloat16, "mxfp4_packed"), (torch.float16, "mxfp4_packed"), (torch.float32, "mxfp4")]
)
def test_16_bit_models_are_prepared(monkeypatch, dtype, format):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    model = build("mixtral", dtype)
    quantize_experts(model, "mxfp4")
    assert experts_of(model).as_experts().down.format == format


def test_quantize_experts_keeps_what_has_the_format(tmp_path, load):
    save_quantized(tmp_path / "in", "gpt_oss", "mxfp4")
    model = load(tmp_path / "in")
    expected = model(TOKENS).logits
    quantize_experts(model, "mxfp4")
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(load(tmp_path / "out")(TOKENS).logits, expected)


def test_experts_without_the_hook_give_a_warning():
    sizes = {"hidden_size": 32, "intermediate_size": 16, "intermediate_size_mlp": 16, "head_dim": 16, "vocab_size": 8}
    config = transformers.Llama4TextConfig(num_hidden_layers=1, **sizes)
    message = "does not run the experts of 'llama4_text': Llama4TextExperts"
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = transformers.AutoModelForCausalLM.from_config(config)
        on_turnout(build("mixtral"))
    with pytest.warns(UserWarning, match=message):
        model.set_experts_implementation("turnout")
    with pytest.warns(UserWarning, match=message):
        asked = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="turnout")
    assert model.get_experts_implementation() == asked.get_experts_implementation() == {"": "eager"}


def test_quantize_experts_refuses_before_it_changes_anything():
    with pytest.raises(ValueError, match="model: expected one whose experts are in memory"):
        quantize_experts(build("mixtral").to("meta"), "mxfp4")
    model = on_turnout(build("mixtral"))
    experts_of(model).act_fn = torch.nn.Tanh()
    with pytest.raises(NotImplementedError, match="its activation"):
        quantize_experts(model, "mxfp4")
    assert type(experts_of(model, 0)).__name__ == "MixtralExperts"
    turnout.nn.add_lora(model, 2)
    with pytest.raises(ValueError, match="model: expected one without LoRA"):
        quantize_experts(model, "mxfp4")
