"""`grouped_mm` beside gather + `torch._grouped_mm` + scatter, on Qwen3-30B's two projections.

Turnout starts from expert ids. PyTorch is timed both from ids and with the routes sorted beforehand; the lead is over
the first. The exit status is 1 if a result is wrong, or a lead is under 1.
"""

from functools import partial

import torch
from harness import DEVICE, META, attempt, begin, capture, conclude, sample
from layers import QWEN3
from meters import cold_microseconds
from precompile import precompile

import turnout
from turnout import reference, testing
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

PROJECTIONS, TOKENS = ("gate_up", "down"), (1, 256, 4096, 16384)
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
    return [describe(turnout.grouped_mm, *operands(each, tokens, META)) for each in PROJECTIONS for tokens in TOKENS]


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


def check(projection: str, tokens: int) -> bool:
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
    us = cold_microseconds(graphs)
    lead = us["torch"] / us["turnout"]
    print(
        f"{projection:<8}{tokens:>7}{us['turnout']:>12.1f}{us['torch']:>10.1f}{us['sorted']:>15.1f}"
        f"{lead:>6.2f}{errors['turnout']:>11.2%}",
        *(f"{name} WRONG" for name in wrong),
        *["SLOWER"] * (lead < 1),
    )
    return not wrong and lead >= 1


@torch.inference_mode()
def main() -> None:
    begin()
    precompile(calls)
    print(f"{'product':<8}{'tokens':>7}{'Turnout us':>12}{'torch us':>10}{'presorted us':>15}{'lead':>6}  worst row")
    conclude([attempt(check, projection, tokens) for projection in PROJECTIONS for tokens in TOKENS])


if __name__ == "__main__":
    main()
