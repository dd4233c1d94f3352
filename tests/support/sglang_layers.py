"""SGLang's own MoE layer, filled through its own loaders with the weights of an `Experts`. Needs a process group."""

import os
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import lru_cache, partial
from importlib.metadata import EntryPoint
from unittest import mock

import torch
import torch.distributed as dist
from sglang.srt import plugins, runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe import utils as moe_utils
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.server_args import ServerArgs

from support.engine_kinds import DEVICE, KINDS, checkpoint, gpt_oss_share
from support.hardware import HAS_GPU
from turnout import Router, reference
from turnout.integrations.sglang import coverage

LOGGER, PREFIX = "sglang.turnout", "model.layers.3.mlp.experts"
QUANTIZATION_METHODS.setdefault("mxfp4", Mxfp4Config)  # SGLang lists it only beside a GPU
_CONFIGS = QUANTIZATION_METHODS | {
    "gptq": QUANTIZATION_METHODS["gptq_marlin"],
    "awq": QUANTIZATION_METHODS["awq_marlin"],
    "modelopt": QUANTIZATION_METHODS["modelopt_fp4"],
}
_ON_MARLIN = "gpt_oss", "nvfp4"  # as SGLang decides for them on Hopper
_SHARDS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def quantization(config):
    return config and _CONFIGS[config["quant_method"]].from_config(deepcopy(config) | {"packed_modules_mapping": {}})


class Layer:
    def __init__(self, kind, experts, *, top_k=2, plugin=True, server=None, **options):
        self.kind, self.router = kind, Router(top_k)
        start_for(kind, **server or {})
        config = KINDS["compressed_mxfp4" if kind == "mxfp4" else kind].config  # which has two methods here
        options["serves_fused_mxfp4"] = kind != "compressed_mxfp4"
        if kind == "gpt_oss":
            options |= {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
        sizes = experts.num_experts, experts.hidden_size, experts.intermediate_size
        with DEVICE, choosing(plugin):
            options = {"quant_config": quantization(config), "params_dtype": torch.bfloat16} | options
            # Its kernels would otherwise write the result over x.
            self.routed = FusedMoE(*sizes, 3, top_k, prefix=PREFIX, reduce_results=True, inplace=False, **options)
        self._top_k = TopK(top_k, layer_id=3)
        self._top_k.bind_runner_backend(self.routed.runner_backend)

    def load(self, experts):
        self.copy_in(experts)
        self.process()
        return self

    def process(self):
        DefaultModelLoader.postprocess_weights(self.routed, DEVICE)

    def restore(self):
        DefaultModelLoader.restore_weights_before_loading(self.routed, DEVICE)

    def reload(self, experts):
        """What SGLang does between begin_weight_update and end_weight_update."""
        self.restore()
        self.load(experts)

    def copy_in(self, experts, only=""):
        """`only` is how the names of the tensors to load begin."""
        layer = self.routed
        if self.kind == "gpt_oss":
            held = slice(layer.moe_ep_rank * layer.num_local_experts, (layer.moe_ep_rank + 1) * layer.num_local_experts)
            share = gpt_oss_share(
                experts, held=held, rank=layer.moe_tp_rank, ranks=layer.moe_tp_size, bias="weight_bias"
            )
            loads = [(name, tensor, None, None) for name, tensor in share]
        else:
            shards = _SHARDS if layer.moe_runner_config.is_gated else _SHARDS | {"up_proj": "w1"}
            stored = [
                (*name.split("."), each) for name, each in checkpoint(self.kind, experts) if name.startswith(only)
            ]
            loads = [
                (f"{'w2' if projection == 'down_proj' else 'w13'}_{leaf}", tensor, shards[projection], int(expert))
                for expert, projection, leaf, tensor in stored
            ]
        for name, tensor, shard, expert in loads:
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, name, shard, expert)

    @torch.inference_mode()
    @mock.patch("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: DEVICE)
    def __call__(self, x, logits):
        if HAS_GPU:
            return self.routed(x, self._top_k(x, logits))
        routing = reference.route(logits, self.router)
        return self.routed(x, StandardTopKOutput(routing.weights.float(), routing.expert_ids.int(), logits))


def start_for(kind, **server):
    _start(**{"moe_runner_backend": "marlin" if kind in _ON_MARLIN else "auto"} | server)
    runtime_context.get_flags().moe.runner_backend_explicit = "moe_runner_backend" in server


@lru_cache(maxsize=1)
def _start(**server):
    entry = EntryPoint("turnout", "turnout.integrations.sglang:register", plugins.GENERAL_PLUGINS_GROUP)
    with (
        mock.patch.dict(os.environ, TURNOUT_SGLANG="1"),
        mock.patch.object(plugins, "entry_points", return_value=[entry]),
    ):
        plugins.load_plugins()
    if parallel_state.model_parallel_is_initialized():
        parallel_state.destroy_model_parallel()
    runtime_context.reset_context()
    arguments = ServerArgs(**{"model_path": "dummy", "device": DEVICE.type, "tp_size": dist.get_world_size()} | server)
    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=dist.get_rank()))
    parallel_state.init_distributed_environment(
        dist.get_world_size(), dist.get_rank(), local_rank=0, backend=dist.get_backend()
    )
    runtime_context.get_parallel().override_permanently(world_group=parallel_state.get_world_group())
    with_collectives_of_torch = partial(
        parallel_state.init_model_parallel_group, use_pynccl=False, use_custom_allreduce=False
    )
    with mock.patch.object(parallel_state, "init_model_parallel_group", with_collectives_of_torch):
        parallel_state.initialize_model_parallel(backend=dist.get_backend())
    moe_utils.initialize_moe_config()


@contextmanager
def choosing(plugin=True):
    with ExitStack() as patches:
        if not plugin:
            patches.enter_context(mock.patch.object(FusedMoE, "__init__", FusedMoE.__init__.__wrapped__))
        if not HAS_GPU:  # Turnout has its PyTorch backend
            patches.enter_context(mock.patch.object(coverage, "_check_device"))
            patches.enter_context(mock.patch("sglang.srt.layers.quantization.awq.awq.verify_marlin_supported"))
        yield
