"""The plugin inside SGLang's own MoE layer and loaders."""

import pytest

from support.engine_kinds import KINDS
from support.engine_ranks import on_a_cpu, ranks_fixture

COVERED = [kind for kind in KINDS if kind != "int4_zero_points"]
one_rank, two_ranks = ranks_fixture("sglang", 1), ranks_fixture("sglang", 2)


@on_a_cpu
@pytest.mark.parametrize("gpu", ["hopper", "other"])
@pytest.mark.parametrize("kind", COVERED)
def test_weights_load_and_are_updated_in_place(one_rank, kind, gpu):
    one_rank("loads_and_reloads", kind, gpu)


@on_a_cpu
@pytest.mark.parametrize("gpu", ["hopper", "other"])
@pytest.mark.parametrize("kind", COVERED)
def test_an_update_may_leave_tensors_out(one_rank, kind, gpu):
    one_rank("an_update_may_leave_tensors_out", kind, gpu)


@on_a_cpu
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8_channel", "int4", "gpt_oss", "compressed_nvfp4"])
def test_a_model_loads_from_disk_and_reloads(one_rank, tmp_path, kind):
    one_rank("a_model_loads_and_reloads", tmp_path, kind)


@on_a_cpu
@pytest.mark.parametrize(
    "check", ["follows_the_layers_options", "the_routed_scale_counts_once", "uncovered_layers_stay"]
)
def test_the_layer(one_rank, check):
    one_rank(check)


@on_a_cpu
@pytest.mark.parametrize("kind", COVERED)
@pytest.mark.parametrize("expert_parallel", [True, False])
def test_sglangs_expert_and_tensor_parallelism(two_ranks, kind, expert_parallel):
    two_ranks("ranks_add_up", kind, expert_parallel)


@on_a_cpu
def test_shares_that_cut_blocks(two_ranks):
    two_ranks("shares_may_cut_fp8_blocks")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8", "gpt_oss", "awq", "nvfp4"])
def test_a_graph_of_our_kernels_follows_new_weights(one_rank, kind):
    one_rank("follows_a_reload_in_a_graph", kind)
