"""The router's product, and the shared expert's gate.

A logit is the sum of a few shares of the hidden dimension, which the weight's shape alone decides. For few tokens each
share has programs of its own, so that the whole GPU reads the weight, and whoever reads the logits adds the shares.
For many, one program adds them, in the same order.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...routing import RouterWeights
from .launch import launch
from .padding import log2
from .pdl import await_previous, chained, release_next
from .strided import Strided, address, strided


@dataclass(frozen=True)
class RouterTile:
    experts: int
    tokens: int
    depth: int  # of a step
    stages: int


# By the most tokens that each takes. The narrow ones have all of a share's loads in flight at once.
TILES = {32: RouterTile(16, 16, 128, 8), 128: RouterTile(32, 32, 128, 6), 1024: RouterTile(64, 64, 64, 5)}
_WIDE_TILE = RouterTile(64, 128, 64, 4)  # with mma.sync, or with several terms, its sums would spill
_MOST_SPLIT = max(TILES)  # tokens
_MOST_SUMS, _MOST_SHARES, _LEAST_DEPTH = 2048, 16, 256  # of a token, which one warp has to add up; and of a share
_GATE_TOKENS, _GATE_DEPTH = tl.constexpr(4), tl.constexpr(2048)
_BLOCK = 1024


@triton.jit
def _as_bf16_terms(values: tl.tensor) -> tl.tuple:
    """Largest first. They add up to the values exactly."""
    if values.dtype.is_bf16():
        return (values,)
    else:
        terms: tl.tuple = ()
        rest = values.to(tl.float32)
        for i in tl.static_range(2 if values.dtype.is_fp16() else 3):
            terms += (rest.to(tl.bfloat16),)
            rest -= terms[i].to(tl.float32)
        return terms


@triton.jit
def _add_product(weights: tl.tensor, rows: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Of wider or unlike operands, only products of terms that lie below fp32's last bit are left out."""
    if weights.dtype == rows.dtype and not rows.dtype.is_fp32():
        sums = tl.dot(weights, rows, sums)
    else:
        left, right = _as_bf16_terms(weights), _as_bf16_terms(rows)
        product = tl.zeros_like(sums)
        for i in tl.static_range(len(left) - 1, -1, -1):
            for j in tl.static_range(len(right) - 1, -1, -1):
                if i + j < 3:
                    product = tl.dot(left[i], right[j], product)
        sums += product
    return sums


