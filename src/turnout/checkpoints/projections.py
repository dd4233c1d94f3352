"""From a block's tensors, under whichever names and in whichever format, to `Weight`s with contiguous rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..formats import dense, fp8_block
from ..weights import Experts, Weight
from .architectures import Architecture
from .block import Block

_GATE, _UP, _DOWN = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
_STACKED_GATE_UP = ("experts.gate_up_proj", "experts.gate_up_proj_blocks", "input_linear.weight")
_STACKED_DOWN = ("experts.down_proj", "experts.down_proj_blocks", "output_linear.weight")


class Projections(NamedTuple):
    gate_up: Weight | tuple[Weight, Weight]
    down: Weight


def read_routed(block: Block, architecture: Architecture, num_experts: int) -> Projections:
    if is_stacked(block, architecture):
        return read_stacked(block, architecture, block.load)
    return read_modules(block, architecture, expert_modules(num_experts))


def is_stacked(block: Block, architecture: Architecture) -> bool:
    return architecture.interleaved or block.find(*_STACKED_GATE_UP, *_STACKED_DOWN) is not None


def expert_modules(num_experts: int) -> list[str]:
    return [f"experts.{expert}" for expert in range(num_experts)]


def as_experts(block: Block, architecture: Architecture, routed: Projections, shared: Projections | None) -> Experts:
    try:
        return Experts(
            *routed,
            activation=architecture.activation,
            layout="interleaved" if architecture.interleaved else "gate_up",
            shared=Experts(*shared, activation=architecture.activation) if shared else None,
        )
    except (ValueError, TypeError) as error:
        raise block.error("experts", error) from error


def read_shared(block: Block, architecture: Architecture) -> Projections:
    return read_modules(block, architecture, ["shared_expert" if architecture.shared_gate else "shared_experts"])


def read_stacked(block: Block, architecture: Architecture, read: Callable[..., torch.Tensor]) -> Projections:
    gate_up, down = block.require(*_STACKED_GATE_UP), block.require(*_STACKED_DOWN)
    return Projections(*(_read_stacked(block, architecture, name, read) for name in (gate_up, down)))


def _read_stacked(block: Block, architecture: Architecture, name: str, read: Callable[..., torch.Tensor]) -> Weight:
    stem = name.removesuffix("_blocks")
    scale, bias = block.find(f"{stem}_scale_inv", f"{stem}_scales"), block.find(f"{stem}_bias")
    if architecture.interleaved:
        bias = block.require(f"{stem}_bias")
    input_major = architecture.interleaved and name == stem
    return _wrap(
        block,
        architecture,
        name,
        read(name, transpose=input_major),
        read(scale, transpose=input_major) if scale else None,
        read(bias) if bias else None,
    )


def read_modules(block: Block, architecture: Architecture, modules: list[str], *, view: bool = False) -> Projections:
    """Each module is one expert, with three linear layers. With `view`, a single one is left in its file."""

    def spelled(spellings: tuple[str, ...]) -> str:
        return block.require(*(f"{modules[0]}.{linear}.weight" for linear in spellings)).split(".")[-2]

    def read(*linears: str) -> Weight:
        def stack(*leaves: str) -> torch.Tensor | None:
            leaf = next((leaf for leaf in leaves if block.find(f"{modules[0]}.{linears[0]}.{leaf}")), None)
            if view and leaf:
                return block.view(block.require(f"{modules[0]}.{linears[0]}.{leaf}"))[None]
            return block.stack([[f"{m}.{linear}.{leaf}" for linear in linears] for m in modules]) if leaf else None

        data = stack("weight")
        assert data is not None
        name = f"{modules[0]}.{linears[0]}.weight"
        return _wrap(block, architecture, name, data, stack("weight_scale_inv", "scale"), stack("bias"))

    gate, up, down = spelled(_GATE), spelled(_UP), read(spelled(_DOWN))
    if view or (down.block and down.shape[2] % down.block[0]):  # stacking would put two scales in one block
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
