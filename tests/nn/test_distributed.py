"""LoRA under FSDP2, DDP and transformers' `distributed_config`, on two ranks, against one process."""

import copy
import os
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.distributed import DistributedConfig
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from support.adapters import TOKENS, disturb, logits, lora_config, on_turnout
from support.compressed import EXPERTS, group, save_compressed
from support.ranks import Ranks
from support.tiny_models import HIDDEN, build, save_quantized
from turnout import Router, testing
from turnout.convert.prepare import pack
from turnout.formats import QUANTIZED
from turnout.integrations.transformers import quantize_experts, register
from turnout.nn import MoE, add_lora, load_lora, save_lora
from turnout.nn.distributed import gathered, is_sharded

register()
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
packing = mock.patch("turnout.nn.experts.prepare", pack)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


def shard(model, parts=(), **options):
    for part in (*parts, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def assert_same_gradients(model, alone, limit):
    """Sums of bf16 values that the ranks round one by one cannot be closer than bf16 is."""
    pairs = [(a, b) for a, b in zip(model.parameters(), alone.parameters(), strict=True) if b.requires_grad]
    assert any(expected.grad.any() for _, expected in pairs)
    for ours, expected in pairs:
        assert (gathered(ours.grad) - expected.grad).norm() <= limit * expected.grad.norm()


def new_moe(format, is_prepared):
    torch.manual_seed(0)
    model = torch.nn.Sequential(MoE(HIDDEN, 128, 3, Router(2), shared_size=64, choice_bias=True, dtype=torch.bfloat16))
    if format != "dense":
        model[0].experts.quantize(format, zero_point=format == "int4").shared.quantize(format)
    if is_prepared:
        with packing:
            model[0].experts.prepare()
    return model


def train_a_moe(format, is_prepared, way, folder):
    fresh, x = new_moe(format, is_prepared), testing.random_rows(16, HIDDEN).view(2, 8, HIDDEN)
    alone = copy.deepcopy(fresh)
    add_lora(alone, 4)
    model = copy.deepcopy(disturb(alone))
    if way == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        shard(model, model, mp_policy=BF16 if way == "bf16" else MixedPrecisionPolicy())
    mine, expected = model(x[dist.get_rank()]), [alone(each) for each in x]
    assert torch.equal(mine, expected[dist.get_rank()])
    mine.float().square().sum().backward()
    (torch.cat(expected).float().square().sum() / 2).backward()
    assert_same_gradients(model, alone, 0.01 if way == "bf16" else 1e-6)
    if way == "ddp":
        return

    with torch.no_grad():
        model(x[0])
    save_lora(model, folder)
    with pytest.raises(FileExistsError):
        save_lora(model, folder)
    load_lora(fresh, folder)
    torch.testing.assert_close(fresh.state_dict(), alone.state_dict(), rtol=0, atol=0)

    saved = copy.deepcopy(get_model_state_dict(model))
    for name, whole in alone.state_dict().items():  # gloo cannot gather FP8
        held = whole if name.endswith("correction_bias") else (*whole.chunk(2), whole[:0])[dist.get_rank()]
        assert saved[name].shape == whole.shape
        assert torch.equal((saved[name].to_local() if is_sharded(saved[name]) else saved[name]).float(), held.float())
    for parameter in model.parameters():
        parameter.detach().to_local().zero_()
    set_model_state_dict(model, saved)
    assert torch.equal(model(x[0]), expected[0])


@pytest.mark.parametrize(("way", "is_prepared"), [("fsdp", False), ("bf16", True), ("ddp", False)])
@pytest.mark.parametrize("format", ["dense", *QUANTIZED])
def test_add_lora_over_every_format(ranks, tmp_path, format, way, is_prepared):
    ranks.run(train_a_moe, format, is_prepared, way, tmp_path)


def resume_from_rank_0(format, is_adapter_only):
    alone, x = new_moe(format, True), testing.random_rows(8, HIDDEN)
    add_lora(alone, 4)
    model = shard(copy.deepcopy(disturb(alone)))
    options = StateDictOptions(True, True, is_adapter_only, strict=not is_adapter_only, broadcast_from_rank0=True)
    saved = copy.deepcopy(get_model_state_dict(model, options=options))
    assert not (is_adapter_only and [key for key in saved if "_proj_" in key])
    for parameter in model.parameters():
        if parameter.requires_grad or not is_adapter_only:
            parameter.detach().to_local().zero_()
    set_model_state_dict(model, saved, options=options)
    assert torch.equal(model(x), alone(x))


@pytest.mark.parametrize("is_adapter_only", [False, True])
@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_prepared_experts_resume_from_a_full_state_dict_as_trainer_does(ranks, format, is_adapter_only):
    ranks.run(resume_from_rank_0, format, is_adapter_only)


def train_on_a_gpu(format):
    alone, x = new_moe(format, False).cuda(), testing.random_rows(64, HIDDEN, device="cuda")
    alone[0].experts.prepare()
    add_lora(alone, 4)
    model = copy.deepcopy(disturb(alone))
    for part in (model[0], model):
        fully_shard(part, mesh=init_device_mesh("cuda", (1,)), mp_policy=BF16)
    for _ in range(2):  # the gathered weights lie elsewhere the second time
        for each in (model, alone):
            each(x).float().square().sum().backward()
    assert_same_gradients(model, alone, 0.01)


@pytest.mark.gpu
def test_the_kernels_under_fsdp(tmp_path):
    alone = Ranks(1, tmp_path, "nccl", patience=400)
    for format in ("fp8_block", "int4"):
        alone.run(train_on_a_gpu, format)
    alone.stop()


def step_both(model, alone, limit):
    mine = TOKENS[dist.get_rank(), None]
    model(input_ids=mine, labels=mine, use_cache=False).loss.backward()
    for each in TOKENS[:, None]:
        (alone(input_ids=each, labels=each, use_cache=False).loss / 2).backward()
    assert_same_gradients(model, alone, limit)


def train_with_peft(format, folder):
    base = on_turnout(build("granitemoe"))
    with packing:
        quantize_experts(base, format)
    alone = disturb(peft.get_peft_model(copy.deepcopy(base), lora_config()))
    model = copy.deepcopy(alone)
    shard(model, model.get_base_model().model.layers, mp_policy=BF16)
    for each in alone.parameters():  # as the policy has them
        each.data = each.data.bfloat16() if each.requires_grad else each.data
    step_both(model, alone, 0.01)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base))
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(base, folder, autocast_adapter_dtype=False)), logits(alone)
    )