@triton.jit
def _multiply_tile(
    program: tl.tensor,
    x: Strided,
    weight: Strided,
    bias: Strided | None,
    out: tl.tensor,
    T: tl.tensor,
    E: tl.constexpr,
    H: tl.constexpr,
    DEPTH: tl.constexpr,
    APART: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`out` is [T, APART, E], where APART is the number of shares, or else 1."""
    COLUMNS: tl.constexpr = (E + TILE.experts - 1) // TILE.experts
    SHARES: tl.constexpr = (H + DEPTH - 1) // DEPTH
    STEPS: tl.constexpr = DEPTH // TILE.depth
    expert = program % COLUMNS * TILE.experts + tl.arange(0, TILE.experts)[:, None]
    share = program // COLUMNS % APART
    token = program // (COLUMNS * APART) * TILE.tokens + tl.arange(0, TILE.tokens)[None, :]
    total = tl.zeros([expert.shape[0], token.shape[1]], tl.float32)
    sums = tl.zeros_like(total)
    if bias is not None:
        total += tl.load(address(bias, share, expert), (expert < E) & (share == 0), 0.0).to(tl.float32)
    for step in range(SHARES // APART * STEPS):
        k = share * DEPTH + step * TILE.depth + tl.arange(0, TILE.depth)
        inside = (k < H) | (H % DEPTH == 0)
        weights = tl.load(address(weight, expert, k[None, :]), (expert < E) & inside[None, :], 0.0)
        sums = _add_product(weights, tl.load(address(x, token, k[:, None]), (token < T) & inside[:, None], 0.0), sums)
        if APART < SHARES and step % STEPS == STEPS - 1:
            total, sums = total + sums, tl.zeros_like(sums)
    if APART == SHARES:
        total += sums
    tl.store(out + (token.to(tl.int64) * APART + share) * E + expert, total, (expert < E) & (token < T))


@triton.jit
def _gate_tokens(program: tl.tensor, x: Strided, gate: Strided, out: tl.tensor, T: tl.tensor, H: tl.constexpr) -> None:
    """Neighbours are added pairwise, so that the order does not depend on how the threads share a row."""
    token = program * _GATE_TOKENS + tl.arange(0, _GATE_TOKENS)[:, None]
    sums = tl.zeros([_GATE_TOKENS, _GATE_DEPTH], tl.float32)
    for first in range(0, H, _GATE_DEPTH):
        k = first + tl.arange(0, _GATE_DEPTH)[None, :]
        rows = tl.load(address(x, token, k), (token < T) & (k < H), 0.0).to(tl.float32)
        sums += rows * tl.load(address(gate, program, k), k < H, 0.0).to(tl.float32)
    for _ in tl.static_range(log2(_GATE_DEPTH)):
        sums = tl.sum(sums.reshape(_GATE_TOKENS, sums.shape[1] // 2, 2), 2)
    tl.store(out + token, tl.sigmoid(sums), token < T)


@triton.jit(do_not_specialize=["T"])
def multiply_router(
    x: Strided,
    weight: Strided | None,
    bias: Strided | None,
    shared_gate: Strided | None,
    logits: tl.tensor | None,
    shared_scale: tl.tensor | None,
    T: tl.tensor,
    E: tl.constexpr,
    H: tl.constexpr,
    DEPTH: tl.constexpr,
    APART: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Nothing is read ahead of the wait: the kernel before may be the one that writes the weight."""
    release_next(PDL)
    await_previous(PDL)
    program = tl.program_id(0)
    if shared_gate is not None:
        if program < tl.cdiv(T, _GATE_TOKENS):
            _gate_tokens(program, x, shared_gate, shared_scale, T, H)
            return
        program -= tl.cdiv(T, _GATE_TOKENS)
    if weight is not None:
        _multiply_tile(program, x, weight, bias, logits, T, E, H, DEPTH, APART, TILE)


@triton.jit(do_not_specialize=["T"])
def add_shares(
    shares: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    E: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_previous(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shares += at // E * (SHARES * E) + at % E
    total = tl.load(shares, at < T * E, 0.0)
    for share in tl.static_range(1, SHARES):
        total += tl.load(shares + share * E, at < T * E, 0.0)
    tl.store(out + at, total, at < T * E)


def _share_depth(experts: int, hidden: int) -> int:
    shares = min(_MOST_SUMS // experts, _MOST_SHARES)
    return max(-(-hidden // (128 * shares)) * 128, _LEAST_DEPTH)


def _tile(x: torch.Tensor, weight: torch.Tensor, batch_invariant: bool, gpu: Gpu | None) -> RouterTile:
    """Tiles differ in their instructions, and nothing promises that two kinds of those round alike."""
    tokens, is_one_term = _MOST_SPLIT if batch_invariant else x.shape[0], x.dtype == weight.dtype and x.itemsize == 2
    widest = _WIDE_TILE if is_one_term and (gpu is None or gpu.capability in (90, 100)) else TILES[_MOST_SPLIT]
    tile = next((tile for most, tile in TILES.items() if tokens <= most), widest)
    if x.itemsize == 4:  # each term takes registers
        tile = replace(tile, tokens=min(tile.tokens, 32), depth=32)
    elif not is_one_term:
        tile = replace(tile, depth=tile.depth // 2)
    stage_bytes = tile.depth * (tile.experts * weight.itemsize + tile.tokens * x.itemsize)
    return tile if gpu is None else replace(tile, stages=min(tile.stages, gpu.shared_bytes // stage_bytes))


def project(
    x: torch.Tensor, weights: RouterWeights, batch_invariant: bool, gpu: Gpu | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The logits' shares [T, S, E], and the shared expert's scale [T]: each in fp32, if its weight is given."""
    (tokens, hidden), pdl = x.shape, chained(gpu)
    programs, shares, scale, tile, sizes = 0, None, None, None, (0, hidden, 0, 0)
    if weights.weight is not None:
        experts, tile = weights.weight.shape[0], _tile(x, weights.weight, batch_invariant, gpu)
        depth = _share_depth(experts, hidden)
        apart = -(-hidden // depth) if tokens <= _MOST_SPLIT else 1
        shares, sizes = x.new_empty((tokens, apart, experts), dtype=torch.float32), (experts, hidden, depth, apart)
        programs = -(-experts // tile.experts) * apart * -(-tokens // tile.tokens)
    if weights.shared_gate is not None:
        scale = x.new_empty(tokens, dtype=torch.float32)
        programs += -(-tokens // _GATE_TOKENS.value)
    launch(
        multiply_router,
        programs,
        *(None if each is None else strided(each) for each in (x, *weights)),
        *(shares, scale, tokens, *sizes, tile, pdl),
        num_warps=4,
        maxnreg=255,  # with no stated budget, ptxas spills to fit one more program
        num_stages=1 if tile is None else tile.stages,
        enable_fp_fusion=False,  # which products it fuses may differ from one variant to the next
        launch_pdl=pdl,
    )
    return shares, scale


def logits(x: torch.Tensor, weights: RouterWeights, batch_invariant: bool, gpu: Gpu | None) -> torch.Tensor:
    """The one result of `project`, with its shares added."""
    shares, scale = project(x, weights, batch_invariant, gpu)
    if shares is None:
        assert scale is not None
        return scale
    (tokens, count, experts), pdl = shares.shape, chained(gpu)
    if count == 1:
        return shares.as_strided((tokens, experts), (experts, 1))
    out = shares.new_empty((tokens, experts))
    args = shares, out, tokens, experts, count, _BLOCK, pdl
    launch(add_shares, -(-out.numel() // _BLOCK), *args, num_warps=4, launch_pdl=pdl)
    return out


def projection_bytes(tokens: int, experts: int, hidden: int) -> int:
    """At least what `project` allocates. It does not fall as the tokens grow."""
    shares = -(-hidden // _share_depth(experts, hidden))
    return 4 * (max(min(tokens, _MOST_SPLIT) * shares, tokens) * experts + tokens) + 2 * 512
