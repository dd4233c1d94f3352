"""What is checked in both serving engines. `engine` is `vllm_layers` or `sglang_layers`."""

import logging
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import turnout
from support.engine_kinds import DEVICE, random_experts
from support.hardware import HAS_GPU
from turnout import reference, testing
from turnout.convert.prepare import pack
from turnout.integrations.serving import parameters

SIZES = 6, 256, 256


def batch(experts, tokens=9, seed=0):
    x = testing.random_rows(tokens, experts.hidden_size, device=DEVICE, seed=seed)
    return 3 * x, testing.random_rows(tokens, experts.num_experts, dtype=torch.float32, device=DEVICE, seed=seed + 1)


def is_ours(routed):
    return hasattr(routed.quant_method, "run_turnout")


def assert_matches_oracle(layer, experts):
    assert is_ours(layer.routed)
    x, logits = batch(experts)
    limit = testing.error_limit(experts, precision="fast" if HAS_GPU else "high")
    expected = reference.moe(x, logits, layer.router, experts)  # first, as an engine may overwrite x
    testing.assert_rows_close(layer(x, logits), expected, limit=limit)


def as_on(gpu):
    """On a CPU, repacks 4-bit weights as on "hopper", or leaves them as on any "other"."""
    return nullcontext() if HAS_GPU or gpu == "other" else mock.patch.object(parameters, "prepare", pack)


@contextmanager
def logged(engine):
    logger, handler, lines = logging.getLogger(engine.LOGGER), mock.Mock(level=logging.INFO), []
    handler.handle.side_effect = lambda record: lines.append(record.getMessage())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


def addresses(module):
    return {name: parameter.data_ptr() for name, parameter in module.named_parameters()}


def loads_and_reloads(engine, kind, gpu, sizes=SIZES):
    first, second, third = (random_experts(kind, sizes, seed=seed) for seed in range(3))
    with logged(engine) as lines, as_on(gpu):
        layer = engine.Layer(kind, first).load(first)
        assert lines == [f"{engine.PREFIX} runs on Turnout, with {first.down.format} weights"]
        assert_matches_oracle(layer, first)
        before = addresses(layer.routed)
        for experts in (second, third):
            layer.reload(experts)
            assert_matches_oracle(layer, experts)
        layer.process()
    assert addresses(layer.routed) == before
    assert_matches_oracle(layer, third)

    format = layer.routed.quant_method.turnout_parameters.experts().down.format
    assert format.endswith("_packed") == (gpu == "hopper" and first.down.data.dtype == torch.uint8)
    if format in ("dense", "fp8_block", "mxfp4"):
        layer.copy_in(first)
        assert_matches_oracle(layer, first)
    else:
        with pytest.raises(RuntimeError, match=f"Turnout has repacked this layer's {first.down.format} weights"):
            layer.copy_in(first)
        assert_matches_oracle(layer, third)


def assert_stays(engine, kind, experts, reason, **options):
    with logged(engine) as lines:
        layer = engine.Layer(kind, experts, **options)
    assert not is_ours(layer.routed) and len(lines) == 1, lines
    assert lines[0].startswith(f"{engine.PREFIX} stays with ") and reason in lines[0], lines
    return layer


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return {event.key for event in profile.key_averages()}


def expected_kernels(layer, x, logits):
    held = layer.routed.quant_method.turnout_parameters.experts()
    x = torch.nn.functional.pad(x, (0, held.hidden_size - x.shape[1]))
    return set(turnout.explain(x, turnout.route(logits, layer.router), held).kernels)


def follows_a_reload_in_a_graph(engine, kind):
    first, second = (random_experts(kind, (8, 256, 256), seed=seed) for seed in (0, 1))
    layer, (x, logits) = engine.Layer(kind, first).load(first), batch(first)
    layer(x, logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = layer(x, logits)
    layer.reload(second)
    for old, new in zip((x, logits), batch(first, seed=7), strict=True):
        old.copy_(new)
    assert set() < expected_kernels(layer, x, logits) <= kernels_of(graph.replay)
    testing.assert_rows_close(y, reference.moe(x, logits, layer.router, second), limit=testing.error_limit(second))
