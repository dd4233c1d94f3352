"""The routing kernel against the oracle."""

import pytest
import torch

from turnout import reference
from turnout.backends.common import routing
from turnout.backends.common.routing import route
from turnout.device import gpu_of
from turnout.routing import Gating, Router

NAN, INF = torch.nan, torch.inf
DEEPSEEK = Router(8, score="sigmoid", scale=2.5, num_groups=8, top_groups=4)


def check(device, logits, router, **options):
    logits, options = logits.to(device), {name: tensor.to(device) for name, tensor in options.items()}
    got = route(Gating(logits, router, **options), gpu_of(device))
    expected = reference.route(logits, router, **options)
    assert (got.expert_ids.dtype, got.weights.dtype) == (torch.int32, torch.float32)
    assert got.expert_ids.tolist() == expected.expert_ids.tolist()
    torch.testing.assert_close(got.weights.double(), expected.weights, rtol=1e-5, atol=1e-30, equal_nan=True)
    return got.expert_ids.tolist(), got.weights.cpu()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("experts", "router", "dtype", "biased"),
    [
        (128, Router(8), torch.float32, False),
        (256, DEEPSEEK, torch.float32, True),
        (384, Router(6, score="sqrt_softplus", scale=1.5), torch.bfloat16, True),
        (160, Router(6, renormalize=False, num_groups=8, top_groups=3, group_score="max"), torch.float32, False),
        (60, Router(4, renormalize=False), torch.bfloat16, True),
        (16, Router(1, score="sigmoid", renormalize=False), torch.float16, False),
        (21, Router(5, score="sigmoid", num_groups=3, top_groups=2), torch.float32, True),
        (6, Router(2, num_groups=6, top_groups=3), torch.float32, True),
        (1024, Router(33), torch.bfloat16, False),
        (6, Router(6), torch.float32, False),
        (1, Router(1), torch.float32, False),
    ],
)
def test_each_kind_of_router(device, experts, router, dtype, biased):
    options = {"choice_bias": 0.1 * randn(experts, seed=1)} if biased else {}
    check(device, randn(5, experts).to(dtype), router, **options)


def test_ties_go_to_the_lower_id_and_negative_logits_rank_right(device):
    logits = torch.cat([randn(4, 128).round(), randn(2, 128) - 10, torch.tensor([[-0.0, 0.0] * 64])])
    assert check(device, logits, Router(8))[0][-1] == list(range(8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_logits_rank_to_the_last_bit(device, dtype):
    patterns = torch.randint(-(2**15), 2**15, (6, 40), generator=torch.Generator().manual_seed(0), dtype=torch.int16)
    patterns[1], patterns[2] = patterns[1] & 3, patterns[2] & 3 | -(2**15)  # zeros and subnormals, with ties
    patterns[3] = patterns[3] & 3 | 0x3C00
    logits = patterns.view(dtype)
    logits[4, :6] = torch.tensor([NAN, -INF, -0.0, INF, 0.0, -NAN])
    logits[5] = NAN
    ids = route(Gating(logits.to(device), Router(40)), gpu_of(device)).expert_ids
    assert ids.tolist() == reference.route(logits, Router(40)).expert_ids.tolist()


@pytest.mark.parametrize(
    ("experts", "router", "dtype"),
    [
        (128, Router(8), torch.float32),
        (256, DEEPSEEK, torch.float32),
        (60, Router(3, renormalize=False), torch.bfloat16),
    ],
)
def test_tokens_that_share_a_warp_get_the_same_bits(device, monkeypatch, experts, router, dtype):
    logits = randn(37, experts).to(dtype)
    logits[1], logits[2] = logits[1].round(), logits[2] - 20  # ties, and picks far below 0
    logits[20] = -logits[20].abs() - 5  # one pick far above the others
    logits[20, 3] = 3
    alone = check(device, logits, router)[1]
    monkeypatch.setattr(routing, "CROWD", 1)
    assert torch.equal(check(device, logits, router)[1], alone)


def test_tied_groups_and_tied_leaders(device):
    check(device, randn(8, 256).round().clamp(max=1), DEEPSEEK, choice_bias=torch.zeros(256))


@pytest.mark.parametrize("router", [Router(2), Router(2, score="sigmoid", num_groups=2, top_groups=1)])
def test_nan_and_infinite_rows_get_distinct_experts_and_spoil_no_other(device, router):
    logits = randn(7, 6)
    clean = check(device, logits, router)[1]
    logits[1], logits[2], logits[3] = NAN, INF, -INF
    logits[4, 0] = NAN
    logits[5] = torch.tensor([NAN, -NAN, -INF, NAN, NAN, NAN])
    ids, weights = check(device, logits, router)
    assert ids[1:4] == [[0, 1]] * 3 and 0 not in ids[4] and ids[5] == [2, 0]
    assert torch.equal(weights[[0, 6]], clean[[0, 6]])


def test_a_dropped_group_cannot_beat_negative_scores(device):
    router, bias = Router(2, score="sigmoid", num_groups=2), torch.tensor([-2.0] * 4 + [-3.0] * 4)
    assert check(device, torch.zeros(1, 8), router, choice_bias=bias)[0] == [[0, 1]]


@pytest.mark.parametrize(("group_score", "winner"), [("top2", 2), ("max", 0)])
def test_how_groups_are_ranked(device, group_score, winner):
    router = Router(1, score="sigmoid", num_groups=2, group_score=group_score)
    assert check(device, torch.tensor([[0.9, 0.1, 0.6, 0.6]]).logit(), router)[0] == [[winner]]


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
def test_scores_far_from_zero(device, score):
    logits = torch.tensor([-200.0, -50, -20, -3, 0, 3, 20, 200])[:, None] + randn(8, 8).clamp(-0.1, 0.1)
    weights = check(device, logits[1:], Router(8, score=score))[1]
    underflown = route(Gating(logits[:1].to(device), Router(8, score=score)), gpu_of(device)).weights
    assert weights.isfinite().all() and underflown.isfinite().all()


@pytest.mark.parametrize(
    ("router", "dtype"), [(Router(3), torch.int64), (Router(3, score="sqrt_softplus"), torch.uint32)]
)
def test_given_ids_and_a_scale_per_expert(device, router, dtype):
    wide = 2**32 + 1 if dtype == torch.int64 else 2**31
    ids = torch.tensor([[5, 0, 3], [2, 2, -1], [-1, 10, wide], [9, wide, 1]]).to(dtype)
    weights = check(device, randn(4, 10), router, expert_ids=ids, expert_scale=randn(10, seed=1).bfloat16())[1]
    assert not weights[2].any()


def test_any_strides(device):
    logits, bias, scale = randn(80, 9).to(device)[1::2, 2:].T, *randn(40, 2, seed=1).to(device).T
    check(device, logits, Router(3, score="sigmoid"), choice_bias=bias, expert_scale=scale)


def test_rows_beyond_32_bit_offsets(device, unpoisoned):
    logits = torch.empty(2**31 + 8, dtype=torch.float16, device=device).as_strided((3, 8), (2**30, 1))
    check(device, logits.copy_(randn(3, 8)), Router(2))
