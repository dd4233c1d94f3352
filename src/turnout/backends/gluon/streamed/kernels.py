"""The two projections for a few tokens. A program makes 16 outputs, and its warps share out the inputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.activations import activate, activate_ungated
from ...common.pdl import await_previous, pass_on, release_next
from ...common.strided import Strided
from ..fragments import ITEM_K, STRIP, along, item_numbers, operand_layout, per_item, sums_layout
from ..operands import FlatMatrix, as_factor, load_bias, load_row_terms
from .active_experts import ActiveExperts, expert_of, row_of
from .mainloop import TOKENS, add_up, load_inputs, multiply, totals_layout


@gluon.jit(do_not_specialize=["T", "table", "shared_table", "scale_row_stride", "scale_block_stride"])
def streamed_up(
    x: gl.tensor,
    x_stride: gl.tensor,
    x_scale: gl.tensor,
    scale_row_stride: gl.tensor,
    scale_block_stride: gl.tensor,
    gate: FlatMatrix,
    up: FlatMatrix,
    active: ActiveExperts,
    between: gl.tensor,
    factors: gl.tensor,
    table: gl.tensor,
    T: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    CODEC: gl.constexpr,
    LAYER: gl.constexpr,
    PDL: gl.constexpr,
    shared_gate: FlatMatrix,
    shared_up: FlatMatrix,
    shared_between: gl.tensor,
    shared_table: gl.tensor,
    SHARED_LOAD: gl.constexpr,
    SHARED_DECODE: gl.constexpr,
    SHARED_ROW_FACTOR: gl.constexpr,
    SHARED_CODEC: gl.constexpr,
    SHARED: gl.constexpr,
) -> None:
    """The shared expert's programs come first. They need no routing, so they leave the wait to the others."""
    program = gl.program_id(0)
    if SHARED is not None:
        if program < SHARED.intermediate // STRIP:
            release_next(PDL)
            _write_rows(
                *(x, x_stride, x_scale, scale_row_stride, scale_block_stride, T, (1 << T) - 1),
                *(program * STRIP, _outputs_from(program * STRIP)),
                *(shared_gate, shared_up, None, shared_between, None, shared_table),
                *(SHARED_LOAD, SHARED_DECODE, SHARED_ROW_FACTOR, SHARED_CODEC, SHARED),
            )
            return
        program -= SHARED.intermediate // STRIP
    STRIPS: gl.constexpr = LAYER.intermediate // STRIP
    first_output = program % STRIPS * STRIP
    strip = first_output, _outputs_from(first_output)
    if gl.program_id(0) == gl.num_programs(0) - 1:  # down starts once all have released it, so one pays for the fence
        pass_on(PDL)  # down reads the list of experts early
        return
    release_next(PDL)
    await_previous(PDL)
    entry = gl.load(active.entries + 1 + program // STRIPS)
    if entry == 0:
        return
    _write_rows(
        *(x, x_stride, x_scale, scale_row_stride, scale_block_stride, T, entry),
        *strip,
        *(gate, up, active, between, factors, table),
        *(LOAD, DECODE, ROW_FACTOR, CODEC, LAYER),
    )


@gluon.jit
def _outputs_from(first: gl.tensor) -> gl.tensor:
    return first + gl.arange(0, STRIP, gl.SliceLayout(1, gl.SliceLayout(0, totals_layout(gl.num_warps()))))[:, None]


@gluon.jit
def _write_rows(
    x: gl.tensor,
    x_stride: gl.tensor,
    x_scale: gl.tensor,
    scale_row_stride: gl.tensor,
    scale_block_stride: gl.tensor,
    T: gl.tensor,
    entry: gl.tensor,
    first_output: gl.tensor,
    output: gl.tensor,
    gate: FlatMatrix,
    up: FlatMatrix,
    active: ActiveExperts,
    between: gl.tensor,
    factors: gl.tensor,
    table: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    CODEC: gl.constexpr,
    LAYER: gl.constexpr,
) -> None:
    """A strip of one expert's intermediate rows, and the route weight that goes with each."""
    ITEMS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = sums_layout(ITEMS)
    INPUTS: gl.constexpr = operand_layout(1, ITEMS, CODEC.k_width)
    RESULT: gl.constexpr = gl.SliceLayout(0, totals_layout(ITEMS))
    BLOCKS: gl.constexpr = (LAYER.hidden + ITEM_K - 1) // ITEM_K
    token = gl.arange(0, TOKENS, gl.SliceLayout(0, RESULT))[None, :]
    item = item_numbers()
    expert = expert_of(entry)
    strip = expert + 0 * item, first_output + 0 * item
    up_weights = LOAD(up, *strip, item, item < BLOCKS, LAYER.hidden, CODEC)
    if LAYER.gated:
        gate_weights = LOAD(gate, *strip, item, item < BLOCKS, LAYER.hidden, CODEC)
    up_terms = load_row_terms(up, expert, output, LAYER.hidden, ROW_FACTOR, CODEC)
    if LAYER.gated:
        gate_terms = load_row_terms(gate, expert, output, LAYER.hidden, ROW_FACTOR, CODEC)
    row, chose = row_of(entry, token)
    if factors is not None and first_output == 0:
        gl.store(factors + row, _route_weight(active, expert, token, chose, LAYER.top_k), chose)

    gate_sums = gl.zeros([ITEMS, STRIP, TOKENS], gl.float32, SUMS)
    up_sums = gl.zeros_like(gate_sums)
    for first in range(0, BLOCKS, ITEMS):
        block, following = first + item, first + ITEMS + item
        column = along(TOKENS, 2, INPUTS)
        present = per_item(block < BLOCKS, INPUTS) & ((entry >> column & 1) != 0)
        inputs = load_inputs(x + column.to(gl.int64) * x_stride, present, block, LAYER.hidden)
        scale = 1.0
        if x_scale is not None:
            at = along(TOKENS, 2, SUMS) * scale_row_stride + per_item(block, SUMS) * scale_block_stride
            scale = gl.load(x_scale + at, per_item(block < BLOCKS, SUMS) & (along(TOKENS, 2, SUMS) < T), 0.0)
        up_sums += multiply(up_weights, inputs, DECODE, CODEC) * scale
        up_weights = LOAD(up, *strip, following, following < BLOCKS, LAYER.hidden, CODEC)
        if LAYER.gated:
            gate_sums += multiply(gate_weights, inputs, DECODE, CODEC) * scale
            gate_weights = LOAD(gate, *strip, following, following < BLOCKS, LAYER.hidden, CODEC)

    result = _project(up_sums, up_terms, CODEC)
    if LAYER.gated:
        result = activate(_project(gate_sums, gate_terms, CODEC), result, gl.constexpr(LAYER.activation), table, expert)
    else:
        result = activate_ungated(result, gl.constexpr(LAYER.activation))
    gl.store(between + row * LAYER.intermediate + output, result, chose)


@gluon.jit
def _project(sums: gl.tensor, terms: gl.tuple, CODEC: gl.constexpr) -> gl.tensor:
    return add_up(sums) * as_factor(terms[0], CODEC) + terms[1].to(gl.float32)


@gluon.jit
def _route_weight(
    active: ActiveExperts, expert: gl.tensor, token: gl.tensor, chose: gl.tensor, TOP_K: gl.constexpr
) -> gl.tensor:
    """A sum, since given ids may name an expert twice."""
    weight = gl.zeros_like(token).to(gl.float32)
    for slot in gl.static_range(TOP_K):
        mine = gl.load(active.bins + token * TOP_K + slot, chose, -1) == expert
        weight += gl.where(mine, gl.load(active.weights + token * TOP_K + slot, chose, 0.0).to(gl.float32), 0.0)
    return weight


@gluon.jit(do_not_specialize=["T", "status"])
def streamed_down(
    between: gl.tensor,
    factors: gl.tensor,
    down: FlatMatrix,
    active: ActiveExperts,
    addend: gl.tensor,
    status: gl.tensor,
    out: gl.tensor,
    out_strides: gl.tuple,
    T: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    CODEC: gl.constexpr,
    LAYER: gl.constexpr,
    PDL: gl.constexpr,
    shared_between: gl.tensor,
    shared_scale: Strided,
    shared_down: FlatMatrix,
    SHARED_LOAD: gl.constexpr,
    SHARED_DECODE: gl.constexpr,
    SHARED_ROW_FACTOR: gl.constexpr,
    SHARED_CODEC: gl.constexpr,
    SHARED: gl.constexpr,
) -> None:
    """Runs along the inputs of every active expert as if they were one matrix, so nothing is left to combine."""
    ITEMS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = sums_layout(ITEMS)
    INPUTS: gl.constexpr = operand_layout(1, ITEMS, CODEC.k_width)
    RESULT: gl.constexpr = gl.SliceLayout(0, totals_layout(ITEMS))
    first_output = gl.program_id(0) * STRIP
    output = _outputs_from(first_output)
    token = gl.arange(0, TOKENS, gl.SliceLayout(0, RESULT))[None, :]
    experts = gl.load(active.entries)
    if SHARED is not None:
        shared_sums, shared_weights, shared_terms = _begin_shared(
            *(shared_between, shared_scale, shared_down, first_output, T),
            *(SHARED_LOAD, SHARED_DECODE, SHARED_ROW_FACTOR, SHARED_CODEC, SHARED, PDL),
        )
    entry, following = _load_entries(active, 0, experts, LAYER), _load_entries(active, ITEMS, experts, LAYER)
    weights = _load_items(down, entry, 0, first_output, LOAD, CODEC, LAYER)
    extra = _extras(down, active, addend, status, output, token, T, LAYER)  # the loop has no register for it
    if SHARED is not None and shared_down.bias is not None:
        bias = load_bias(shared_down, gl.to_tensor(0), output, True).to(gl.float32)
        extra += bias * _shared_weight(shared_scale if SHARED.weigh_bias else None, token, T)
    parked = gl.allocate_shared_memory(gl.float32, extra.shape, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), extra)

    await_previous(PDL)
    sums = gl.zeros([ITEMS, STRIP, TOKENS], gl.float32, SUMS)
    if SHARED is not None:
        LAST: gl.constexpr = (SHARED.intermediate - 1) // (ITEM_K * ITEMS) * ITEMS
        shared_sums += _shared_turn(shared_weights, shared_between, LAST, T, SHARED_DECODE, SHARED_CODEC, SHARED)
        sums = shared_sums * (shared_terms[0] * as_factor(shared_terms[1], SHARED_CODEC))
    for first in range(0, experts * LAYER.runs, ITEMS):  # no load needs another of its turn, so a turn waits once
        block, inputs = _slots_and_blocks(first, LAYER)[1], ()
        row, chose = row_of(per_item(entry, INPUTS), along(TOKENS, 2, INPUTS))
        for i in gl.static_range(gl.constexpr(LAYER.run)):
            present = chose & per_item(_exists(block, i, LAYER), INPUTS)
            inputs += (load_inputs(between + row * LAYER.intermediate, present, block + i, LAYER.intermediate),)
        row, chose = row_of(per_item(entry, SUMS), along(TOKENS, 2, SUMS))
        factor = gl.load(factors + row, chose, 0.0)
        row_factor = 1.0
        if CODEC.row_factors:
            rows = first_output + along(STRIP, 1, SUMS)
            row_factor = ROW_FACTOR(down, expert_of(per_item(entry, SUMS)), rows, LAYER.intermediate, CODEC)
        entry, following = following, _load_entries(active, first + 2 * ITEMS, experts, LAYER)
        product = multiply(weights[0], inputs[0], DECODE, CODEC)
        for i in gl.static_range(1, gl.constexpr(LAYER.run)):
            product += multiply(weights[i], inputs[i], DECODE, CODEC)
        sums += gl.where(chose, product * (factor * as_factor(row_factor, CODEC)), 0.0)
        weights = _load_items(down, entry, first + ITEMS, first_output, LOAD, CODEC, LAYER)
    target = out + token.to(gl.int64) * out_strides[0] + output.to(gl.int64) * out_strides[1]
    gl.store(target, add_up(sums) + parked.load(RESULT), token < T)


