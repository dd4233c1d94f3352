"""From a block's tensors, under whichever names and in whichever format, to `Weight`s with contiguous rows."""

from typing import NamedTuple

import torch

from ..formats import dense, fp8_block
from ..weights import Weight
from .architectures import Architecture
from .block import Block

_GATE, _UP, _DOWN = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
_STACKED_GATE_UP = ("experts.gate_up_proj", "experts.gate_up_proj_blocks", "input_linear.weight")
_STACKED_DOWN = ("experts.down_proj", "experts.down_proj_blocks", "output_linear.weight")


class Projections(NamedTuple):
    gate_up: Weight | tuple[Weight, Weight]
    down: Weight


def read_routed(block: Block, architecture: Architecture, num_experts: int) -> Projections:
    if architecture.interleaved or block.find(*_STACKED_GATE_UP, *_STACKED_DOWN):
        gate_up, down = block.require(*_STACKED_GATE_UP), block.require(*_STACKED_DOWN)
        return Projections(_read_stacked(block, architecture, gate_up), _read_stacked(block, architecture, down))
    return _read_modules(block, architecture, [f"experts.{expert}" for expert in range(num_experts)])


def read_shared(block: Block, architecture: Architecture) -> Projections:
    return _read_modules(block, architecture, ["shared_expert" if architecture.shared_gate else "shared_experts"])


def _read_stacked(block: Block, architecture: Architecture, name: str) -> Weight:
    stem = name.removesuffix("_blocks")
    scale, bias = block.find(f"{stem}_scale_inv", f"{stem}_scales"), block.find(f"{stem}_bias")
    if architecture.interleaved:
        bias = block.require(f"{stem}_bias")
    input_major = architecture.interleaved and name == stem
    return _wrap(
        block,
        architecture,
        name,
        block.load(name, transpose=input_major),
        block.load(scale, transpose=input_major) if scale else None,
        block.load(bias) if bias else None,
    )


def _read_modules(block: Block, architecture: Architecture, modules: list[str]) -> Projections:
    """Each module is one expert, with three linear layers."""

    def spelled(spellings: tuple[str, ...]) -> str:
        return block.require(*(f"{modules[0]}.{linear}.weight" for linear in spellings)).split(".")[-2]

    def read(*linears: str) -> Weight:
        def stack(*leaves: str) -> torch.Tensor | None:
            leaf = next((leaf for leaf in leaves if block.find(f"{modules[0]}.{linears[0]}.{leaf}")), None)
            return block.stack([[f"{m}.{linear}.{leaf}" for linear in linears] for m in modules]) if leaf else None

        data = stack("weight")
        assert data is not None
        name = f"{modules[0]}.{linears[0]}.weight"
        return _wrap(block, architecture, name, data, stack("weight_scale_inv", "scale"), stack("bias"))

    gate, up, down = spelled(_GATE), spelled(_UP), read(spelled(_DOWN))
    if down.block is not None and down.shape[2] % down.block[0]:  # stacking would put two scales in one block
        return Projections((read(gate), read(up)), down)
    return Projections(read(gate, up), down)


def _wrap(
    block: Block,
    architecture: Architecture,
    name: str,
    data: torch.Tensor,
    scale: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> Weight:
    if data.dtype not in dense.DTYPES and scale is None:
        raise block.error(name, f"{data.dtype} codes without their scales")
    if data.dtype == fp8_block.FP8 and architecture.fp8_block is None:
        raise block.error(name, "FP8 codes, but config.json gives no quantization_config.weight_block_size")
    try:
        if data.dtype == fp8_block.FP8:
            assert scale is not None
            scale = scale.float() if scale.is_floating_point() else scale  # exact, from bf16 and from E8M0
            return Weight(data, "fp8_block", scale=scale, bias=bias, block=architecture.fp8_block)
        return Weight(data, "dense" if data.dtype in dense.DTYPES else "mxfp4", scale=scale, bias=bias)
    except (ValueError, TypeError) as error:
        raise block.error(name, error) from error
