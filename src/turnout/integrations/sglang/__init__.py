"""An SGLang plugin. With `TURNOUT_SGLANG=1`, Turnout computes the routed experts of every MoE layer that it covers."""

import logging
from functools import cache

from ...errors import is_switched_on
from ..serving.plugin import Engine

__all__ = ["register"]


def register() -> None:
    """SGLang calls this in each process, wherever Turnout is installed. Unless switched on, it does nothing."""
    if is_switched_on("TURNOUT_SGLANG"):
        _install()


@cache
def _install() -> None:
    import sglang

    engine = Engine("SGLang", sglang.__version__, ("1.0",), logging.getLogger("sglang.turnout"))
    with engine.installing():
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        from .method import LAYER, check_release, take_over

        check_release()
        HookRegistry.register(
            f"{LAYER}.__init__", lambda _, layer, *__, **___: take_over(layer, engine), HookType.AFTER
        )
