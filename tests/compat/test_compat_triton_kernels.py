"""`routing` against its definition in lists."""

import itertools

import pytest
import torch

from turnout.backends.common.launch import record
from turnout.backends.common.sorting import counting
from turnout.compat.triton_kernels import kernels, plain, routing
from turnout.compat.triton_kernels.records import Request


@pytest.fixture(params=["plain", "kernels"])
def where(request, device, monkeypatch):
    """The device to put tensors on. Without a GPU, the kernels stand in for the CPU's path, in the interpreter."""
    if request.param == "plain":
        return torch.device("cpu")
    if device.type == "cpu":
        monkeypatch.setattr(plain, "tabulate", lambda *args: kernels.tabulate(*args, None))
    return device


def routes_by_definition(logits, top_k, sm_first=False, expt_indx=None, simulated_ep=1, n_rows=None):
    """(expert, route, fp64 weight) for each route that is kept, in sorted order."""
    experts, found = logits.shape[1], []
    for token, row in enumerate(logits[: len(logits) if n_rows is None else int(n_rows)].double()):
        keys = (row.softmax(0).to(logits.dtype) if sm_first else row).tolist()
        best = sorted(sorted(range(experts), key=keys.__getitem__, reverse=True)[:top_k])
        picks = best if expt_indx is None else expt_indx[token].tolist()
        slots = [slot for slot, expert in enumerate(picks) if 0 <= expert < experts]
        picks = [picks[slot] for slot in slots]
        weights = row.softmax(0)[picks] if sm_first else row[picks].softmax(0)
        kept = [each for each in zip(picks, slots, weights, strict=True) if each[0] < experts // simulated_ep]
        for place, (expert, slot, weight) in enumerate(kept):
            found.append((expert, token * top_k + (place if simulated_ep > 1 else slot), weight))
    return sorted(found, key=lambda each: each[:2])


def check(logits, top_k, **options):
    data, gather, scatter = routing(logits, top_k, **options)
    ids, routes, weights = zip(*routes_by_definition(logits.cpu(), top_k, **options), strict=True)
    size, experts = len(logits) * top_k, logits.shape[1] // options.get("simulated_ep", 1)
    rows = {route: row for row, route in enumerate(routes)}
    assert gather.src_indx.tolist() == scatter.dst_indx.tolist() == [*routes, *[-1] * (size - len(routes))]
    assert gather.dst_indx.tolist() == scatter.src_indx.tolist() == [rows.get(route, -1) for route in range(size)]
    expected = torch.stack(weights)
    torch.testing.assert_close(data.gate_scal[: len(routes)].cpu(), expected.to(logits.dtype))
    assert data.gate_scal.shape == (size,) and not data.gate_scal[len(routes) :].any()

    counts, tables = [ids.count(expert) for expert in range(experts)], data.expt_data
    assert (data.n_expts_tot, data.n_expts_act, data.expected_tokens_per_expt) == (experts, top_k, None)
    assert data.expt_hist.tolist() == tables.hist.tolist() == counts
    assert tables.token_offs_raw.tolist() == [0, *itertools.accumulate(counts)]
    assert list(tables.token_offs_pad) == list(tables.block_pid_map) == [16, 32, 64, 128]
    for block, tile_map in tables.block_pid_map.items():
        lengths = [-(-count // block) for count in counts]
        tiles = [(tile << 16) + expert for expert, length in enumerate(lengths) for tile in range(length)]
        assert tables.token_offs_pad[block].tolist() == [0, *itertools.accumulate(lengths)]
        assert tile_map.tolist() == tiles + [-1] * (data.n_blocks(size, 16) - len(tiles))
    integers = [gather.src_indx, gather.dst_indx, tables.hist, tables.token_offs_raw]
    assert {each.dtype for each in [*integers, tables.token_offs_pad[16], tables.block_pid_map[16]]} == {torch.int32}
    return data.gate_scal[: len(routes)], expected


def tied_logits(tokens, experts, dtype=torch.float32):
    return (torch.randn(tokens, experts, generator=torch.Generator().manual_seed(tokens)) * 2).round().to(dtype) / 2


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "dtype", "options"),
    [
        (1, 128, 4, torch.bfloat16, {}),
        (70, 128, 4, torch.bfloat16, {}),
        (70, 128, 4, torch.bfloat16, {"n_rows": 33}),
        (9, 1024, 6, torch.float32, {"simulated_ep": 2}),
        (150, 3, 3, torch.float16, {"sm_first": True}),
    ],
)
def test_every_field(where, tokens, experts, top_k, dtype, options):
    check(tied_logits(tokens, experts, dtype).to(where), top_k, **options)


def test_blocks_longer_than_a_share(where, monkeypatch):
    monkeypatch.setattr(counting, "BLOCKS_IN_USE", 4)
    ids = torch.randint(0, 32, (140, 32), generator=torch.Generator().manual_seed(0))
    check(tied_logits(140, 32).to(where), 32, expt_indx=ids.to(where))


def test_a_softmax_that_comes_first_is_rounded_before_the_choice(where):
    logits = torch.tensor([[-30.0, -20, 0]], dtype=torch.float16, device=where)
    assert routing(logits, 2, sm_first=True)[0].expt_hist.tolist() == [1, 0, 1]


@pytest.mark.parametrize("options", [{}, {"sm_first": True, "simulated_ep": 3}])
def test_given_ids_keep_their_order(where, options):
    ids = torch.randint(-1, 13, (20, 6), generator=torch.Generator().manual_seed(0), dtype=torch.int16).to(where)
    check(tied_logits(12, 20).to(where).T, 3, expt_indx=ids[:, ::2], n_rows=torch.tensor(17, device=where), **options)


@pytest.mark.parametrize("sm_first", [False, True])
def test_gradient_with_nan_padding(where, sm_first):
    logits = tied_logits(9, 10).to(where)
    logits[6:] = torch.nan
    got, expected = check(logits.requires_grad_(), 3, sm_first=sm_first, n_rows=torch.tensor([6], device=where))
    upstream = torch.linspace(-3, 5, len(got))
    (gradient,) = torch.autograd.grad(got, logits, upstream.to(where))
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, logits, upstream.double())[0])
    assert gradient[:6].any() and not gradient[6:].any()


