"""Compiling a kernel once, however many threads, ranks and workers share Triton's cache.

Beside that cache, each variant has a file that is locked while it compiles, and a mark once it is done. Both only save
time: what a launch runs is decided by Triton's own keys.
"""

import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITCallable, create_function_from_signature

# Triton's hooks and knobs are global, and a kernel that one thread is loading looks loaded to another.
_lock = threading.RLock()
_hashed: set[int] = set()
_announced: dict[str, object] = {}
_JIT_HOOKS = ("jit_cache_hook", "jit_post_compile_hook")


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)  # the thread that held it does not exist there


@contextmanager
def compiler(kernel: Any, args: tuple[Any, ...]) -> Iterator[None]:
    """Held by all that may compile. Line numbers cost time, so they are left out unless asked for."""
    with _lock, knobs.compilation.scope(), _without_jit_hooks():
        _hash_callees_first(kernel, *args)
        if "TRITON_DISABLE_LINE_INFO" not in os.environ:
            knobs.compilation.disable_line_info = True
        yield


@contextmanager
def _without_jit_hooks() -> Iterator[None]:
    """For these, Triton writes a kernel's constants as JSON, and raises at records and functions. vLLM sets one."""
    hooks = {name: hook for name in _JIT_HOOKS if (hook := getattr(knobs.runtime, name))}
    try:
        for name in hooks:
            setattr(knobs.runtime, name, None)
        yield
    finally:
        for name, hook in hooks.items():
            setattr(knobs.runtime, name, hook)


def _hash_callees_first(*values: Any) -> None:
    """Triton's key for a function depends on which of its callees were hashed before it, so processes would differ."""
    for function in values:
        if isinstance(function, JITCallable) and id(function) not in _hashed:
            _hashed.add(id(function))
            names = _names_in(function.fn.__code__)
            named = [function.__globals__.get(name) for name in names]
            modules = [vars(each) for each in named if isinstance(each, ModuleType)]
            _hash_callees_first(*named, *(module.get(name) for module in modules for name in names))
            hash(function)


def _names_in(code: Any) -> list[str]:
    inner = [name for each in code.co_consts if hasattr(each, "co_names") for name in _names_in(each)]
    return [*code.co_names, *inner]


def variant_of(kernel: Any, args: tuple[Any, ...], options: dict[str, Any], capability: int) -> str:
    """A name that two launches share if Triton runs one compiled kernel for both."""
    with _lock:
        _hash_callees_first(kernel, *args)
        _, specialization, others = _binder(kernel, capability)(*args, **options)
    described = repr((triton.__version__, capability, kernel.cache_key, specialization, others))
    return f"{kernel.__name__}-{hashlib.sha256(described.encode()).hexdigest()[:32]}"


@cache
def _binder(kernel: Any, capability: int) -> Any:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


def cache_folder() -> str:
    return knobs.cache.dir


def _path(variant: str, suffix: str) -> Path:
    return Path(cache_folder(), "turnout", variant + suffix)


def is_cached(variant: str) -> bool:
    return _path(variant, ".done").exists()


def once(variant: str, compile: Callable[[], Any], wait: bool = True) -> Any:
    """`compile()`, after any other process that is at it. Without `wait`, that process is left to it."""
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(_path(variant, ".lock"), blocking=wait))
        except filelock.Timeout:
            return None
        except (OSError, NotImplementedError):  # a cache may be read-only, or on a file system without locks
            pass
        kernel = compile()
        with suppress(OSError):
            _path(variant, ".done").touch()
        return kernel


def announce(folder: str) -> None:
    mine = object()
    if _announced.setdefault(folder, mine) is mine:  # atomic, and waits for no compile as the lock would
        logging.getLogger("turnout").warning("Turnout is compiling kernels. Later runs find them in %s", folder)
