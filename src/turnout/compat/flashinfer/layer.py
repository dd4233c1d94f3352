"""FlashInfer's tensors, in every form that callers pass them, as one call of `moe`."""

import math
from dataclasses import replace
from functools import lru_cache
from numbers import Integral, Real
from typing import NamedTuple

import torch

from ...errors import bad_type, bad_value, check_int, check_tensor
from ...formats.fp8_block import BLOCK, FP8
from ...functional import moe, route
from ...routing import Router
from ...weights import Experts, Placement, Weight
from .options import FLOATS, Swiglu, activation_of

Scalar = float | torch.Tensor
_CODES = (FP8, torch.uint8, torch.int8)
_SCALES = (*FLOATS, torch.float8_e8m0fnu)


class Operands(NamedTuple):
    routing_logits: torch.Tensor
    routing_bias: torch.Tensor | None
    hidden_states: torch.Tensor
    hidden_states_scale: torch.Tensor
    gemm1_weights: torch.Tensor
    gemm1_weights_scale: torch.Tensor
    gemm2_weights: torch.Tensor
    gemm2_weights_scale: torch.Tensor
    gemm1_bias: torch.Tensor | None = None
    gemm2_bias: torch.Tensor | None = None


def check_operands(given: Operands) -> Operands:
    """Checks them under FlashInfer's names, and gives each the dtype that `moe` takes."""
    logits, bias, x, x_scale, w1, s1, w2, s2, b1, b2 = given
    check_tensor("gemm2_weights", w2, ("E", "H", "I"), _CODES)
    local, hidden, intermediate = w2.shape
    check_tensor("gemm1_weights", w1, (local, 2 * intermediate, hidden), _CODES)
    check_tensor("hidden_states", x, ("T", hidden), _CODES)
    tokens, hidden_blocks = x.shape[0], _blocks(hidden)
    check_tensor("hidden_states_scale", x_scale, (hidden_blocks, tokens), _SCALES)
    check_tensor("gemm1_weights_scale", s1, (local, _blocks(2 * intermediate), hidden_blocks), _SCALES)
    check_tensor("gemm2_weights_scale", s2, (local, hidden_blocks, _blocks(intermediate)), _SCALES)
    check_tensor("routing_logits", logits, (tokens, "experts"), FLOATS)
    if isinstance(bias, torch.Tensor) and bias.ndim > 1:
        bias = bias.flatten()
    bias = _bias("routing_bias", bias, logits.shape[1:])
    b1, b2 = _bias("gemm1_bias", b1, w1.shape[:2]), _bias("gemm2_bias", b2, w2.shape[:2])
    w1, s1, w2, s2 = _fp8(w1), s1.float(), _fp8(w2), s2.float()
    return Operands(_narrow(logits), bias, _fp8(x), x_scale.float(), w1, s1, w2, s2, b1, b2)


def apply(
    operands: Operands,
    router: Router,
    swiglu: Swiglu,
    offset: Scalar,
    factor: Scalar,
    output: torch.Tensor | None,
    precision: str,
    replay: torch.Tensor | None = None,
) -> torch.Tensor:
    home, device = operands.hidden_states.device, operands.gemm1_weights.device
    if output is not None:
        check_tensor("output", output, operands.hidden_states.shape, (torch.bfloat16,))
        home = output.device
    if device.type == "cpu" and torch.cuda.is_available():
        device = home if home.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
    if any(tensor is not None and tensor.device != device for tensor in operands):
        operands = Operands._make(None if tensor is None else tensor.to(device) for tensor in operands)
    logits, bias, x, x_scale, w1, s1, w2, s2, b1, b2 = operands

    total, expert_scale = logits.shape[1], None
    factor = _scalar("routed_scaling_factor", factor, Real)
    if isinstance(factor, torch.Tensor):
        expert_scale = factor.to(device, torch.float32).expand(total)
    else:
        router = _scaled(router, float(factor))
    activation, table = activation_of(swiglu, len(w2), device)
    experts = Experts(
        Weight(w1, "fp8_block", scale=s1, bias=b1),
        Weight(w2, "fp8_block", scale=s2, bias=b2),
        activation=activation,
        activation_table=table,
        layout="up_gate",
        placement=_placement(_scalar("local_expert_offset", offset, Integral), w2.shape[0], total, device),
    )
    ids = None
    if replay is not None:
        _check_replay(replay, len(x), router.top_k)
        ids = route(logits, router, choice_bias=bias).expert_ids
    y = moe(
        x,
        logits,
        router,
        experts,
        x_scale=x_scale.mT,
        choice_bias=bias,
        expert_ids=ids,
        expert_scale=expert_scale,
        out=output if home == device else None,
        out_dtype=torch.bfloat16,
        precision=precision,
    )
    if replay is not None and ids is not None:
        replay[: len(x)] = ids
    if home == device:
        return y
    return y.to(home) if output is None else output.copy_(y)


def _bias(name: str, bias: torch.Tensor | None, shape: torch.Size) -> torch.Tensor | None:
    if bias is None:
        return None
    check_tensor(name, bias, shape, FLOATS)
    return _narrow(bias)


def _check_replay(replay: torch.Tensor, tokens: int, top_k: int) -> None:
    check_tensor("routing_replay_out", replay, ("T or more", top_k), (torch.int16,))
    if len(replay) < tokens:
        raise bad_value("routing_replay_out", f"a row for each of the {tokens} tokens, at least", len(replay))


def _scalar(name: str, value: Scalar, kind: type) -> Scalar:
    """A number, unless it lies on a GPU: reading it there would wait for all queued work."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or (kind is Integral and value.is_floating_point()):
            raise bad_value(name, f"one {kind.__name__.lower()} number", f"{value.dtype} {list(value.shape)}")
        return value.item() if value.is_cpu else value.reshape(())
    if not isinstance(value, kind):
        raise bad_type(name, f"one {kind.__name__.lower()} number", repr(value))
    return value


@lru_cache(maxsize=64)
def _scaled(router: Router, factor: float) -> Router:
    if not math.isfinite(factor):
        raise bad_value("routed_scaling_factor", "a finite number", factor)
    return replace(router, scale=factor)


def _placement(offset: Scalar, local: int, total: int, device: torch.device) -> Placement:
    if local > total:
        raise bad_value("routing_logits", f"a column for each of the weights' {local} experts, at least", total)
    if isinstance(offset, torch.Tensor):
        index = torch.arange(total, device=device) - offset.to(device)
        return Placement(map=index.where((index >= 0) & (index < local), -1))
    check_int("local_expert_offset", int(offset), 0, total - local)
    return Placement(total=total, offset=int(offset))


def _blocks(size: int) -> int:
    return -(-size // BLOCK[0])


def _fp8(codes: torch.Tensor) -> torch.Tensor:
    return codes if codes.dtype == FP8 else codes.view(FP8)


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor
