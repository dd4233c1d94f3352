"""Every check of a call's arguments. They run before any launch, and nothing below checks again."""

import torch
from torch.autograd import forward_ad

from ..errors import bad_type, bad_value, check_choice, check_int, check_tensor, check_type
from ..formats.dense import DTYPES as FLOATS
from ..formats.fp8_block import BLOCK, FP8
from ..routing import MAX_EXPERTS, Gating, Router, RouterWeights, Routing, top_k_of
from ..schedule import Plan
from ..strides import last_offset
from ..weights import MAX_SIDE, Experts, Weight, check_placement, has_lora
from .calls import Call, LayerCall, LogitsCall, MatmulCall, PlanCall, RouteCall, inputs, projection_of, result_shape

INPUTS = (*FLOATS, FP8)
IDS = (torch.int32, torch.int64, torch.uint32)
PRECISIONS = ("fast", "high", "fp8")
BACKENDS = (None, "hopper", "ampere", "triton", "torch")
MAX_ROUTES = 2**30  # routes are numbered in int32, and padding them to whole tiles must not wrap
MAX_VALUES = 2**37  # of a row for each route: grids, tiles and blocks of 128 values are numbered in int32 too


def check_layer(call: LayerCall) -> None:
    experts, routing = call.experts, call.routing
    check_type("experts", experts, Experts)
    _, hidden, intermediate = experts.down.shape
    device = _check_input(call, experts.down, hidden)
    tokens = call.x.shape[0]
    if isinstance(routing, Gating):
        if routing.projection is not None:
            _check_projection(routing.projection, "router_", experts.total_experts, hidden, device)
            check_tensor("router_input", routing.logits, (tokens, hidden), FLOATS, device)
        _check_gating(routing, tokens, experts.total_experts, device)
    else:
        check_type("routing", routing, Routing)
        _check_ids("routing.expert_ids", routing.expert_ids, tokens, device)
        check_tensor("routing.weights", routing.weights, routing.expert_ids.shape, FLOATS, device)
    if experts.shared is not None:
        _check_input_dtype(call.x, experts.shared.down, "shared expert's ")
    if call.shared_scale is not None:
        if experts.shared is None:
            raise bad_value("shared_scale", "None, as there is no shared expert", "a tensor")
        check_tensor("shared_scale", call.shared_scale, (tokens,), FLOATS, device)
    if (weights := projection_of(call)) is not None and weights.shared_gate is not None:
        if experts.shared is None:
            raise bad_value("shared_gate", "None, as there is no shared expert", "a tensor")
        if call.shared_scale is not None:
            raise bad_value("shared_scale", "None, as shared_gate gives the scale", "a tensor")
    check_type("batch_invariant", call.batch_invariant, bool)
    if call.max_scratch_bytes is not None:
        check_int("max_scratch_bytes", call.max_scratch_bytes, 0)
    if call.max_scratch_bytes is None or call.max_scratch_bytes > MAX_VALUES:  # or else every chunk is small enough
        _check_value_count(tokens * top_k_of(routing), max(hidden, intermediate))
        if experts.shared is not None:
            _check_value_count(tokens, experts.shared.intermediate_size)
    if (call.batch_invariant or call.max_scratch_bytes is not None) and has_lora(experts):
        raise NotImplementedError("batch_invariant and max_scratch_bytes are not built for experts with LoRA")
    if experts.activation_table is not None and has_lora(experts):
        raise NotImplementedError("activation_table is not built for experts with LoRA")
    _check_options(call, device)


def check_matmul(call: MatmulCall) -> None:
    experts, outputs, width = call.weight.shape
    if experts > MAX_EXPERTS:
        raise bad_value("weight", f"at most {MAX_EXPERTS} experts", experts)
    device = _check_input(call, call.weight, width)
    rows, routes = call.x.shape[0], call.routes
    if (routes is None) == (call.ends is None):
        raise bad_value("routes and ends", "exactly one of them", "neither" if routes is None else "both")
    shape: tuple[int, ...] = (rows,)
    if routes is None:
        check_tensor("ends", call.ends, (experts,), (torch.int32,), device)
        _check_route_count("x", rows)
    else:
        if isinstance(routes, Plan):
            _check_plan_record(routes, experts, device)
        else:
            _check_ids("routes", routes, "T", device)
        tokens, top_k = shape = (routes.rows if isinstance(routes, Plan) else routes).shape
        if rows != tokens and rows != tokens * top_k:
            raise bad_value("x", f"a row per token ({tokens}) or per route ({tokens * top_k})", f"{rows} rows")
        rows = tokens * top_k
    _check_value_count(rows, max(outputs, width))
    if call.route_weights is not None:
        check_type("route_weights", call.route_weights, torch.Tensor)
        flat = call.route_weights.ndim == 1
        check_tensor("route_weights", call.route_weights, result_shape(call)[:1] if flat else shape, FLOATS, device)
    _check_options(call, device)
    if call.out is not None and not call.out.is_contiguous():
        raise bad_value("out", "a contiguous tensor", f"strides {call.out.stride()}")


