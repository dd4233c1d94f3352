"""Turnout as one of vLLM's MoE methods. vLLM still creates and loads the weights, routes, and talks to other ranks."""

from collections.abc import Collection
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from ...formats.strips import GRANULE
from ..serving.parameters import STEMS, ExpertParameters
from ..serving.plugin import Engine, overridden, require
from ..serving.running import LayerRunner
from .coverage import Storages, recipe_for

_ADVICE = (
    "Update them through vLLM's reload_weights, or between initialize_layerwise_reload and finalize_layerwise_reload."
)


class TurnoutMethod:
    """What every release's method overrides. It is mixed into the method that vLLM chose."""

    STORAGES: Storages
    EXCHANGES: Collection[str]
    moe: FusedMoEConfig
    turnout_parameters: ExpertParameters
    run_turnout: LayerRunner

    supports_eplb = True
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    accepts_quantized_input = supports_pre_processed_weights = False

    def maybe_roundup_sizes(self, *sizes_and_options: Any) -> tuple[int, int]:
        """For the exchange of tokens, and then for `prepare`."""
        hidden, intermediate = FusedMoEMethodBase.maybe_roundup_sizes(self, *sizes_and_options)
        step = GRANULE if self.turnout_parameters.recipe.down.can_be_prepared else 1
        return hidden + -hidden % step, intermediate + -intermediate % step

    def create_weights(self, layer: RoutedExperts, **options: Any) -> None:
        super().create_weights(layer=layer, **options)  # type: ignore[misc]
        unpadded = self.moe.hidden_dim_unpadded, self.moe.intermediate_size_per_partition_unpadded
        if (self.moe.hidden_dim, self.moe.intermediate_size_per_partition) != unpadded:
            for parameter in layer.parameters(recurse=False):
                if parameter.ndim == 3:  # no loader writes to the padding
                    parameter.data.zero_()

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        def is_elsewhere(
            param: Any, loaded_weight: Any, weight_name: str, shard_id: str, expert_id: Any, **_: Any
        ) -> bool:
            """A reload converts once this rank's experts are in, and those of other ranks may still be to come."""
            return expert_id is not None and layer.expert_map_manager.map_global_to_local(expert_id) == -1

        # GPTQ's method has room for biases whatever the model says, and uses those that get loaded.
        loaded = getattr(layer, "_loaded_expert_biases", ())
        biases = {stem: name for stem in STEMS if hasattr(layer, name := f"{stem}_bias")}
        self.turnout_parameters.convert(
            {stem: name for stem, name in biases.items() if self.moe.has_bias or name in loaded}
        )
        self.turnout_parameters.guard_loaders(_ADVICE, is_elsewhere)


def check_release(overrides: type[TurnoutMethod]) -> None:
    require(FusedMoEMethodBase, *(name for name, value in vars(overrides).items() if callable(value)))
    require(FusedMoEMethodBase, "maybe_roundup_sizes", "create_weights", "process_weights_after_loading")
    require(FusedMoEMethodBase, "supports_eplb", "is_monolithic", "skip_forward_padding", "has_unpadded_output")
    require(envs, "VLLM_BATCH_INVARIANT")


def take_over(
    layer: RoutedExperts, stock: FusedMoEMethodBase, overrides: type[TurnoutMethod], engine: Engine
) -> FusedMoEMethodBase:
    recipe = engine.choose(layer.layer_name, lambda: recipe_for(layer, stock, overrides.STORAGES, overrides.EXCHANGES))
    if recipe is None:
        return stock
    # vLLM's padding is traced into its compiled graphs, and this is part of the key under which it caches them.
    extras = get_current_vllm_config().additional_config
    if isinstance(extras, dict):
        extras["turnout"] = True
    method, invariant = overridden(stock, overrides), bool(envs.VLLM_BATCH_INVARIANT)
    method.turnout_parameters = ExpertParameters(layer, recipe)
    method.run_turnout = LayerRunner(method.turnout_parameters, engine.logger, batch_invariant=invariant)
    # These followed from the kernel that vLLM chose. Some models look at its class, and then count on that kernel.
    method.experts_cls, method.use_global_sf = None, False
    return method
