"""torchtitan's own MoE module with the plugin: alone, and with expert parallelism on two gloo ranks."""

from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from support.ranks import Ranks

pytestmark = pytest.mark.skipif(find_spec("torchtitan") is None, reason="needs torchtitan")


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "expert parallel"])
def ranks(request, tmp_path_factory):
    started = Ranks(request.param, tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


def check(name, *args):
    getattr(import_module("support.titan"), name)(*args)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("plain", torch.bfloat16), ("plain", torch.float32), ("gpt_oss", torch.bfloat16), ("postprocess", torch.bfloat16)],
    ids=str,
)
def test_stock_outputs_and_gradients(ranks, kind, dtype):
    ranks.run(check, "match_stock", kind, dtype)


def test_its_type_checker_and_activation_checkpointing(ranks):
    ranks.run(check, "check_types_and_recompute")


def test_what_the_kernels_cannot_do_is_refused(ranks):
    ranks.run(check, "refuse")


def test_a_hook_that_would_never_run_is_refused(ranks):
    ranks.run(check, "refuse_hooks")