def test_simulated_ep_has_no_gradient():
    data = routing(tied_logits(4, 8).requires_grad_(), 2, simulated_ep=2)[0]
    with pytest.raises(NotImplementedError, match="simulated_ep"):
        data.gate_scal.sum().backward()


def test_n_blocks():
    data = routing(tied_logits(1, 8), 2)[0]
    assert [data.n_blocks(rows, 16) for rows in (0, 8, 9, 23, 24)] == [0, 8, 8, 8, 9]


def test_no_tokens(device):
    data, gather, _ = routing(torch.empty(0, 8, device=device), 2)
    assert data.gate_scal.shape == gather.src_indx.shape == data.expt_data.block_pid_map[16].shape == (0,)
    assert data.expt_data.token_offs_raw.tolist() == [0] * 9


def test_two_launches_with_every_option():
    logits, ids = torch.empty(16384, 128, device="meta"), torch.empty(16384, 4, dtype=torch.int32, device="meta")
    with record() as launches:
        kernels.tabulate(logits, Request(4, True, ids, 64, ids[0, 0]), None)
    assert len(launches) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", torch.zeros(3, 8, dtype=torch.int32)),
        ("logits", torch.zeros(3, 1025)),
        ("n_expts_act", 9),
        ("expt_indx", torch.zeros(3, 3, dtype=torch.int32)),
        ("simulated_ep", 3),
        ("n_rows", 4),
        ("n_rows", torch.tensor([1, 2])),
    ],
)
def test_bad_input_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        routing(**{"logits": torch.zeros(3, 8), "n_expts_act": 2} | {name: value})
