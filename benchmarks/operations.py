"""`grouped_mm` beside gather + `torch._grouped_mm` + scatter, and the peak memory of `prepare`.

Turnout starts from expert ids. PyTorch is timed both from ids and with the routes sorted beforehand; the lead is over
the first. The exit status is 1 if a result is wrong, a lead is under 1, or `prepare` takes too much memory.
"""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import DEVICE, capture, compiling, microseconds, sample

import turnout
from turnout import reference, testing
from turnout.cli.presets import PRESETS, random_layer
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

QWEN3 = PRESETS["qwen3-30b"]
PROJECTIONS, TOKENS = ("gate_up", "down"), (1, 256, 4096, 16384)
MXFP4_LAYERS = ("gpt-oss-20b", "deepseek-v4-flash")
GIB = 2**30
Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def operands(projection: str, tokens: int, device: torch.device) -> Tensors:
    """Rows, weight and expert ids. `gate_up` reads a row for each token, and `down` one for each route."""
    top_k = QWEN3.router.top_k
    rows, outputs, inputs = tokens, 2 * QWEN3.intermediate, QWEN3.hidden
    if projection == "down":
        rows, outputs, inputs = tokens * top_k, QWEN3.hidden, QWEN3.intermediate
    weight = testing.random_weight(QWEN3.experts, outputs, inputs, device=device, seed=1).data
    logits = testing.random_rows(tokens, QWEN3.experts, dtype=torch.float32, device=device, seed=2)
    return testing.random_rows(rows, inputs, device=device), weight, logits.topk(top_k).indices.int()


def calls() -> list[Call]:
    meta = torch.device("meta")
    return [describe(turnout.grouped_mm, *operands(each, tokens, meta)) for each in PROJECTIONS for tokens in TOKENS]


def torch_plan(ids: torch.Tensor, rows: int, experts: int) -> Tensors:
    """The row of x that each sorted row comes from, each expert's end, and each route's place among sorted rows."""
    owners, order = ids.flatten().sort(stable=True)
    every_expert = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(owners, every_expert, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    return order if rows == len(order) else order // ids.shape[1], ends, places


def torch_product(x: torch.Tensor, weight: torch.Tensor, plan: Tensors) -> torch.Tensor:
    sources, ends, places = plan
    return torch._grouped_mm(x.index_select(0, sources), weight.mT, offs=ends).index_select(0, places)


def check_product(projection: str, tokens: int) -> bool:
    x, weight, ids = operands(projection, tokens, DEVICE)
    plan = partial(torch_plan, ids, len(x), len(weight))
    graphs = {
        "turnout": capture(partial(turnout.grouped_mm, x, weight, ids)),
        "torch": capture(lambda: torch_product(x, weight, plan())),
        "sorted": capture(partial(torch_product, x, weight, plan())),
    }
    routes = sample(ids.numel())
    expected = reference.grouped_mm(x[routes // (ids.numel() // len(x))], weight, ids.view(-1, 1)[routes])
    errors = {name: float(graph.errors(routes, expected).max()) for name, graph in graphs.items()}
    wrong = [name for name, error in errors.items() if error > testing.error_limit(turnout.Weight(weight))]
    us = microseconds(graphs)
    lead = us["torch"] / us["turnout"]
    print(
        f"{projection:<8}{tokens:>7}{us['turnout']:>12.1f}{us['torch']:>10.1f}{us['sorted']:>15.1f}"
        f"{lead:>6.2f}{errors['turnout']:>11.2%}",
        *(f"{name} WRONG" for name in wrong),
        *["SLOWER"] * (lead < 1),
        flush=True,
    )
    return not wrong and lead >= 1


def stored(experts: turnout.Experts) -> list[torch.Tensor]:
    parts = (getattr(weight, part) for weight in (experts.gate_up, experts.down) for part in ("data", "scale", "bias"))
    return [tensor for tensor in parts if tensor is not None]


def check_prepare(name: str) -> bool:
    """The peak counts the weights that `prepare` was given."""
    experts = random_layer(PRESETS[name], DEVICE).experts
    size = sum(tensor.nbytes for tensor in stored(experts))
    unrelated = torch.cuda.memory_allocated() - size
    torch.cuda.reset_peak_memory_stats()
    prepared = turnout.prepare(experts)
    peak, limit = torch.cuda.max_memory_allocated() - unrelated, 2 * size + GIB
    restored = turnout.unprepare(prepared)
    same = all(torch.equal(*pair) for pair in zip(stored(restored), stored(experts), strict=True))
    exact = same and restored.layout == experts.layout
    print(
        f"{name:<18}{prepared.down.format:>13}{size / GIB:>13.2f}{peak / GIB:>10.2f}{limit / GIB:>11.2f}"
        f"{'exact' if exact else 'WRONG':>11}",
        *["OVER THE LIMIT"] * (peak > limit),
        flush=True,
    )
    return exact and peak <= limit


def attempt(check: Callable[..., bool], *args: Any) -> bool:
    try:
        return check(*args)
    except Exception:
        print(*args, f"FAILED\n{traceback.format_exc(-2)[-500:]}", flush=True)
        return False


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    print(torch.cuda.get_device_name())
    with compiling(calls):
        print(f"\n{'prepare':<18}{'format':>13}{'weights GiB':>13}{'peak GiB':>10}{'limit GiB':>11}{'unprepare':>11}")
        passed = [attempt(check_prepare, name) for name in MXFP4_LAYERS]
    print(f"\n{'product':<8}{'tokens':>7}{'Turnout us':>12}{'torch us':>10}{'presorted us':>15}{'lead':>6}  worst row")
    passed += [attempt(check_product, projection, tokens) for projection in PROJECTIONS for tokens in TOKENS]
    print(f"{sum(passed)} of {len(passed)} pass")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
