"""FSDP2, expert parallelism and `examples/pretrain.py` on gloo ranks, against one process."""

import copy
import os
import re
import runpy
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from support.adapters import disturb
from support.ranks import Ranks
from turnout import Router, parallel, testing
from turnout.convert.prepare import pack
from turnout.nn import BiasBalancer, ExpertsModule, MoE, add_lora, load_lora, save_lora, shard_experts
from turnout.nn.distributed import gathered

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain.py"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


def new_model(**options):
    torch.manual_seed(0)
    layers = [MoE(128, 64, 4, Router(2), choice_bias=True, shared_size=32, bias=True, **options) for _ in range(2)]
    return torch.nn.Sequential(*layers)


def sharded(model, mesh, is_parallel=True, parts=(), **options):
    experts = shard_experts(model, mesh) if is_parallel else set()
    for part in (*parts, *model, model):
        fully_shard(part, mesh=mesh, ignored_params=experts, **options)
    return model


def assert_same(tensors, expected, limit=1e-5):
    assert tensors.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (gathered(tensors[name]) - wanted).norm() <= limit * wanted.norm(), name


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def step_both(model, alone, loss_of, limit=1e-5, dtype=torch.float32, sizes=(9, 5, 0, 7)):
    batches = [testing.random_rows(sizes[rank], 128, dtype=dtype, seed=rank) for rank in range(dist.get_world_size())]
    balancers = BiasBalancer(model), BiasBalancer(alone)
    loss_of(model, batches[dist.get_rank()][None]).backward()
    for batch in batches:
        (loss_of(alone, batch[None]) / len(batches)).backward()
    assert_same(gradients_of(model), gradients_of(alone), limit)
    loads = balancers[0].step()
    with mock.patch.object(dist, "is_initialized", lambda: False):
        torch.testing.assert_close(loads, balancers[1].step())
    assert_same(dict(model.named_buffers()), dict(alone.named_buffers()), 0)


def squares(model, x):
    return model(x).float().square().sum()


def in_place(model, x):
    y = model[0](x)
    y += x
    return model[1](y).relu_().sum()


def only_the_stats(model, x):
    y, first = model[0](x, return_stats=True)
    y, second = model[1](y, return_stats=True)
    return first.z_loss + second.balance_loss + second.logits.sum() + y[:, :1].sum()


class Pair(torch.nn.Sequential):
    def forward(self, x, loss_of):
        return loss_of(self, x)


def train_with(loss_of, way):
    alone, mesh = Pair(*new_model()), init_device_mesh("cpu", (2,))
    model = copy.deepcopy(alone)
    parts = [part for layer in model for part in (layer.gate, layer.experts)] if way == "parts" else ()
    sharded(model, mesh, way == "parallel", parts)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*view tensor")
        step_both(model, alone, lambda each, x: each(x, loss_of))


@pytest.mark.parametrize("way", ["whole", "parts", "parallel"])
@pytest.mark.parametrize("loss_of", [in_place, only_the_stats])
def test_fsdp_whatever_is_done_to_the_output(ranks, loss_of, way):
    ranks.run(train_with, loss_of, way)


def train_under_ddp():
    """It broadcasts buffers before each forward pass, so counts that were kept in one would be rank 0's."""
    alone = new_model()
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))

    def twice(model, x):
        run = alone if model is alone else wrapped
        (0 * squares(run, x)).backward()
        return squares(run, x)

    step_both(wrapped.module, alone, twice)


def test_the_bias_under_ddp(ranks):
    ranks.run(train_under_ddp)


def train_on(shape, sizes=(9, 5, 0, 7)):
    alone = new_model()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    step_both(sharded(copy.deepcopy(alone), mesh), alone, squares, sizes=sizes)


@pytest.mark.parametrize(("shape", "sizes"), [((2,), (0, 6)), ((2, 1), (3, 6))], ids=["no tokens", "replicas"])
def test_expert_parallelism(ranks, shape, sizes):
    ranks.run(train_on, shape, sizes)


@pytest.mark.slow
def test_expert_parallelism_with_replicas(tmp_path):
    four = Ranks(4, tmp_path)
    four.run(train_on, (2, 2))
    four.stop()