@pytest.mark.parametrize("format", ["fp8_block", "int4"])
def test_peft_under_a_bf16_policy(ranks, tmp_path, format):
    ranks.run(train_with_peft, format, tmp_path)


@mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # it would expand FP8
@mock.patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cpu"))  # it would give each rank a GPU
def load(folder, dtype=torch.float32, **options):
    os.environ |= {"RANK": str(dist.get_rank()), "LOCAL_RANK": str(dist.get_rank()), "WORLD_SIZE": "2"}
    config = {"distributed_config": DistributedConfig(**options)} if options else {}
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="turnout", dtype=dtype, **config
    )


def train_with_a_distributed_config(folder, way):
    model, alone = load(folder, fsdp_size=2), load(folder)
    torch.manual_seed(dist.get_rank())  # the ranks need not agree on how factors start
    if way == "add_lora":
        add_lora(model, 2)
        save_lora(model, folder / way)
        load_lora(alone, folder / way)
    else:
        model = peft.get_peft_model(model, lora_config(init_lora_weights=False))
        model.save_pretrained(folder / way, is_main_process=dist.get_rank() == 0)
        dist.barrier()
        alone = peft.PeftModel.from_pretrained(alone, folder / way, is_trainable=True)
        again = peft.PeftModel.from_pretrained(load(folder, fsdp_size=2), folder / way)
        testing.assert_rows_close(logits(again), logits(alone), limit=1e-4)
    step_both(model, alone, 1e-4)


CHECKPOINTS = {
    "dense": lambda folder: build("qwen3_moe").save_pretrained(folder),
    "mxfp4": lambda folder: save_quantized(folder, "gpt_oss", "mxfp4"),
    "fp8": lambda folder: save_quantized(folder, "qwen3_moe", "fp8_block"),
    "int4": lambda folder: save_compressed(
        build("qwen3_moe"), folder, [group("W4A16", EXPERTS, "re:.*q_proj", group_size=32)]
    ),
    "nvfp4": lambda folder: save_compressed(build("qwen3_moe"), folder, [group("NVFP4A16")]),
}


@pytest.mark.parametrize(
    ("checkpoint", "way"), [("dense", "add_lora"), ("int4", "add_lora"), *((each, "peft") for each in CHECKPOINTS)]
)
def test_a_distributed_config_shards_new_factors(ranks, tmp_path, checkpoint, way):
    CHECKPOINTS[checkpoint](tmp_path)
    ranks.run(train_with_a_distributed_config, tmp_path, way)


def train_in_mixed_precision(folder):
    with packing:
        model, alone = (
            load(folder, torch.bfloat16, fsdp_size=2, fsdp_mixed_precision=True),
            load(folder, torch.bfloat16),
        )
    torch.manual_seed(0)  # each rank saves and loads a copy of one adapter
    add_lora(alone, 2)
    save_lora(disturb(alone), folder / str(dist.get_rank()))
    load_lora(model, folder / str(dist.get_rank()))
    step_both(model, alone, 0.01)
    with pytest.raises(NotImplementedError, match="These experts are sharded"):
        model.model.layers[0].mlp.experts.prepare()


def test_a_distributed_config_with_mixed_precision(ranks, tmp_path):
    CHECKPOINTS["nvfp4"](tmp_path)
    ranks.run(train_in_mixed_precision, tmp_path)


def add_too_late(folder):
    models = [
        shard(load(folder)),
        load(folder, tp_size=2),
        load(folder, tp_size=2, enable_expert_parallel=True),
    ]
    for model in models:
        with pytest.raises(NotImplementedError, match="is distributed already"):
            add_lora(model, 2)
        with pytest.raises(NotImplementedError, match="is distributed already"):
            peft.get_peft_model(model, lora_config())
    with pytest.raises(NotImplementedError, match="is distributed already"):
        add_lora(torch.nn.parallel.DistributedDataParallel(load(folder)), 2)
    for add in (lambda model: add_lora(model, 2), lambda model: peft.get_peft_model(model, lora_config())):
        wrapper = torch.nn.parallel.DistributedDataParallel(load(folder))
        add(wrapper.module)
        with pytest.raises(RuntimeError, match="was added after DistributedDataParallel wrapped"):
            wrapper(TOKENS)
        torch.nn.parallel.DistributedDataParallel(wrapper.module)(TOKENS).logits.sum().backward()


def test_factors_that_nothing_would_synchronise_are_refused(ranks, tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    ranks.run(add_too_late, tmp_path)
