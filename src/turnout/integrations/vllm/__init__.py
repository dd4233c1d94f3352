"""A vLLM plugin. With `TURNOUT_VLLM=1`, Turnout computes the routed experts of every MoE layer that it covers."""

import os
from functools import cache

from ...errors import check_choice

__all__ = ["register"]

_SWITCH, _VERSION = "TURNOUT_VLLM", "0.26"


def register() -> None:
    """vLLM calls this in each of its processes, wherever Turnout is installed. Unless switched on, it does nothing."""
    setting = os.environ.get(_SWITCH) or "0"
    check_choice(_SWITCH, setting, ("0", "1"))
    if setting == "1":
        _install()


@cache
def _install() -> None:
    import vllm

    if vllm.__version__.split(".")[:2] != _VERSION.split("."):
        raise RuntimeError(f"{_SWITCH}=1: expected vLLM {_VERSION}, got {vllm.__version__}")

    from vllm.model_executor.layers.fused_moe import RoutedExperts

    from .method import choose_method

    # A replacement class would miss the models that subclass RoutedExperts, and only one plugin can register one.
    stock = RoutedExperts._get_quant_method
    RoutedExperts._get_quant_method = lambda layer, *args: choose_method(layer, stock(layer, *args))