@gluon.jit
def _begin_shared(
    between: gl.tensor,
    scale: Strided,
    down: FlatMatrix,
    first_output: gl.tensor,
    T: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    CODEC: gl.constexpr,
    LAYER: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tuple:
    """All the shared expert's turns but its last: their sums, the last one's weights, and what multiplies the sums.

    The routed experts' first turn is loaded next. Registers would not hold it throughout.
    """
    ITEMS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = sums_layout(ITEMS)
    BLOCKS: gl.constexpr = (LAYER.intermediate + ITEM_K - 1) // ITEM_K
    item = item_numbers()
    strip = 0 * item, first_output + 0 * item
    weights = LOAD(down, *strip, item, item < BLOCKS, LAYER.intermediate, CODEC)
    sums = gl.zeros([ITEMS, STRIP, TOKENS], gl.float32, SUMS)
    if BLOCKS > ITEMS:
        await_previous(PDL)
        for first in range(ITEMS, BLOCKS, ITEMS):
            sums += _shared_turn(weights, between, first - ITEMS, T, DECODE, CODEC, LAYER)
            weights = LOAD(down, *strip, first + item, first + item < BLOCKS, LAYER.intermediate, CODEC)
    row_factor = 1.0
    if CODEC.row_factors:
        row_factor = ROW_FACTOR(down, gl.to_tensor(0), first_output + along(STRIP, 1, SUMS), LAYER.intermediate, CODEC)
    weight = _shared_weight(scale, along(TOKENS, 2, SUMS), T)
    return sums, weights, (weight, row_factor)


@gluon.jit
def _shared_turn(
    weights: gl.tuple,
    between: gl.tensor,
    first: gl.tensor,
    T: gl.tensor,
    DECODE: gl.constexpr,
    CODEC: gl.constexpr,
    LAYER: gl.constexpr,
) -> gl.tensor:
    INPUTS: gl.constexpr = operand_layout(1, gl.num_warps(), CODEC.k_width)
    block, token = first + item_numbers(), along(TOKENS, 2, INPUTS)
    present = per_item(block * ITEM_K < LAYER.intermediate, INPUTS) & (token < T)
    inputs = load_inputs(between + token * LAYER.intermediate, present, block, LAYER.intermediate)
    return multiply(weights, inputs, DECODE, CODEC)


@gluon.jit
def _shared_weight(scale: Strided, token: gl.tensor, T: gl.tensor) -> gl.tensor:
    weight = 1.0
    if scale is not None:
        weight = gl.load(scale.data + token.to(gl.int64) * scale.column_stride, token < T, 0.0).to(gl.float32)
    return weight


@gluon.jit
def _load_entries(active: ActiveExperts, first: gl.tensor, experts: gl.tensor, LAYER: gl.constexpr) -> gl.tensor:
    slot = _slots_and_blocks(first, LAYER)[0]
    return gl.load(active.entries + 1 + slot, slot < experts, 0)


@gluon.jit
def _slots_and_blocks(first: gl.tensor, LAYER: gl.constexpr) -> gl.tuple:
    """Of a turn's runs: the place of each one's expert in the list, and its first block of that expert's inputs."""
    run = (first + item_numbers()).to(gl.uint32)
    return (run // LAYER.runs).to(gl.int32), (run % LAYER.runs).to(gl.int32) * LAYER.run


@gluon.jit
def _exists(block: gl.tensor, I: gl.constexpr, LAYER: gl.constexpr) -> gl.tensor:
    """Whether the run from `block` has an I-th block. Only an expert's last run can be short."""
    ALWAYS: gl.constexpr = ((LAYER.runs - 1) * LAYER.run + I) * ITEM_K < LAYER.intermediate
    return ((block + I) * ITEM_K < LAYER.intermediate) | ALWAYS


@gluon.jit
def _load_items(
    down: FlatMatrix,
    entry: gl.tensor,
    first: gl.tensor,
    first_output: gl.tensor,
    LOAD: gl.constexpr,
    CODEC: gl.constexpr,
    LAYER: gl.constexpr,
) -> gl.tuple:
    block, items = _slots_and_blocks(first, LAYER)[1], ()
    for i in gl.static_range(gl.constexpr(LAYER.run)):
        live = (entry != 0) & _exists(block, i, LAYER)
        items += (LOAD(down, expert_of(entry), first_output + 0 * block, block + i, live, LAYER.intermediate, CODEC),)
    return items


@gluon.jit
def _extras(
    down: FlatMatrix,
    active: ActiveExperts,
    addend: gl.tensor,
    status: gl.tensor,
    output: gl.tensor,
    token: gl.tensor,
    T: gl.tensor,
    LAYER: gl.constexpr,
) -> gl.tensor:
    """What is added to the products: biases, the addend, and strict mode's NaN."""
    extra = gl.zeros_like(output + token).to(gl.float32)
    if down.bias is not None or status is not None:
        for slot in gl.static_range(gl.constexpr(LAYER.top_k)):
            expert = gl.load(active.bins + token * LAYER.top_k + slot, token < T, LAYER.experts)
            if down.bias is not None:
                bias = load_bias(down, expert, output, expert < LAYER.experts).to(gl.float32)
                if LAYER.weigh_bias:
                    bias *= gl.load(active.weights + token * LAYER.top_k + slot, expert < LAYER.experts, 0.0)
                extra += bias
            if status is not None:
                gl.store(status + 0 * token, 1, expert > LAYER.experts)
                extra = gl.where(expert > LAYER.experts, float("nan"), extra)
    if addend is not None:
        extra += gl.load(addend + token * LAYER.hidden + output, token < T, 0.0).to(gl.float32)
    return extra
