"""Wrapping another library's function, where it has no hook for what Turnout needs."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, calling that function of a class or a module calls `around(stock_function, *its_arguments)`."""
    member = inspect.getattr_static(owner, name)
    stock = getattr(member, "__func__", member)

    @wraps(stock)
    def patched(*args: Any, **options: Any) -> Any:
        return around(stock, *args, **options)

    setattr(owner, name, type(member)(patched) if isinstance(member, classmethod | staticmethod) else patched)