def train_in_bf16(device):
    alone = new_model(device=device)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(copy.deepcopy(alone), init_device_mesh(device, (dist.get_world_size(),)), mp_policy=policy)
    step_both(model, alone.bfloat16(), lambda each, x: squares(each, x.to(device)), 0.02, torch.bfloat16)
    assert {each.grad.dtype for each in model.parameters()} == {torch.float32}


def test_sharded_experts_follow_the_policy(ranks):
    ranks.run(train_in_bf16, "cpu")


@pytest.mark.gpu
def test_sharded_experts_on_a_gpu(tmp_path):
    alone = Ranks(1, tmp_path, "nccl", patience=400)
    alone.run(train_in_bf16, "cuda")
    alone.stop()


def train_lora(folder):
    fresh = new_model()
    with mock.patch("turnout.nn.experts.prepare", pack):
        for layer in fresh:
            layer.experts.quantize("mxfp4").prepare()
    alone = copy.deepcopy(fresh)
    add_lora(alone, 4)
    model = sharded(copy.deepcopy(disturb(alone)), init_device_mesh("cpu", (2,)))
    step_both(model, alone, squares)
    save_lora(model, folder)
    load_lora(fresh, folder)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close((fresh.state_dict(), whole), (alone.state_dict(),) * 2, rtol=0, atol=0)


def test_lora_over_sharded_quantised_experts(ranks, tmp_path):
    ranks.run(train_lora, tmp_path)


def initialise(way):
    mesh, alone = init_device_mesh("cpu", (2,)), new_model()
    with torch.device("meta"):
        model = new_model()
    for layer in (*model, *alone) if way == "quantised" else ():
        layer.experts.quantize("mxfp4")
    options = {"shard_placement_fn": lambda each: Shard(each.ndim - 1)} if way == "columns" else {}
    sharded(model, mesh, way == "parallel", **options).to_empty(device="cpu")
    with mock.patch("turnout.nn.distributed._SLAB", 3 * 128 * 128):
        for each in model, alone:
            torch.manual_seed(1)
            for layer in each:
                layer.reset_parameters()
    whole = StateDictOptions(full_state_dict=True)
    torch.testing.assert_close(get_model_state_dict(model, options=whole), alone.state_dict(), rtol=0, atol=0)

    other = {name: each.flip(0) for name, each in alone.state_dict().items()}
    set_model_state_dict(model, dict(other), options=whole)
    torch.testing.assert_close(get_model_state_dict(model, options=whole), other, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["rows", "columns", "parallel", "quantised"])
def test_new_weights_do_not_depend_on_the_sharding(ranks, way):
    ranks.run(initialise, way)