def check_sorted_rows(x: torch.Tensor, experts: Experts, ends: torch.Tensor, weights: torch.Tensor | None) -> None:
    """What a routing is made from. The layer's own check follows."""
    check_type("experts", experts, Experts)
    if experts.shared is not None:
        raise bad_value("experts.shared", "None, as a row is a route and not a token", "a shared expert")
    device = experts.down.data.device
    check_tensor("x", x, ("R", experts.hidden_size), INPUTS, device)
    _check_route_count("x", x.shape[0])
    check_tensor("ends", ends, (experts.num_experts,), (torch.int32,), device)
    if weights is not None:
        check_tensor("route_weights", weights, x.shape[:1], FLOATS, device)


def check_route(call: RouteCall) -> None:
    _check_gating(call.gating, "T", "E", None)
    check_type("batch_invariant", call.batch_invariant, bool)
    check_choice("backend", call.backend, BACKENDS)


def check_logits(call: LogitsCall) -> None:
    check_tensor("x", call.x, ("T", "H"), FLOATS)
    if not 1 <= call.x.shape[1] <= MAX_SIDE:
        raise bad_value("x", f"rows of 1 to {MAX_SIDE} values", call.x.shape[1])
    _check_route_count("x", call.x.shape[0])
    _check_projection(call.projection, "", "E", call.x.shape[1], call.x.device)
    check_type("batch_invariant", call.batch_invariant, bool)
    check_choice("backend", call.backend, BACKENDS)


def check_plan(call: PlanCall) -> None:
    _check_ids("expert_ids", call.expert_ids, "T", None)
    check_int("num_experts", call.num_experts, 1, MAX_EXPERTS)
    check_choice("backend", call.backend, BACKENDS)
    check_placement(call.placement, call.num_experts, call.expert_ids.device)


def check_no_tangents(call: Call) -> None:
    """Kernels would drop them, which reads as a derivative of zero."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs(call)):
        raise NotImplementedError("Forward-mode derivatives are not built, and an argument has a tangent")


def check_overlap(call: LayerCall | MatmulCall) -> None:
    """Kernels read their inputs while they write, so what is written must lie apart. This needs real addresses."""
    others = inputs(call)
    for name, written in (("status", call.status), ("out", call.out)):
        if written is None or written.numel() == 0:
            continue
        if not written.is_contiguous() and _overlaps_itself(written):
            raise bad_value(name, "elements that do not share memory", f"strides {written.stride()}")
        storage = written.untyped_storage().data_ptr()
        for other in others:
            if other.untyped_storage().data_ptr() == storage and _overlap(written, other):
                raise bad_value(name, "memory of its own", f"an overlap with an argument of shape {list(other.shape)}")
        others.append(written)


def _overlaps_itself(matrix: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(matrix.stride(), matrix.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Exact for runs of rows or of columns of one buffer. For other interleavings it errs towards True."""
    if first.data_ptr() > second.data_ptr():
        first, second = second, first
    gap = second.data_ptr() - first.data_ptr()
    if second.numel() == 0 or gap >= _extent(first):
        return False
    if first.ndim == second.ndim == 2:
        pitch = first.stride(0) * first.itemsize
        if pitch and pitch == second.stride(0) * second.itemsize:
            return not _extent(first[0]) <= gap % pitch <= pitch - _extent(second[0])
    return True


def _extent(tensor: torch.Tensor) -> int:
    return (last_offset(tensor.shape, tensor.stride()) + 1) * tensor.itemsize if tensor.numel() else 0


