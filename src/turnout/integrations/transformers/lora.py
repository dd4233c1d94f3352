"""What LoRA needs to know of transformers: the experts that go through its hook, and the models that it shards."""

from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from ...errors import bad_value
from ...nn.distributed import is_sharded
from ...nn.libraries import ModelLibrary, Site
from ..huggingface import implementation_of, runs_on_turnout
from .experts import has_stock_codes, is_hooked, is_quantized, is_split, projection_shapes


class HookedExperts(ModelLibrary):
    def site(self, module: Any) -> Site | None:
        if not is_hooked(module):
            return None
        shapes, device = projection_shapes(module), module.down_proj.device
        return Site(module, shapes, device, is_quantized(module), module.is_transposed)

    def pins(self, module: Any, name: str) -> bool:
        return has_stock_codes(module) and runs_on_turnout(module)

    def splits_layers(self, model: Any) -> bool:
        return is_split(getattr(model, "config", None), ("tp", "ep"))

    def can_shard(self, model: Any) -> bool:
        """A `distributed_config` shards a model while it is loaded, so factors can only come afterwards."""
        config = getattr(model, "config", None)
        if getattr(config, "distributed_config", None) is None or is_split(config):
            return False
        sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
        return bool(sharded) and not any(hasattr(module, "base_layer") for module in sharded)  # PEFT's second adapter

    def shard(self, model: Any, modules: list[torch.nn.Module]) -> None:
        if not self.can_shard(model):
            return
        config, options = model.config.distributed_config, dict[str, Any]()
        if config.fsdp_mixed_precision:
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        if config.fsdp_cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy()
        mesh = next(filter(is_sharded, model.parameters())).device_mesh
        for module in modules:
            fully_shard(module, mesh=mesh, ignored_params=set(filter(is_sharded, module.parameters())), **options)

    def check(self, module: torch.nn.Module) -> None:
        if is_hooked(module):
            _require_turnout(module)

    def adapted(self, model: torch.nn.Module, modules: list[torch.nn.Module]) -> None:
        for module in filter(is_hooked, modules):
            module.register_forward_pre_hook(_guard_adapter)


def _guard_adapter(module: Any, args: Any) -> None:
    if hasattr(module, "adapter"):  # PEFT may have taken it over
        _require_turnout(module)


def _require_turnout(module: Any) -> None:
    """Any other implementation would run, and leave the adapter out."""
    if (implementation := implementation_of(module.config)) != "turnout":
        raise bad_value("experts_implementation", "'turnout', which alone applies this LoRA", repr(implementation))
