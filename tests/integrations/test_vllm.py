"""The plugin inside vLLM's own MoE layer and loaders. `.ci/run` runs this on each tested release."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest

from support.engine_kinds import KINDS
from support.engine_ranks import on_a_cpu, ranks_fixture

IS_OLDER = find_spec("vllm") is not None and version("vllm").startswith("0.26.")
COVERED = ["bf16", "fp8", "mxfp4", "gpt_oss"] if IS_OLDER else list(KINDS)
WAYS = ["layerwise"] if IS_OLDER else ["layerwise", "direct"]
not_older = pytest.mark.skipif(IS_OLDER, reason="vLLM 0.26 has no such thing")
one_rank, two_ranks = ranks_fixture("vllm", 1), ranks_fixture("vllm", 2)


@on_a_cpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("gpu", ["hopper", "other"])
@pytest.mark.parametrize("kind", COVERED)
def test_weights_load_and_are_updated_in_place(one_rank, kind, gpu, way):
    one_rank("loads_and_reloads", kind, gpu, way)


@on_a_cpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", COVERED)
def test_a_model_loads_from_disk_and_reloads(one_rank, tmp_path, kind, way):
    one_rank("a_model_loads_and_reloads", tmp_path, kind, way)


@on_a_cpu
@not_older
@pytest.mark.parametrize("format", ["Standard", "PaddedStandard", "BatchedExperts"])
@pytest.mark.parametrize("kind", COVERED)
def test_the_modular_kernels_activation_formats(one_rank, format, kind):
    one_rank("takes_rows_as", format, kind)


@on_a_cpu
@pytest.mark.parametrize("kind", COVERED)
def test_experts_can_be_rebalanced(one_rank, kind):
    one_rank("experts_can_be_rebalanced", kind)


@on_a_cpu
@pytest.mark.parametrize(
    "check",
    [
        "follows_the_layers_options",
        "shared_expert_and_scale_count_once",
        "padding_adds_nothing",
        "uncovered_layers_stay",
        "compiled_graphs_are_kept_apart",
        "an_untested_release_is_checked",
        pytest.param("gptq_uses_the_biases_that_are_loaded", marks=not_older),
    ],
)
def test_the_layer(one_rank, check):
    one_rank(check)


@on_a_cpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("expert_parallel", [True, False])
@pytest.mark.parametrize("kind", COVERED)
def test_vllms_expert_and_tensor_parallelism(two_ranks, kind, expert_parallel, way):
    two_ranks("ranks_add_up", kind, expert_parallel, way)


@on_a_cpu
@not_older
def test_shares_that_cut_blocks_and_groups(two_ranks):
    two_ranks("shares_may_cut_fp8_blocks_but_not_groups")


@on_a_cpu
def test_vllms_data_parallelism(two_ranks):
    two_ranks("data_parallel_ranks_keep_their_own_tokens")


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [kind for kind in ("bf16", "fp8", "gpt_oss", "awq", "nvfp4") if kind in COVERED])
def test_a_graph_of_our_kernels_follows_new_weights(one_rank, kind, way):
    one_rank("follows_a_reload_in_a_graph", kind, way)
