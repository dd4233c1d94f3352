"""PEFT's wrappers and transformers' saving, as they bear on LoRA.

A model of either library may hold a `turnout.nn.MoE` without the transformers plugin, so this imports neither.
"""

import torch

from ..nn.hosts import HOSTS, Host


def save_under_own_names(model: torch.nn.Module) -> None:
    """Stops `save_pretrained` from renaming keys to the original checkpoint's. `Trainer` resumes without renaming
    them back, and would leave out what we added."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["_weight_conversions"] = []


class _Models(Host):
    def unwrap(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]

    def adapted(self, model: torch.nn.Module, modules: list[torch.nn.Module]) -> None:
        save_under_own_names(model)


HOSTS.append(_Models())
