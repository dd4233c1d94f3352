"""Reads a transformers experts module as an `Experts`.

This is done on every call, and keeps no tensor: offloading, sharding and PEFT all replace weights between calls.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from transformers.integrations.finegrained_fp8 import FP8Experts

from ...formats import DENSE
from ...nn import ExpertsModule
from ...nn.attachments import refuse_hooks
from ...nn.distributed import whole_shape
from ...nn.experts import loras_of
from ...nn.libraries import Loras
from ...nn.members import buffers_of, children_of, parameters_of, tensor_of
from ...nn.names import TENSOR_NAMES
from ...tracing import needs_op
from ...unchecked import UncheckedExperts, UncheckedWeight
from ...weights import Experts, Lora
from .activation_probe import GateForm, activation_of, identify

_E8M0 = torch.float8_e8m0fnu
_PARTS = frozenset(
    [f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias", "_scale_inv")]
    + ["act_fn", "adapter", "parametrizations"]
)


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether these are experts that go through transformers' `experts_implementation`."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def is_runnable(module: torch.nn.Module) -> bool:
    """Whether these are experts that Turnout runs, or could."""
    return is_hooked(module) or isinstance(module, ExpertsModule)


def has_stock_codes(module: torch.nn.Module) -> bool:
    """Whether these are transformers' own FP8 or FP4 experts."""
    return is_hooked(module) and is_quantized(module)


def is_split(config: Any, ways: tuple[str, ...] = ("tp", "ep", "pp")) -> bool:
    """Whether the ranks compute different parts of the model. Under FSDP each computes the whole."""
    distributed = getattr(config, "distributed_config", None)
    return any((getattr(distributed, f"{way}_size", None) or 1) > 1 for way in ways)


def projection_shapes(module: Any) -> dict[str, tuple[int, int, int]]:
    """Each projection's experts, outputs and inputs, with down last."""
    shapes, per_element = {}, _storage_of(module).values_per_element
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        experts, *sides = whole_shape(getattr(module, name))
        outputs, inputs = reversed(sides) if module.is_transposed else sides
        shapes[name] = experts, outputs, per_element * inputs
    return shapes


def is_quantized(module: Any) -> bool:
    return _storage_of(module).format != DENSE


def read_experts(module: Any, loras: Loras | None = None) -> Experts:
    """Raises `NotImplementedError` for experts that Turnout would not compute exactly."""
    return read_unchecked(module, loras).build()


def read_unchecked(module: Any, loras: Loras | None) -> UncheckedExperts:
    gate = read_gate(module)
    (format, read, _), loras = _storage_of(module), loras_of(module, loras)
    first = "up_proj" if gate[0] == "up" else "gate_up_proj"
    weights = tuple([read(module, name, format, loras.get(name)) for name in (first, "down_proj")])
    return UncheckedExperts(weights, activation_of(gate), gate[0])


def read_gate(module: Any) -> GateForm:
    if module.__dict__.get("activation_scheme", "dynamic") != "dynamic":
        raise refusal(module, "it quantises activations with static scales")
    members = *parameters_of(module), *buffers_of(module), *children_of(module)
    if not _PARTS.issuperset(members) and (unknown := [name for name in members if _may_be_used(module, name)]):
        raise refusal(module, f"it has {', '.join(unknown)}, which Turnout would leave out")
    refuse_hooks_on_activation(module)
    gate = identify(module)
    if gate is None:
        raise refusal(module, "its activation is none of Turnout's")
    return gate


def refuse_hooks_on_activation(module: torch.nn.Module) -> None:
    if (act_fn := children_of(module).get("act_fn")) is not None:
        refuse_hooks(act_fn, "act_fn", "Hook the experts as a whole, or run dense ones by another implementation.")


def _may_be_used(module: Any, name: str) -> bool:
    """A user's own tensor, which the module's code never names, is none of our business."""
    return name not in _PARTS and (
        name in children_of(module) or name in TENSOR_NAMES or _is_named_by(type(module), name)
    )


@torch.compiler.assume_constant_result
def _is_named_by(kind: type, name: str) -> bool:
    return name in _words_in(kind)