def refuse():
    mesh, model = init_device_mesh("cpu", (2,)), new_model()
    layer = model[0]._as_layer()
    share = MoE.from_layer(replace(layer, experts=parallel.shard(layer.experts, parallel.Share(0, 2))))
    for name, bad, its_mesh in [
        ("model", torch.nn.Linear(2, 2), mesh),
        ("mesh", model, init_device_mesh("cpu", (1, 1, 2))),
        ("mesh", torch.nn.Sequential(model, MoE(8, 8, 3, Router(1))), mesh),
        ("0.experts", sharded(new_model(), mesh, is_parallel=False), mesh),
        ("experts", share, mesh),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            shard_experts(bad, its_mesh)
    shard_experts(model, mesh)  # nothing above has changed it
    with pytest.raises(ValueError, match=r"^ignored_params: expected what `shard_experts` returned"):
        fully_shard(model, mesh=mesh)


def test_bad_input(ranks):
    ranks.run(refuse)


def steps_of(printed):
    """The loss, the gradient's norm and the busiest expert's load, a row for each step."""
    return torch.tensor([[*map(float, re.findall(r"\d+\.\d+", line))] for line in re.findall("^step.*", printed, re.M)])


def run_example(folder, steps):
    example, mesh = runpy.run_path(str(EXAMPLE)), init_device_mesh("cpu", (dist.get_world_size(),))
    data, seen = torch.tensor([*EXAMPLE.read_bytes()], dtype=torch.uint8), []

    def note(parameters, limit, clip=torch.nn.utils.clip_grad_norm_):
        parameters = list(parameters)
        seen.append([each.grad.full_tensor().clone() for each in parameters])
        return clip(parameters, limit)

    with mock.patch("torch.nn.utils.clip_grad_norm_", note), mock.patch("builtins.print") as printed:
        example["train"](mesh, data, folder, steps, 2, 3e-3)
    if dist.get_rank() == 0:
        torch.save((steps_of("\n".join(call.args[0] for call in printed.call_args_list)), seen), folder / "seen")


def test_the_example_on_two_ranks_matches_one_and_resumes_on_one(ranks, tmp_path):
    alone = Ranks(1, tmp_path)
    ranks.run(run_example, tmp_path / "two", 4)
    shutil.copytree(tmp_path / "two", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-4"))
    for name in "one", "resumed":
        alone.run(run_example, tmp_path / name, 4)
    alone.stop()

    expected, gradients = torch.load(tmp_path / "one" / "seen")
    assert expected[-1, 0] < expected[0, 0] - 1
    for name, first in ("two", 0), ("resumed", 2):
        printed, found = torch.load(tmp_path / name / "seen")
        torch.testing.assert_close(printed, expected[first:], rtol=1e-4, atol=0)
        for ours, wanted in zip(found, gradients[first:], strict=True):
            assert_same(dict(enumerate(ours)), dict(enumerate(wanted)), 1e-3)


@pytest.mark.slow
def test_the_example_under_torchrun(tmp_path):
    def run(ranks, steps):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [
            *torchrun,
            f"--nproc-per-node={ranks}",
            EXAMPLE,
            EXAMPLE,
            tmp_path,
            f"--steps={steps}",
            "--save-every=50",
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        return steps_of(subprocess.check_output(command, env=environment, text=True))

    two = run(2, 53)
    assert two[-1, 0] < 3.2 and two[-10:, 2].mean() < 0.7 * two[:, 2].max()
    (tmp_path / "step-53" / ".metadata").unlink()
    torch.testing.assert_close(run(1, 53), two[50:], rtol=1e-4, atol=0)


def balance_pipeline_stages():
    rank = dist.get_rank()
    stage = torch.nn.ModuleDict({f"layer{rank}": new_model()[0]})
    layer, groups = stage[f"layer{rank}"], [dist.new_group([each]) for each in range(2)]
    balancer = BiasBalancer(stage)
    layer(testing.random_rows(9, 128, dtype=torch.float32, seed=rank)).sum().backward()
    for _ in range(2):
        with pytest.raises(ValueError, match="group: expected ranks that hold the same layers"):
            balancer.step()
    assert not layer.gate.e_score_correction_bias.any()

    balancer = BiasBalancer(stage, group=groups[rank])
    y, stats = layer(testing.random_rows(9, 128, dtype=torch.float32, seed=rank), return_stats=True)
    y.sum().backward()
    assert torch.equal(balancer.step()[f"layer{rank}"], stats.counts)


def test_the_counts_of_different_layers_are_not_added(ranks):
    ranks.run(balance_pipeline_stages)


def save_shares(folder, split):
    whole = testing.random_experts(4, 64, 64)
    module = ExpertsModule(parallel.shard(whole, parallel.Share(dist.get_rank(), 2, split=split)))
    state = {"model": module.state_dict()}
    for save in (dcp.save, lambda *args, **options: dcp.async_save(*args, **options).result()):
        with pytest.raises(dcp.CheckpointException, match=r"model\.gate(_up)?_proj: .* would keep one rank's"):
            save(state, checkpoint_id=folder / "all")

    own, empty = folder / str(dist.get_rank()), {key: torch.zeros_like(each) for key, each in state["model"].items()}
    dcp.save(state, checkpoint_id=own, no_dist=True)
    dcp.load({"model": empty}, checkpoint_id=own, no_dist=True)
    assert_same(empty, state["model"], 0)


@pytest.mark.parametrize("split", ["experts", "intermediate"])
def test_a_distributed_checkpoint_does_not_take_shares_for_replicas(ranks, tmp_path, split):
    ranks.run(save_shares, tmp_path, split)
