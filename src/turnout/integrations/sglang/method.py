"""Turnout as one of SGLang's MoE methods. SGLang still creates and loads the weights, routes, and adds up the ranks."""

from typing import Any

from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_schedule

from ...routing import Routing
from ..serving.parameters import STEMS, ExpertParameters
from ..serving.plugin import Engine, overridden, require
from ..serving.running import LayerRunner
from .coverage import recipe_for

LAYER = f"{FusedMoE.__module__}.{FusedMoE.__name__}"
_ADVICE = "Use update_weights_from_disk, or send them between begin_weight_update and end_weight_update."


class SglangMethod:
    """It is mixed into the method that SGLang chose, which has made the parameters already."""

    turnout_parameters: ExpertParameters
    run_turnout: LayerRunner
    max_tokens: int

    def process_weights_after_loading(self, layer: FusedMoE) -> None:
        biases = {stem: name for stem in STEMS if hasattr(layer, name := f"{stem}_weight_bias")}
        self.turnout_parameters.convert(biases if layer.with_bias else {})
        self.turnout_parameters.guard_loaders(_ADVICE)

    def restore_weights_before_loading(self, layer: FusedMoE) -> None:
        self.turnout_parameters.restore()

    def apply(self, layer: FusedMoE, dispatch_output: Any) -> StandardCombineInput:
        """Ids are local, or -1."""
        routes, factor = dispatch_output.topk_output, layer.moe_runner_config.routed_scaling_factor
        routing = Routing(routes.topk_ids, routes.topk_weights if factor in (None, 1) else factor * routes.topk_weights)
        x = dispatch_output.hidden_states
        return StandardCombineInput(self.run_turnout(x, routing, max_tokens=self.max_tokens)[:, : x.shape[1]])


def check_release() -> None:
    require(FusedMoEMethodBase, *(name for name, value in vars(SglangMethod).items() if callable(value)))


def take_over(layer: FusedMoE, engine: Engine) -> None:
    recipe = engine.choose(layer.layer_name or f"layer {layer.layer_id}", lambda: recipe_for(layer))
    if recipe is None:
        return
    method, invariant = overridden(layer.quant_method, SglangMethod), is_batch_invariant_mode_enabled()
    method.turnout_parameters = ExpertParameters(layer, recipe)
    method.run_turnout = LayerRunner(method.turnout_parameters, engine.logger, batch_invariant=invariant)
    method.max_tokens = max(get_schedule().chunked_prefill_size or 0, get_schedule().max_prefill_tokens)
    layer.quant_method = method
    layer.should_fuse_routed_scaling_factor_in_topk = False  # as for SGLang's Triton kernels, which every model allows
