"""Records hold what the caller gave them: tensors that may change afterwards, and numbers of any class."""

import enum

import numpy as np
import pytest
import torch

import turnout
from support.cases import FP16, Case, Problem
from support.gradients import adapted
from turnout import Activation, Lora, Placement, Router, reference, testing

CHANGES = {
    "cast": lambda tensor: tensor.to(torch.float64 if tensor.is_floating_point() else torch.int16),
    "resized": lambda tensor: tensor[1:],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("format", ["dense", "int4", "nvfp4"])
def test_any_tensor_that_no_longer_agrees_is_refused(format, change, device):
    problem = Problem(Case(format, format, experts={"bias": True}, shared={"size": 64}, placement="map"), device)
    problem.experts = adapted(problem.experts, 4)
    for tensor in problem.experts.tensors():
        before, tensor.data = tensor.data, CHANGES[change](tensor.data)
        with pytest.raises(
            (TypeError, ValueError), match=r"^(experts: a tensor was cast, moved or resized|x: expected)"
        ):
            problem.run()
        tensor.data = before


@pytest.mark.parametrize("compiled", [False, True])
def test_one_of_two_weights_cast_is_refused_and_both_are_computed(compiled, backend, device):
    problem = Problem(Case("bf16"), device, backend, tokens=2)
    torch.compiler.reset()
    run = torch.compile(problem.run, backend="aot_eager") if compiled else problem.run
    problem.check(run())
    gate_up, down = problem.experts.tensors()
    gate_up.data = gate_up.data.to(FP16)
    with pytest.raises(TypeError, match=r"gate_up: expected dense in torch\.bfloat16"):
        run()
    down.data, problem.x = down.data.to(FP16), problem.x.to(FP16)
    problem.check(run())


@pytest.mark.gpu
def test_a_weight_that_was_offloaded_is_refused(device):
    problem = Problem(Case("bf16"), device)
    problem.run()
    problem.experts.gate_up.data.data = problem.experts.gate_up.data.cpu()
    for operation in (turnout.moe, turnout.explain):
        with pytest.raises(ValueError, match="gate_up: expected device cuda"):
            operation(*problem.args)


def test_grouped_mm_checks_its_weight_again(device):
    weight = testing.random_weight(2, 32, 32, format="fp8_block", device=device)
    weight.scale.data = weight.scale.half()
    with pytest.raises(TypeError, match=r"weight: a tensor was cast.*scale: expected dtype torch\.float32"):
        turnout.grouped_mm(testing.random_rows(1, 32, device=device), weight, torch.zeros(1, 1, device=device).int())


class Number(enum.IntEnum):
    TWO, SIX = 2, 6


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "kind", [enum.StrEnum, lambda name, members: enum.Enum(name, members, type=str)], ids=["new", "old"]
)
def test_subclasses_of_numbers_and_strings(kind, training, backend, device):
    words = "silu sigmoid gate_up output dense fast before torch triton hopper".split()  # noqa: SIM905
    word = kind("Word", {each: each for each in words})
    problem = Problem(Case("bf16"), device, tokens=2)
    gate_up, down = problem.experts.tensors()
    lora = adapted(problem.experts, 16).down.lora
    experts = turnout.Experts(
        turnout.Weight(gate_up, word.dense),
        turnout.Weight(down, lora=Lora(lora.a, lora.b, np.sqrt(0.25)) if training else None),
        activation=Activation(word.silu, limit=np.float64(9), clamp=word.before),
        layout=word.gate_up,
        weight_on=word.output,
        placement=Placement(total=Number.SIX),
    )
    arguments = (
        problem.x.requires_grad_(training),
        problem.logits,
        Router(Number.TWO, score=word.sigmoid, scale=np.sqrt(2)),
        experts,
    )
    actual = turnout.moe(*arguments, precision=word.fast, backend=word[backend])
    testing.assert_rows_close(actual.detach(), reference.moe(*arguments).detach())
    if training:
        assert torch.autograd.grad(actual.sum(), problem.x)[0].any()
