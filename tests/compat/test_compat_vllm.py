"""`moe_align_block_size` against its definition in lists."""

import pytest
import torch

from turnout.compat import vllm
from turnout.compat.vllm import kernels, moe_align_block_size


@pytest.fixture(params=["plain", "kernels"])
def where(request, device, monkeypatch):
    """The device to put tensors on. Without a GPU, the kernels stand in for the CPU's path, in the interpreter."""
    if request.param == "plain":
        return torch.device("cpu")
    if device.type == "cpu":
        monkeypatch.setattr(
            vllm, "_align_plainly", lambda *args: kernels.align(*args[:3], args[3] % args[1] == 0, *args[4:], None)
        )
    return device


def by_definition(ids, block, experts, expert_map, pad, ignore):
    ids, names = ids.long().flatten().tolist(), list(range(experts)) if expert_map is None else expert_map.tolist()
    size = len(ids) + experts * (block - 1)
    size = -(-size // block) * block if pad else size
    size = min(size, len(ids) * block) if len(ids) < experts else size
    if ignore:
        ids, names = [names[each] if 0 <= each < experts else -1 for each in ids], range(experts)
    routes, owners = [], []
    for expert in range(experts):
        routes += [route for route, each in enumerate(ids) if each == expert]
        routes += [len(ids)] * (-len(routes) % block)
        owners += [names[expert]] * (len(routes) // block - len(owners))
    return [
        routes + [len(ids)] * (size - len(routes)),
        owners + [-1] * (-(-size // block) - len(owners)),
        [len(routes)],
    ]


def check(ids, block, experts, expert_map=None, pad=False, ignore=False):
    got = moe_align_block_size(ids, block, experts, expert_map, pad, ignore)
    assert all((tensor.dtype, tensor.device) == (torch.int32, ids.device) for tensor in got)
    assert [tensor.tolist() for tensor in got] == by_definition(ids, block, experts, expert_map, pad, ignore)


def random_ids(tokens, top_k, experts):
    return torch.randint(-1, experts + 1, (tokens, top_k), generator=torch.Generator().manual_seed(tokens))


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "block", "dtype", "pad"),
    [
        (1, 8, 128, 16, torch.int32, False),
        (8, 8, 128, 16, torch.int32, True),
        (9, 8, 128, 16, torch.int32, False),
        (70, 8, 128, 16, torch.int32, True),
        (20, 3, 4, 3, torch.uint32, False),
        (50, 3, 4, 3, torch.uint32, False),
        (30, 6, 1024, 1, torch.int64, False),
    ],
)
def test_each_size(where, tokens, top_k, experts, block, dtype, pad):
    check(random_ids(tokens, top_k, experts).to(dtype).to(where), block, experts, pad=pad)


@pytest.mark.parametrize("tokens", [10, 100])
@pytest.mark.parametrize("ignore", [False, True])
def test_expert_map_with_strided_ids(where, tokens, ignore):
    expert_map = torch.tensor([-1, 2, 0, -1, -1, 1], dtype=torch.int32, device=where)
    check(random_ids(tokens, 5, 6).to(where)[:, :2], 4, 6, expert_map, ignore=ignore)


@pytest.mark.parametrize("tokens", [8, 40])
@pytest.mark.parametrize("only", [127, -1])
def test_one_id_throughout(where, tokens, only):
    check(torch.full((tokens, 8), only, dtype=torch.int32, device=where), 16, 128)


def test_no_tokens(device):
    check(torch.empty(0, 2, dtype=torch.int32, device=device), 16, 8)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("topk_ids", torch.zeros(3, 2)),
        ("topk_ids", torch.zeros(3, dtype=torch.int32)),
        ("block_size", 0),
        ("num_experts", 1025),
        ("expert_map", torch.zeros(7, dtype=torch.int32)),
    ],
)
def test_bad_input_is_named(name, value):
    arguments = {"topk_ids": torch.zeros(3, 2, dtype=torch.int32), "block_size": 16, "num_experts": 8}
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        moe_align_block_size(**arguments | {name: value})