def _check_input(call: LayerCall | MatmulCall, weight: Weight, width: int) -> torch.device:
    x, device = call.x, weight.data.device
    check_tensor("x", x, ("T", width), INPUTS, device)
    if x.dtype == FP8:
        check_tensor("x_scale", call.x_scale, (x.shape[0], -(-width // BLOCK[1])), (torch.float32,), device)
    elif call.x_scale is not None:
        raise bad_value("x_scale", f"None, as x is {x.dtype} and not FP8", "a tensor")
    _check_input_dtype(x, weight, "")
    return device


def _check_input_dtype(x: torch.Tensor, weight: Weight, whose: str) -> None:
    if not weight.is_quantized and x.dtype != weight.data.dtype and x.dtype != FP8:
        raise bad_type("x", f"dtype {weight.data.dtype}, as the {whose}weights have", x.dtype)


def _check_options(call: LayerCall | MatmulCall, device: torch.device) -> None:
    check_choice("precision", call.precision, PRECISIONS)
    check_choice("backend", call.backend, BACKENDS)
    if call.out_dtype is not None:
        check_choice("out_dtype", call.out_dtype, FLOATS)
    if call.out is not None:
        dtypes = FLOATS if call.out_dtype is None else (call.out_dtype,)
        check_tensor("out", call.out, result_shape(call), dtypes, device)
    if call.status is not None:
        check_type("status", call.status, torch.Tensor)
        check_tensor("status", call.status, (1,) if call.status.ndim else (), (torch.int32,), device)


def _check_projection(
    weights: RouterWeights, prefix: str, experts: int | str, hidden: int, device: torch.device
) -> None:
    weight, bias, shared_gate = weights
    if weight is not None or shared_gate is None or prefix:  # only a part of a block takes the gate alone
        check_tensor(f"{prefix}weight", weight, (experts, hidden), FLOATS, device)
        assert weight is not None
        if not 1 <= weight.shape[0] <= MAX_EXPERTS:
            raise bad_value(f"{prefix}weight", f"1 to {MAX_EXPERTS} experts", weight.shape[0])
        if bias is not None:
            check_tensor(f"{prefix}bias", bias, weight.shape[:1], FLOATS, device)
    if shared_gate is not None:
        check_tensor("shared_gate", shared_gate, (hidden,), FLOATS, device)


def _check_gating(gating: Gating, tokens: int | str, experts: int | str, device: torch.device | None) -> None:
    logits, router, choice_bias, expert_ids, expert_scale, projection = gating
    if projection is None:
        check_tensor("logits", logits, (tokens, experts), FLOATS, device)
    check_type("router", router, Router)
    tokens, experts = logits.shape[0], logits.shape[1] if projection is None else int(experts)
    if not 1 <= experts <= MAX_EXPERTS:
        raise bad_value("logits", f"1 to {MAX_EXPERTS} experts", experts)
    if experts % router.num_groups:
        raise bad_value("router.num_groups", f"a divisor of the {experts} experts", router.num_groups)
    group_size = experts // router.num_groups
    if router.num_groups > 1 and group_size == 1 and router.group_score == "top2":
        raise bad_value("router.group_score", "'max' for groups of one expert", "'top2'")
    if router.top_k > router.top_groups * group_size:
        raise bad_value("router.top_k", f"at most the {router.top_groups * group_size} experts on offer", router.top_k)
    _check_route_count("logits", tokens * router.top_k)
    if choice_bias is not None:
        check_tensor("choice_bias", choice_bias, (experts,), FLOATS, logits.device)
    if expert_ids is not None:
        check_tensor("expert_ids", expert_ids, (tokens, router.top_k), IDS, logits.device)
    if expert_scale is not None:
        check_tensor("expert_scale", expert_scale, (experts,), FLOATS, logits.device)


def _check_ids(name: str, ids: torch.Tensor, tokens: int | str, device: torch.device | None) -> None:
    check_tensor(name, ids, (tokens, "K"), IDS, device)
    tokens, top_k = ids.shape
    if not 1 <= top_k <= MAX_EXPERTS:
        raise bad_value(name, f"1 to {MAX_EXPERTS} experts per token", top_k)
    _check_route_count(name, tokens * top_k)


def _check_route_count(name: str, routes: int) -> None:
    if routes > MAX_ROUTES:
        raise bad_value(name, f"at most {MAX_ROUTES} routes", routes)


def _check_value_count(routes: int, width: int) -> None:
    if routes * width > MAX_VALUES:
        raise bad_value("x", f"at most {MAX_VALUES // width} routes, for rows of {width} values", routes)


def _check_plan_record(plan: Plan, experts: int, device: torch.device) -> None:
    check_tensor("routes.rows", plan.rows, ("T", "K"), (torch.int32,), device)
    _check_route_count("routes", plan.rows.numel())
    check_tensor("routes.routes", plan.routes, (plan.rows.numel(),), (torch.int32,), device)
    check_tensor("routes.offsets", plan.offsets, ("E + 1",), (torch.int32,), device)
    if plan.offsets.shape[0] != experts + 1:
        raise bad_value("routes", f"a plan for the weight's {experts} experts", f"one for {plan.offsets.shape[0] - 1}")
    if not (plan.rows.is_contiguous() and plan.routes.is_contiguous() and plan.offsets.is_contiguous()):
        raise bad_value("routes", "a plan of contiguous tensors", "a strided view")
