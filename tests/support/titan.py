"""torchtitan's MoE module, with and without the plugin. Import it in a process of its own.

torchtitan's attention needs a newer torch than the tests run on, so the packages that would import it are left empty.
"""

import sys
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
import torch_remat as remat
import torchtitan

for package in "common", "gpt_oss":
    sys.modules[f"torchtitan.models.{package}"] = empty = ModuleType(f"torchtitan.models.{package}")
    empty.__path__ = [str(Path(torchtitan.__file__).parent / "models" / package)]
sys.modules.setdefault("torch.cuda._graph_annotations", mock.Mock())
vars(torch.compiler).setdefault("_is_non_strict_tracing", lambda: False)

from torchtitan.config import OverrideConfig, apply_overrides, derive
from torchtitan.distributed import ParallelismContext
from torchtitan.models.common.activation import ClampedSwiGLU, SiTUGLU, Softmax
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.linear.hi_mid_lo_linear import HiMidLoLinear
from torchtitan.models.common.moe import MoE, RoutedExperts, TokenChoiceTopKRouter, sharding
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from turnout import testing, training

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 4, 256, 128, 2
PLUGIN = OverrideConfig(imports=["turnout.integrations.torchtitan.routed_experts"])


def all_to_all(outputs, inputs, group=None):
    """gloo has only the form with one tensor."""
    arrived, sizes = torch.cat(outputs), [len(each) for each in outputs]
    dist.all_to_all_single(arrived, torch.cat(inputs), sizes, [len(each) for each in inputs], group=group)
    for output, each in zip(outputs, arrived.split(sizes), strict=True):
        output.copy_(each)


dist.all_to_all = all_to_all


def unrounded(rows, matrices, offs, product=torch._grouped_mm):
    return product(rows.float(), matrices.float(), offs=offs)


def config_of(kind, has_ep=False):
    """As torchtitan's `make_moe_config` puts it together."""
    init = dict.fromkeys(("weight", "bias"), partial(torch.nn.init.normal_, std=HIDDEN**-0.5))
    layout = sharding.routed_expert_linear_sharding_config(enable_ep=has_ep)
    layout.state_shardings["bias"] = layout.state_shardings["weight"]
    linear = GptOssGroupedLinear if kind == "gpt_oss" else GroupedLinear
    grouped = partial(linear.Config, group_size=EXPERTS, param_init=init, sharding_config=layout)
    experts = RoutedExperts.Config(
        w13=grouped(in_features=HIDDEN, out_features=INTERMEDIATE, num_linears=2),
        w2=grouped(in_features=INTERMEDIATE, out_features=HIDDEN),
        token_dispatcher=AllToAllTokenDispatcher.Config(num_experts=EXPERTS, top_k=TOP_K),
        sharding_config=sharding.routed_experts_sharding_config(),
    )
    if kind == "gpt_oss":
        experts.activation_fn = ClampedSwiGLU.Config(swiglu_alpha=1.5, swiglu_limit=2.0)
    if kind == "postprocess":
        experts.output_postprocess = RMSNorm.Config(normalized_shape=HIDDEN, elementwise_affine=False)
    gate = HiMidLoLinear.Config(
        in_features=HIDDEN,
        out_features=EXPERTS,
        param_init=init,
        sharding_config=sharding.router_gate_sharding_config(),
    )
    router = TokenChoiceTopKRouter.Config(
        num_experts=EXPERTS,
        gate=gate,
        top_k=TOP_K,
        score_func=Softmax.Config(),
        sharding_config=sharding.router_sharding_config(),
    )
    layout = sharding.moe_sharding_config(enable_sp=False)
    return MoE.Config(num_experts=EXPERTS, routed_experts=experts, router=router, sharding_config=layout)


def build(config, context, plugged):
    config = deepcopy(config)
    if plugged:
        assert len(apply_overrides(PLUGIN, config)) == 1
    with torch.device("meta"):
        module = config.build()
    torch.manual_seed(0)
    module.to_empty(device="cpu").init_states()
    for each in module.routed_experts.parameters():
        each.detach().copy_(each.bfloat16())
    module._parallelize(context)
    return module


def new_context():
    ranks = dist.get_world_size()
    context = ParallelismContext(1, ranks, 1, 1, 1, ranks, ranks, enable_sequence_parallel=False)
    with mock.patch("torchtitan.distributed.parallelism_context.device_type", "cpu"):
        context.build_mesh()
    return context


def step(module, context, dtype, run=None, typechecking=False):
    x = testing.random_rows(24 + 5 * dist.get_rank(), HIDDEN, seed=dist.get_rank()).to(dtype).requires_grad_()
    with context.activate_spmd(typechecking=typechecking):
        spmd.assert_type(x, sharding.residual_activation_placement(enable_sp=False))
        y = (run or module)(x)
        with spmd.no_typecheck():
            y.backward(testing.random_rows(len(x), HIDDEN, seed=9).to(dtype))
    found = {"y": y.detach(), "x": x.grad} | {name: each.grad for name, each in module.named_parameters()}
    module.zero_grad()
    return found


def match_stock(kind, dtype):
    context = new_context()
    stock, ours = (build(config_of(kind, context.ep_enabled), context, plugged) for plugged in (False, True))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    # Rounding gate and up to bf16 puts some on the wrong side of a clamp, so there the stock products keep fp32.
    with mock.patch.object(torch, "_grouped_mm", unrounded if kind == "gpt_oss" else torch._grouped_mm):
        expected = step(stock, context, dtype)
    with mock.patch.object(torch, "_grouped_mm", None):
        found = step(ours, context, dtype)
    assert found.keys() == expected.keys() and found["y"].dtype == dtype
    for name, wanted in expected.items():
        assert wanted.any()
        testing.assert_rows_close(found[name].flatten(1), wanted.flatten(1), limit=0.02)


def check_types_and_recompute():
    context = new_context()
    module = build(config_of("plain", context.ep_enabled), context, True)

    def with_unchecked_router(x):
        """The checker has a rule for its scatter only on a newer torch."""
        with spmd.no_typecheck():
            scores, ids, routes = module.router(x, module.expert_bias_E)
            counts = routes.sum(0)
        return module.routed_experts(x, scores, ids, counts)

    expected = step(module, context, torch.bfloat16)
    found = step(module, context, torch.bfloat16, with_unchecked_router, typechecking=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    for saved, passes in ((), 2), (("*.w13.grouped_mm",), 1):
        module.configure_remat_regions(saved)
        with mock.patch.object(training, "layer", wraps=training.layer) as forward:
            found = step(module, context, torch.bfloat16, remat.checkpoint()(module))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert forward.call_count == passes


class OtherLinear(GroupedLinear):
    @dataclass(kw_only=True, slots=True)
    class Config(GroupedLinear.Config):
        pass


def refuse():
    config = config_of("plain")
    experts = config.routed_experts
    for name, other in ("w2", derive(experts.w2, OtherLinear.Config)), ("activation_fn", SiTUGLU.Config()):
        with pytest.raises(ValueError, match=f"^{name}: expected .*Turnout"):
            build(replace(config, routed_experts=replace(experts, **{name: other})), None, True)


def refuse_hooks():
    context = new_context()
    module = build(config_of("plain", context.ep_enabled), context, True)
    for name in ("w13", "w2"):
        hook = getattr(module.routed_experts, name).register_forward_hook(lambda *_: None)
        with hook, pytest.raises(NotImplementedError, match=f"^{name}: has a hook"):
            step(module, context, torch.bfloat16)
