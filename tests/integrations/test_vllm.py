"""The plugin inside vLLM's own MoE layer. Without vLLM, only its switch is tested."""

import sys
import tomllib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from support.ranks import Ranks
from turnout.integrations.vllm import register

HAS_GPU = torch.cuda.is_available()
KINDS = "bf16", "fp8", "mxfp4", "gpt_oss"
on_a_cpu = pytest.mark.skipif(HAS_GPU, reason="on a GPU it would compile many kernels, or need two")


def run_check(name, *args):
    getattr(import_module("support.vllm_checks"), name)(*args)


def started(size, folders):
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    ranks = Ranks(size, folders.mktemp("ranks"), "nccl" if HAS_GPU else "gloo", patience=400)
    yield lambda *args: ranks.run(run_check, *args)
    ranks.stop()


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    yield from started(1, tmp_path_factory)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    yield from started(2, tmp_path_factory)


def test_the_entry_point_touches_vllm_only_when_switched_on(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["vllm.general_plugins"]["turnout"]) is register
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.27.1"))
    monkeypatch.delenv("TURNOUT_VLLM", raising=False)
    register()
    for setting, error, message in (
        ("yes", ValueError, "TURNOUT_VLLM: expected one of '0', '1', got 'yes'"),
        ("1", RuntimeError, r"expected vLLM 0\.26, got 0\.27\.1"),
    ):
        monkeypatch.setenv("TURNOUT_VLLM", setting)
        with pytest.raises(error, match=message):
            register()


@on_a_cpu
@pytest.mark.parametrize("kind", KINDS)
def test_weights_load_and_are_updated_in_place(one_rank, kind):
    one_rank("loads_and_reloads", kind)


@on_a_cpu
@pytest.mark.parametrize(
    "check",
    [
        "experts_can_be_rebalanced",
        "follows_the_layers_options",
        "shared_expert_and_scale_count_once",
        "padding_adds_nothing",
        "uncovered_layers_stay",
        "compiled_graphs_are_kept_apart",
    ],
)
def test_the_layer(one_rank, check):
    one_rank(check)


@on_a_cpu
@pytest.mark.parametrize("expert_parallel", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_vllms_expert_and_tensor_parallelism(two_ranks, kind, expert_parallel):
    two_ranks("ranks_add_up", kind, expert_parallel)


@on_a_cpu
def test_vllms_data_parallelism(two_ranks):
    two_ranks("data_parallel_ranks_keep_their_own_tokens")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8", "gpt_oss"])
def test_a_graph_of_our_kernels_follows_new_weights_and_matches_the_stock_layer(one_rank, kind):
    one_rank("matches_stock_in_a_graph", kind)
