"""The sorting kernels against PyTorch's stable sort."""

import pytest
import torch

from turnout.backends.common import sorting
from turnout.backends.common.launch import record
from turnout.backends.common.routing import route
from turnout.device import Gpu, gpu_of
from turnout.routing import Gating, Router, Routing
from turnout.schedule import ELSEWHERE, INVALID
from turnout.weights import Placement

H100 = Gpu("H100", 90, 132, 232448)
DEEPSEEK = Router(8, score="sigmoid", scale=2.5, num_groups=8, top_groups=4)


def assert_sorted(plan, ids, experts, placement=None):
    ids, total = ids.cpu().long().flatten(), placement.total if placement else experts
    exists = (ids >= 0) & (ids < total)
    if placement:
        ids = ids - placement.offset if placement.map is None else placement.map.cpu()[ids.clamp(0, total - 1)]
    here = exists & (ids >= 0) & (ids < experts)
    routes = ids.where(here, experts).argsort(stable=True)[: here.sum()]
    rows = torch.where(exists, ELSEWHERE, INVALID)
    rows[routes] = torch.arange(len(routes))
    assert plan.offsets.tolist() == [0, *ids[here].bincount(minlength=experts).cumsum(0).tolist()]
    assert torch.equal(plan.routes[: len(routes)].cpu(), routes.int())
    assert torch.equal(plan.rows.flatten().cpu(), rows.int())


def random_ids(tokens, top_k, experts):
    """With repeats within a token, and ids out of range on both sides."""
    return torch.randint(-1, experts + 2, (tokens, top_k), generator=torch.Generator().manual_seed(tokens))


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "dtype"),
    [
        (1, 1, 1, torch.int32),
        (64, 8, 128, torch.int32),
        (65, 8, 128, torch.int32),
        (256, 8, 128, torch.int32),
        (257, 8, 128, torch.int32),
        (7, 3, 1024, torch.int64),
        (701, 3, 1024, torch.int64),
        (5, 6, 5, torch.uint32),
        (70, 33, 5, torch.uint32),
    ],
)
def test_each_size(device, tokens, top_k, experts, dtype):
    ids = random_ids(tokens, top_k, experts).to(dtype).to(device)
    assert_sorted(sorting.plan(ids, experts, None, gpu_of(device)), ids, experts)


@pytest.mark.parametrize("tokens", [9, 1100])
@pytest.mark.parametrize("by_map", [False, True])
def test_placement_with_strided_and_wide_ids_clears_in_passing(device, tokens, by_map):
    ids = random_ids(tokens, 5, 12).to(device)[:, 1::2]
    ids[0, 0] = 2**32 + 5
    expert_map = torch.tensor([-1, 3, -1, 0, 7, 2, -1, -1, 2**32, 1, -1, -1], device=device).repeat_interleave(2)[::2]
    placement = Placement(map=expert_map) if by_map else Placement(total=12, offset=5)
    fenced = torch.ones(3001, dtype=torch.int32, device=device)
    assert_sorted(sorting.plan(ids, 4, placement, gpu_of(device), fenced[:-1]), ids, 4, placement)
    assert fenced.nonzero().tolist() == [[3000]]


@pytest.mark.parametrize("only", [31, -1])
def test_long_blocks_of_one_id(device, monkeypatch, only):
    monkeypatch.setattr(sorting.counting, "BLOCKS_IN_USE", 2)
    ids = torch.full((2500, 1), only, dtype=torch.int32, device=device)
    assert_sorted(sorting.plan(ids, 32, None, gpu_of(device)), ids, 32)


@pytest.mark.gpu
def test_over_a_million_routes_many_times(device, unpoisoned):
    ids = random_ids(163840, 8, 128).int().to(device)
    plans = [sorting.plan(ids, 128, None, gpu_of(device)) for _ in range(20)]
    assert_sorted(plans[0], ids, 128)
    assert all(torch.equal(plan.rows, plans[0].rows) for plan in plans)


@pytest.mark.parametrize(
    ("tokens", "experts", "router"),
    [
        (1, 128, Router(8)),
        (13, 128, Router(8)),
        (7, 256, DEEPSEEK),
        (5, 12, Router(3)),
        (70, 12, Router(3)),
        (3, 40, Router(33)),
        (65, 40, Router(33)),
        pytest.param(5000, 256, DEEPSEEK, marks=pytest.mark.compiled),
    ],
)
def test_routing_and_sorting_together_give_the_bits_of_each_alone(device, tokens, experts, router):
    torch.manual_seed(0)
    logits, bias = torch.randn(tokens, experts, device=device), torch.randn(experts, device=device) / 10
    logits[tokens // 2] = torch.nan if tokens > 1 else logits[0]
    gating, placement = Gating(logits, router, bias if router is DEEPSEEK else None), Placement(total=experts, offset=2)
    routing, plan = sorting.route_and_plan(gating, experts // 2, placement, gpu_of(device))
    alone = route(gating, gpu_of(device))
    assert torch.equal(routing.expert_ids, alone.expert_ids)
    torch.testing.assert_close(routing.weights, alone.weights, rtol=0, atol=0, equal_nan=True)
    assert_sorted(plan, alone.expert_ids, experts // 2, placement)


@pytest.mark.parametrize("tokens", [3, 700])
def test_a_given_choice_with_invalid_ids(device, tokens):
    ids = random_ids(tokens, 3, 12).to(device)
    gating = Gating(torch.zeros(tokens, 12, device=device), Router(3), expert_ids=ids)
    assert_sorted(sorting.route_and_plan(gating, 12, None, gpu_of(device))[1], ids, 12)


def test_a_routing_comes_back_as_it_is(device):
    given = Routing(random_ids(3, 8, 128).int().to(device), torch.ones(3, 8, device=device))
    routing, plan = sorting.route_and_plan(given, 128, None, gpu_of(device))
    assert routing is given
    assert_sorted(plan, given.expert_ids, 128)


@pytest.mark.parametrize(("tokens", "expected"), [(1, 1), (8, 1), (256, 2), (16384, 3), (2**27, 3)])
def test_number_of_launches(tokens, expected):
    with record() as launches:
        sorting.route_and_plan(Gating(torch.empty(tokens, 256, device="meta"), DEEPSEEK), 256, None, H100)
    assert len(launches) == expected