@lru_cache(maxsize=256)
def _words_in(kind: type) -> frozenset[Any]:
    members = [each for base in kind.__mro__ if base is not torch.nn.Module for each in vars(base).values()]
    codes = [inspect.unwrap(each).__code__ for each in members if inspect.isfunction(each)]
    return frozenset(word for code in codes for word in (*code.co_names, *code.co_consts))


def refusal(module: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"Turnout cannot compute {type(module).__name__} of {module.config.model_type!r} exactly: {reason}. "
        "Use another experts_implementation."
    )


def _read_dense(module: Any, name: str, format: str, lora: Lora | None) -> UncheckedWeight:
    data, bias = tensor_of(module, name), tensor_of(module, f"{name}_bias") if module.has_bias else None
    return UncheckedWeight(data.mT if module.is_transposed else data, format, bias=bias, lora=lora)


def _read_fp8(module: Any, name: str, format: str, lora: Lora | None) -> UncheckedWeight:
    data, scale = _codes_and_scale(module, name)
    _, outputs, inputs = data.shape
    height = outputs // 2 if name == "gate_up_proj" else outputs
    block: Any = tuple(module.block_size or (height, inputs))
    if name == "gate_up_proj" and height % block[0]:
        raise refusal(module, f"gate and up are joined at row {height}, inside a scale block of {block[0]} rows")
    if scale.shape[1:] != (-(-outputs // block[0]), -(-inputs // block[1])):
        raise refusal(module, f"{name}_scale_inv is {list(scale.shape)}, but weight_block_size is {module.block_size}")
    return UncheckedWeight(data, format, scale=scale.float(), block=block, lora=lora)


def _read_fp4(module: Any, name: str, format: str, lora: Lora | None) -> UncheckedWeight:
    data, scale = _codes_and_scale(module, name)
    if scale.dtype != _E8M0:
        exponents = scale.to(_E8M0)
        is_exact = exponents.float() == scale.float()
        if _can_read(is_exact) and not is_exact.all():
            raise refusal(module, f"its FP4 weights have scales that are not powers of two, in {name}_scale_inv")
        scale = exponents.view(torch.uint8).where(is_exact, 255)  # NaN, for a graph, which cannot raise
    return UncheckedWeight(data, format, scale=scale, lora=lora)


def _codes_and_scale(module: Any, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Each scale comes in a floating-point dtype, with the value that multiplies."""
    if "parametrizations" in children_of(module) or f"{name}_orig" in parameters_of(module):
        raise refusal(module, "a parametrisation changes its codes, and ignores their scales")
    # transformers leaves both requiring gradients, and in the dtypes that the checkpoint has.
    data, scale = getattr(module, name).detach(), getattr(module, f"{name}_scale_inv").detach()
    if data.itemsize > 1:
        raise refusal(module, f"{name} is {data.dtype}: the model was cast, or the checkpoint has no codes for it")
    if scale.dtype == torch.uint8:
        return data, scale.view(_E8M0)
    if not scale.is_floating_point():
        raise refusal(module, f"{name}_scale_inv is {scale.dtype}")
    return data, scale


def _can_read(tensor: torch.Tensor) -> bool:
    if needs_op([tensor]):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class _ExpertsStorage(NamedTuple):
    format: str
    read: Callable[[Any, str, str, Lora | None], UncheckedWeight]
    values_per_element: int


# By transformers' own names, as in `expert_dtype`.
STORAGES = {
    None: _ExpertsStorage(DENSE, _read_dense, 1),
    "fp8": _ExpertsStorage("fp8_block", _read_fp8, 1),
    "fp4": _ExpertsStorage("mxfp4", _read_fp4, 2),
}


def _storage_of(module: Any) -> _ExpertsStorage:
    if not isinstance(module, FP8Experts):
        return STORAGES[None]
    # Which config holds `expert_dtype` differs between versions, but "fp4" always halves the width that it states.
    first = module.gate_up_proj if module.has_gate else module.up_proj
    return STORAGES["fp4" if 2 * first.shape[2] == module.hidden_dim else "fp8"]
