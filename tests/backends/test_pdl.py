"""The switch that turns programmatic dependent launch off."""

import pytest
import torch

import turnout
from support.cases import CASES, Problem, plain
from support.compiler import GPUS
from turnout import device as devices
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import launches


@pytest.mark.parametrize("pdl", [False, True])
def test_no_kernel_starts_early_when_it_is_off(pdl):
    early = set()
    for case in CASES:
        problem = Problem(case, torch.device("meta"))
        call = describe(turnout.moe, *problem.args, **problem.options)
        for tokens in (1, 5000):
            early |= {
                each.name
                for each in launches(call, GPUS[90]._replace(pdl=pdl), tokens)
                if each.options.get("launch_pdl")
            }
    assert early >= {"hopper_tiled_gemm", "streamed_up", "grouped_gemm"} if pdl else not early


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 45])
def test_the_variable_turns_it_off_and_changes_no_bit(tokens, device, monkeypatch, request):
    problem = Problem(plain("dense", None), device, tokens=tokens)
    expected = problem.run()
    request.addfinalizer(devices._describe.cache_clear)
    devices._describe.cache_clear()
    monkeypatch.setenv("TURNOUT_PDL", "no")
    with pytest.raises(ValueError, match="TURNOUT_PDL: expected one of '0', '1'"):
        problem.run()
    monkeypatch.setenv("TURNOUT_PDL", "0")
    assert not devices.gpu_of(device).pdl and torch.equal(problem.run(), expected)
