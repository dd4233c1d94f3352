"""A vLLM plugin. With `TURNOUT_VLLM=1`, Turnout computes the routed experts of every MoE layer that it covers."""

from functools import cache

from ...errors import is_switched_on
from ..serving.plugin import Engine

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, wherever Turnout is installed. Unless switched on, it does nothing."""
    if is_switched_on("TURNOUT_VLLM"):
        _install()


@cache
def _install() -> None:
    import vllm
    from vllm.logger import init_logger

    # vLLM prints only the loggers under its own.
    engine = Engine("vLLM", vllm.__version__, ("0.26", "0.35"), init_logger("vllm.turnout"))
    with engine.installing():
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.fused_moe.oracle import base

        from .method import check_release, take_over

        if hasattr(base, "make_moe_kernel"):
            from .modular import ModularMethod as Method
        else:
            from .older import OlderMethod as Method  # type: ignore[assignment]
        check_release(Method)

        # A replacement class would miss the models that subclass RoutedExperts, and only one plugin can register one.
        stock = RoutedExperts._get_quant_method
        RoutedExperts._get_quant_method = lambda layer, *args: take_over(layer, stock(layer, *args), Method, engine)
