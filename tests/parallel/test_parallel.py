"""`turnout.parallel` in real processes, against the oracle on the whole layer in one."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from support.gradients import LIMIT, adapted, assert_gradients_close, parameters
from support.ranks import Ranks
from turnout import Placement, Router, Routing, load_experts, parallel, reference, testing
from turnout.parallel import Share, groups, replicas, shard
from turnout.weights import projections

EXPERTS, HIDDEN = 10, 256  # four ranks get 3, 3, 2 and 2
ROUTER = Router(3, score="sigmoid", scale=2.5)
EXCHANGES = ("all_reduce", "all_to_all")


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    started = Ranks(request.param, tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


def layer(format="dense", *, device="cpu", intermediate=128, **options):
    shared = testing.random_experts(1, HIDDEN, 128, seed=1, device=device, format=format)
    return testing.random_experts(EXPERTS, HIDDEN, intermediate, format=format, shared=shared, device=device, **options)


def own_share(experts, group=None, **options):
    return shard(experts, Share(dist.get_rank(group), dist.get_world_size(group), **options))


def batch(tokens, device="cpu"):
    return tuple(testing.random_rows(tokens, width, device=device, seed=width) for width in (HIDDEN, EXPERTS))


def own_rows(exchange, counts, group=None):
    rank = dist.get_rank(group)
    return slice(None) if exchange == "all_reduce" else slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def leaves_of(experts, name):
    return {k: v for n, weight in enumerate(projections(experts)) for k, v in parameters(weight, f"{name}{n}").items()}


def train_step(exchange, whole, counts, *, skewed=False, group=None, split="experts", **options):
    """Compares this rank's output and every gradient with its part of the oracle's."""
    device = whole.down.data.device
    x, logits = batch(sum(counts), device)
    if skewed:  # the first rank holds all the chosen experts
        logits[:, 3:] -= 20
    tensors = {
        "x": x,
        "logits": logits,
        "shared_scale": testing.random_rows(len(x), 1, device=device, seed=5)[:, 0].float().sigmoid(),
        "expert_scale": torch.linspace(0.5, 1.5, EXPERTS, device=device),
    }
    upstream = testing.random_rows(*x.shape, device=device, seed=6)
    leaves = {k: v.requires_grad_() for k, v in tensors.items()} | leaves_of(whole, "") | leaves_of(whole.shared, "s")
    expected = reference.moe(router=ROUTER, experts=whole, **tensors)
    expected.backward(upstream.double())

    rows = own_rows(exchange, counts, group)
    share = Share(dist.get_rank(group), dist.get_world_size(group), split=split)
    mine = replace(shard(whole, share), shared=shard(whole.shared, Share(0, 1)))
    own = {k: (v if k == "expert_scale" else v[rows]).detach().requires_grad_() for k, v in tensors.items()}
    y = parallel.moe(router=ROUTER, experts=mine, group=group, exchange=exchange, **own, **options)
    assert y.dtype == x.dtype
    y.backward(upstream[rows])
    testing.assert_rows_close(y.detach(), expected.detach()[rows])

    actual = {k: v.grad for k, v in (own | leaves_of(mine, "") | leaves_of(mine.shared, "s")).items()}
    wanted = {k: leaves[k].grad for k in ("expert_scale", *leaves_of(whole.shared, "s"))}
    if exchange == "all_to_all":  # as for any replicated parameter, each rank has the gradient of its own tokens
        for name in wanted:
            actual[name] = actual[name].float()
            dist.all_reduce(actual[name], group=group)
    wanted |= {k: leaves[k].grad[rows] for k in ("x", "logits", "shared_scale")}
    for leaf in leaves.values():  # so that cutting the layer cuts its gradients
        leaf.data = leaf.grad
    wanted |= {k: v.detach() for k, v in leaves_of(shard(whole, share), "").items()}
    if len(y) == 0:
        for name in ("x", "logits", "shared_scale"):
            assert actual.pop(name).shape == wanted.pop(name).shape
    assert_gradients_close(actual, wanted)


def check_training(exchange, skewed):
    counts = [0, 29, 1, 5] if skewed else [9] * 4
    train_step(exchange, layer(bias=True), counts[: dist.get_world_size()], skewed=skewed)


@pytest.mark.parametrize("skewed", [False, True], ids=["even", "one-rank-has-no-tokens-and-all-the-routes"])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_outputs_and_gradients(ranks, exchange, skewed):
    ranks.run(check_training, exchange, skewed)


def check_format(exchange, format, split):
    whole = layer(format, intermediate=384, bias=True, layout="interleaved" if format == "mxfp4" else "gate_up")
    whole = adapted(whole, 4) if split == "experts" else whole
    counts = [24] * dist.get_world_size()  # with a single token, an expert's few low-rank terms can cancel
    train_step(exchange, whole, counts, split=split, precision="high")


@pytest.mark.parametrize(
    ("exchange", "format", "split"),
    [
        *(("all_reduce", format, "intermediate") for format in ("dense", "fp8_block", "mxfp4")),
        ("all_to_all", "dense", "intermediate"),
        ("all_reduce", "fp8_block", "experts"),
        ("all_to_all", "mxfp4", "experts"),
    ],
)
def test_tensor_parallelism_and_lora_over_frozen_formats(ranks, exchange, format, split):
    ranks.run(check_format, exchange, format, split)


def check_no_tokens(exchange):
    mine = own_share(layer())
    leaves = leaves_of(mine, "")
    x, logits = (tensor.requires_grad_() for tensor in batch(0))
    y = parallel.moe(x, logits, ROUTER, mine, exchange=exchange)
    y.sum().backward()
    assert y.shape == x.grad.shape == (0, HIDDEN)
    assert all(torch.equal(leaf.grad, torch.zeros_like(leaf)) for leaf in leaves.values())


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_no_rank_has_tokens(ranks, exchange):
    ranks.run(check_no_tokens, exchange)


def check_given_routing(exchange):
    whole, counts = layer("fp8_block"), [4] * dist.get_world_size()
    x, x_scale = testing.random_fp8_rows(sum(counts), HIDDEN)
    routing = reference.route(batch(len(x))[1], ROUTER)
    routing.expert_ids[0::4, 1], routing.expert_ids[1::4] = -1, torch.tensor([EXPERTS, 2**32 + 1, -5])
    rows = own_rows(exchange, counts)
    expected = reference.apply_experts(x, routing, whole, x_scale=x_scale)[rows]
    arguments = x[rows], Routing(routing.expert_ids[rows], routing.weights[rows].float()), own_share(whole)
    options = {"exchange": exchange, "x_scale": x_scale[rows]}

    out = torch.empty(expected.shape)
    assert parallel.apply_experts(*arguments, out=out, **options) is out
    testing.assert_rows_close(out, expected)

    status = torch.zeros(1, dtype=torch.int32)
    strict, invalid = parallel.apply_experts(*arguments, status=status, **options), torch.arange(len(out)) % 4 < 2
    assert status == 1 and strict[invalid].isnan().all()
    testing.assert_rows_close(strict[~invalid], expected[~invalid])


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_fp8_input_ids_out_of_range_and_strict_mode(ranks, exchange):
    ranks.run(check_given_routing, exchange)


def check_traffic():
    whole, x = layer(), batch(2)[0]
    routing = Routing(torch.tensor([[0, 1, 2], [9, 0, 8]]), torch.ones(2, 3))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sends:
        y = parallel.apply_experts(x, routing, own_share(whole), exchange="all_to_all")
    testing.assert_rows_close(y, reference.apply_experts(x, routing, whole))
    _, rows, _, sent = sends.call_args_list[1].args
    assert rows.shape == (3, HIDDEN) and sent == [2, *[0] * (dist.get_world_size() - 2), 1]

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums:
        for precision in ("fast", "high"):
            parallel.apply_experts(x, routing, own_share(whole), precision=precision)
    assert [call.args[0].nbytes for call in sums.call_args_list] == [2 * x.numel(), 4 * x.numel()]


def test_a_token_goes_to_a_rank_once_and_there_is_one_all_reduce(ranks):
    ranks.run(check_traffic)


def check_batch_invariance():
    mine, (x, logits) = own_share(layer()), batch(12)
    options = {"exchange": "all_to_all", "batch_invariant": True}
    one = slice(dist.get_rank(), dist.get_rank() + 1)
    among_others = parallel.moe(x, logits, ROUTER, mine, **options)[one]
    assert torch.equal(parallel.moe(x[one], logits[one], ROUTER, mine, **options), among_others)

    # In fp32, where the last bit of a route's weight shows.
    mine, x = own_share(testing.random_experts(EXPERTS, HIDDEN, 32, dtype=torch.float32)), x.float()
    logits = testing.random_rows(*logits.shape, dtype=torch.float32)
    alone = [parallel.moe(x[[token]], logits[[token]], ROUTER, mine, **options) for token in range(len(x))]
    assert torch.equal(torch.cat(alone), parallel.moe(x, logits, ROUTER, mine, **options))


def test_all_to_all_is_batch_invariant(ranks):
    ranks.run(check_batch_invariance)


def check_mesh():
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("ep", "tp"))
    train_step("all_to_all", layer(), [3, 8], group=mesh["ep"].get_group())
    whole, (x, logits) = layer(bias=True), batch(7)
    expected, mine = reference.moe(x, logits, ROUTER, whole), own_share(whole, mesh["ep"].get_group())
    testing.assert_rows_close(parallel.moe(x, logits, ROUTER, mine, group=mesh["ep"]), expected)
    both_ways = own_share(mine, mesh["tp"].get_group(), split="intermediate")
    testing.assert_rows_close(parallel.moe(x, logits, ROUTER, both_ways), expected)
    with pytest.raises(ValueError, match="group: expected a mesh of one dimension"):
        parallel.moe(x, logits, ROUTER, mine, group=mesh)


def test_a_mesh_and_both_splits_at_once(ranks):
    ranks.run(check_mesh)


def check_doubled_shares():
    whole, (x, logits), rank = layer(), batch(7), dist.get_rank()
    half = dist.get_world_size() // 2
    for split in ("experts", "intermediate"):  # shares for a smaller group, which was then not named
        with pytest.raises(ValueError, match="shares that cover the 10 experts once"):
            parallel.moe(x, logits, ROUTER, shard(whole, Share(rank % half, half, split=split)))
    twice = shard(
        shard(whole, Share(rank % half, half, split="intermediate")), Share(rank // half, 2, split="intermediate")
    )
    testing.assert_rows_close(parallel.moe(x, logits, ROUTER, twice), reference.moe(x, logits, ROUTER, whole))
    with pytest.raises(ValueError, match="choice_bias, expert_ids and expert_scale: expected the same"):
        parallel.moe(x, logits, ROUTER, twice, choice_bias=torch.ones(EXPERTS) if rank else None)


def test_no_share_is_added_twice(ranks):
    ranks.run(check_doubled_shares)


def check_loaded_share(folder, exchange):
    whole = load_experts(folder, 0)
    x = testing.random_rows(7, whole.experts.hidden_size)
    logits, gate = x.float() @ whole.router_weight.float().T, (x.float() @ whole.shared_gate.float()).sigmoid()
    expected = reference.moe(x, logits, whole.router, whole.experts, shared_scale=gate)
    for split in ("experts", "intermediate"):
        mine = load_experts(folder, 0, share=Share(dist.get_rank(), dist.get_world_size(), split=split))
        y = parallel.moe(x, logits, mine.router, mine.experts, shared_scale=gate, exchange=exchange)
        testing.assert_rows_close(y, expected)
        by_hand = mine(x).float()
        dist.all_reduce(by_hand)
        testing.assert_rows_close(by_hand, expected)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_a_checkpoints_shared_expert_counts_once(ranks, exchange, tmp_path):
    from support.tiny_models import build  # the ranks import this file, and transformers is slow to import

    build("qwen2_moe").save_pretrained(tmp_path)
    ranks.run(check_loaded_share, tmp_path, exchange)


def check_map():
    whole, (x, logits) = layer(), batch(7)
    held = torch.arange(dist.get_rank(), EXPERTS, dist.get_world_size())
    placement = Placement(map=torch.full((EXPERTS,), -1).index_put((held,), torch.arange(len(held))))
    mine = replace(whole, gate_up=whole.gate_up.data[held], down=whole.down.data[held], placement=placement)
    testing.assert_rows_close(parallel.moe(x, logits, ROUTER, mine), reference.moe(x, logits, ROUTER, whole))
    with pytest.raises(ValueError, match="expected a run of experts, for all_to_all"):
        parallel.moe(x, logits, ROUTER, mine, exchange="all_to_all")


def test_experts_placed_by_a_map(ranks):
    ranks.run(check_map)


def check_compiled(options):
    whole, (x, logits) = layer(), batch(7)
    mine = own_share(whole, split="intermediate")
    x.requires_grad_()

    def forward(x):
        return parallel.moe(x, logits, ROUTER, mine, **options)

    torch.compiler.reset()
    eager, compiled = forward(x), torch.compile(forward, backend="aot_eager", fullgraph="check" in options)(x)
    testing.assert_rows_close(compiled.detach(), reference.moe(x, logits, ROUTER, whole).detach())
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (eager, compiled)))


@pytest.mark.parametrize("options", [{"check": False}, {}, {"exchange": "all_to_all"}], ids=str)
def test_it_compiles_and_as_one_graph_if_unchecked(ranks, options):
    ranks.run(check_compiled, options)


def check_modes(exchange):
    whole, (x, logits) = layer(), batch(7)
    mine, expected = own_share(whole), reference.moe(x, logits, ROUTER, whole)

    def forward(x):
        return parallel.moe(x, logits, ROUTER, mine, exchange=exchange)

    with torch.inference_mode():
        testing.assert_rows_close(forward(x), expected)
    wide = x.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = checkpoint(forward, wide, use_reentrant=False)
    testing.assert_rows_close(y.detach(), expected)
    gradient, exact = (
        torch.autograd.grad(each.sum(), wide)[0] for each in (y, reference.moe(wide, logits, ROUTER, whole))
    )
    testing.assert_rows_close(gradient, exact, limit=LIMIT)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_inference_mode_autocast_and_checkpointing(ranks, exchange):
    ranks.run(check_modes, exchange)


def check_disagreement(exchange):
    whole, (x, logits), last = layer(), batch(6), dist.get_world_size() - 1
    usual = {"x": x, "logits": logits, "router": ROUTER, "experts": own_share(whole), "exchange": exchange}
    narrow = own_share(testing.random_experts(EXPERTS, 128, 64))
    faults = [
        ({"x": x[:, :128], "experts": narrow}, rf"x.shape: expected the same on every rank, .*128\] on rank {last}"),
        ({"x": x[:, :128]}, r"x: expected shape \[T, 256\], got \[6, 128\]"),
        ({"router": replace(ROUTER, top_k=2)}, "top_k: expected the same"),
        ({"router": replace(ROUTER, scale=1.0)}, "router: expected the same"),
        ({"experts": replace(usual["experts"], shared=None)}, "experts.shared: expected the same"),
        ({"experts": shard(whole, Share(0, last + 1))}, "shares that cover the 10 experts once"),
        ({"experts": whole}, "expected this rank's share"),
        ({"x": x.clone().requires_grad_()}, "requires_grad: expected the same"),
        ({"out_dtype": torch.float32}, "out_dtype: expected the same"),
        ({"exchange": EXCHANGES[exchange == "all_reduce"]}, "exchange: expected the same"),
        ({"backend": "hopper"}, "backend: expected one that can run"),
        ({"max_scratch_bytes": 1}, "max_scratch_bytes: expected at least"),
        ({"precison": "high"}, "precison: no such option"),
    ]
    if exchange == "all_reduce":
        faults += [
            ({"x": x[:0], "logits": logits[:0]}, rf"x.shape: .*\[6, 256\] on rank 0 and \[0, 256\] on rank {last}"),
            ({"batch_invariant": True}, "batch_invariant needs exchange='all_to_all'"),
        ]
    for changes, message in faults:
        out = torch.ones_like(x)
        extra = {} if {"x", "out_dtype"} & changes.keys() else {"out": out}
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            parallel.moe(**usual | extra | (changes if dist.get_rank() == last else {}))
        assert out.eq(1).all()
    testing.assert_rows_close(parallel.moe(**usual), reference.moe(x, logits, ROUTER, whole))


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_one_ranks_fault_raises_on_all_and_the_group_lives_on(ranks, exchange):
    ranks.run(check_disagreement, exchange)


def replicated_inputs(given_routing, device="cpu"):
    x, x_scale = testing.random_fp8_rows(6, HIDDEN, device=device)
    logits = batch(6, device)[1]
    routing = reference.route(logits, ROUTER)
    tensors = {"x": x, "x_scale": x_scale, "shared_scale": torch.linspace(0.5, 1.5, 6, device=device)}
    if given_routing:
        return tensors | {"routing.expert_ids": routing.expert_ids, "routing.weights": routing.weights.float()}
    steps = torch.linspace(0.5, 1.5, EXPERTS, device=device)
    return tensors | {"logits": logits, "expert_ids": routing.expert_ids, "choice_bias": steps, "expert_scale": steps}


def call_with(module, tensors, experts, **options):
    tensors = dict(tensors)
    if "logits" in tensors:
        return module.moe(router=ROUTER, experts=experts, **tensors, **options)
    routing = Routing(tensors.pop("routing.expert_ids"), tensors.pop("routing.weights"))
    return module.apply_experts(routing=routing, experts=experts, **tensors, **options)


def reordered_on_last_rank(tensors, name):
    if dist.get_rank() < dist.get_world_size() - 1:
        return tensors
    return tensors | {name: torch.cat((tensors[name][1:], tensors[name][:1]))}


def check_own_values(given_routing):
    whole, tensors, last = layer("fp8_block"), replicated_inputs(given_routing), dist.get_world_size() - 1
    mine, expected = own_share(whole), call_with(reference, tensors, whole)
    for name in tensors:
        out = torch.ones(expected.shape)
        with pytest.raises(ValueError, match=rf"^{name}: expected the same values .* rank {last}\. .*'all_to_all'"):
            call_with(parallel, reordered_on_last_rank(tensors, name), mine, out=out)
        assert out.eq(1).all()
        strided = tensors | {name: torch.stack((tensors[name],) * (dist.get_rank() + 1), -1)[..., 0]}
        testing.assert_rows_close(call_with(parallel, strided, mine), expected)


@pytest.mark.parametrize("given_routing", [False, True])
def test_all_reduce_refuses_inputs_whose_values_differ(ranks, given_routing):
    ranks.run(check_own_values, given_routing)


def as_on_a_gpu(function, device):
    with mock.patch.object(replicas, "_runs_behind_host", return_value=True) if device == "cpu" else nullcontext():
        function(device, dist.new_group())


def check_without_waiting(device, group):
    whole = layer("fp8_block", device=device)
    mine = own_share(whole)

    def forward(tensors):
        return call_with(parallel, tensors, mine, group=group, precision="high")

    with torch.inference_mode():
        for _ in range(2):
            with pytest.raises(ValueError, match=r"^x: expected the same values"):
                forward(reordered_on_last_rank(replicated_inputs(True, device), "x"))
        forward(replicated_inputs(True, device))
    for tensors in (replicated_inputs(given_routing, device) for given_routing in (False, True)):
        for name in tensors:
            assert forward(reordered_on_last_rank(tensors, name)).isnan().all()
            if dist.get_rank():  # as if only the first rank's GPU had got this far
                replicas._history_of(group, tensors["x"].device).host_mismatches.sub_(1)
            with pytest.raises(ValueError, match="different ones in an earlier call, whose result is NaN"):
                forward(tensors)
            for _ in range(2):  # the other ranks see the count now, and do not raise again
                testing.assert_rows_close(forward(tensors), call_with(reference, tensors, whole))


def check_gradients_without_waiting(device, group):
    whole, (x, logits) = layer(device=device), batch(6, device)
    mine = own_share(whole)

    def forward(x):
        return parallel.moe(x, logits, ROUTER, mine, group=group)

    exact = torch.autograd.grad(reference.moe(x.requires_grad_(), logits, ROUTER, whole).square().sum(), x)[0]
    for _ in range(2):  # the hosts compare the first call, and the devices its repeat in the backward pass
        loss = checkpoint(lambda x: forward(x).square().sum(), x, use_reentrant=False)
        testing.assert_rows_close(torch.autograd.grad(loss, x)[0], exact, limit=LIMIT)
    assert torch.autograd.grad(forward(x + dist.get_rank()).sum(), x)[0].isnan().all()


@pytest.mark.parametrize("function", [check_without_waiting, check_gradients_without_waiting])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_where_hosts_may_not_wait_the_result_is_nan_and_a_later_call_raises(ranks, device, function):
    ranks.run(as_on_a_gpu, function, device)


def check_second_order(exchange):
    mine, (x, logits) = own_share(layer()), (tensor.requires_grad_() for tensor in batch(5))
    for leaf in (x, logits, mine.down.data.requires_grad_()):
        y = parallel.moe(x, logits, ROUTER, mine, exchange=exchange)
        upstream = torch.ones_like(y, requires_grad=True)
        (plain,) = torch.autograd.grad(y, leaf, upstream, retain_graph=True)
        (gradient,) = torch.autograd.grad(y, leaf, upstream, create_graph=True)
        assert torch.equal(gradient, plain)
        for target in (x, upstream):
            with pytest.raises(RuntimeError, match=r"no autograd formula|[Ss]econd"):
                torch.autograd.grad(target.sum() + gradient.square().sum(), target, retain_graph=True)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_second_derivatives_raise(ranks, exchange):
    ranks.run(check_second_order, exchange)


def check_timeout(backend):
    group, rank = dist.new_group(backend=backend, timeout=timedelta(seconds=60)), dist.get_rank()
    assert groups.gather_on_host(rank, group) == list(range(dist.get_world_size()))
    group.set_timeout(timedelta(milliseconds=200))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 200ms"):
            parallel.moe(*batch(1), ROUTER, own_share(layer()), group=group)
    dist.barrier()


@pytest.mark.parametrize("backend", ["gloo", "cuda:gloo"], ids=["its-own-cpu-backend", "a-side-channel"])
def test_a_rank_that_never_calls_costs_the_groups_timeout(ranks, backend):
    ranks.run(check_timeout, backend)


@pytest.fixture(params=["fake", "cpu:fake,cuda:fake"])
def fake_group(request):
    dist.init_process_group(request.param, rank=1, world_size=4, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("exchange", "copies"), [("all_reduce", 1), ("all_to_all", 4)])
def test_a_dry_run_on_a_fake_group(fake_group, exchange, copies):
    mine, (x, logits) = own_share(replace(layer(), shared=None)), batch(9)
    y = parallel.moe(x.requires_grad_(), logits, ROUTER, mine, exchange=exchange)
    expected = copies * reference.moe(x, logits, ROUTER, mine)
    testing.assert_rows_close(y.detach(), expected.detach())
    testing.assert_rows_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, expected)), limit=LIMIT)
    with pytest.raises(ValueError, match=r"x: expected shape"):
        parallel.moe(x[:, :8], logits, ROUTER, mine, exchange=exchange)


def test_a_group_is_needed():
    with pytest.raises(ValueError, match="init_process_group has not been called"):
        parallel.moe(*batch(1), ROUTER, layer())
    with pytest.raises(TypeError, match="group: expected a DeviceMesh or a ProcessGroup"):
        parallel.moe(*batch(1), ROUTER, layer(), group=[0, 1])


def test_the_example_under_torchrun():
    example = Path(__file__).parents[2] / "examples/expert_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*torchrun, example], env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    errors = re.findall(r"off by at most ([\d.]+)%", done.stdout)
    assert len(errors) == 4 and max(map(float, errors)) < 1


def check_nccl():
    for exchange in EXCHANGES:
        train_step(exchange, layer(device="cuda"), [130])
    whole, (x, logits) = layer(device="cuda"), batch(130, "cuda")
    mine = own_share(whole)
    assert parallel.moe(x[:0], logits[:0], ROUTER, mine, exchange="all_to_all").shape == (0, HIDDEN)
    parallel.moe(x, logits, ROUTER, mine)
    torch.cuda.set_sync_debug_mode("error")
    parallel.moe(x, logits, ROUTER, mine)
    torch.cuda.set_sync_debug_mode("default")

    def replayed(group=None):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog polls from another thread
            y = parallel.moe(x, logits, ROUTER, mine, group=group)
        x.neg_(), logits.neg_()
        graph.replay()
        return y

    testing.assert_rows_close(replayed(), reference.moe(x, logits, ROUTER, whole))
    unused = dist.new_group()
    dist.all_reduce(x.clone(), group=unused)  # NCCL cannot connect during a capture
    testing.assert_rows_close(replayed(unused), reference.moe(x, logits, ROUTER, whole))
    testing.assert_rows_close(
        parallel.moe(x, logits, ROUTER, mine, group=unused), reference.moe(x, logits, ROUTER, whole)
    )

    def another_ranks_checksum(everyone, own, group):
        everyone.copy_(own + 1)

    with mock.patch.object(dist, "all_gather_into_tensor", another_ranks_checksum):
        assert replayed().isnan().all()
    with pytest.raises(ValueError, match="different ones in an earlier call"):
        parallel.moe(x, logits, ROUTER, mine)
    testing.assert_rows_close(parallel.moe(x, logits, ROUTER, mine), reference.moe(x, logits, ROUTER, whole))


@pytest.mark.gpu
def test_nccl_with_one_rank(tmp_path):
    alone = Ranks(1, tmp_path, "nccl", patience=400)
    alone.run(check_nccl)
    alone.stop()
