"""vLLM's own MoE layer, filled through its own loaders with the weights of an `Experts`. Needs a process group."""

import os
import sys
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import torch.distributed as dist
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


class NoGpu(Platform):
    """What vLLM's layer asks of a platform. Its CUDA build has none for a CPU."""

    _enum, device_type, device_name, dispatch_key, dist_backend = PlatformEnum.CPU, "cpu", "cpu", "CPU", "gloo"

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm_layers.Communicator"


if not HAS_GPU:
    vllm.platforms._current_platform = NoGpu()
if not any(Path(vllm.__file__).parent.glob("vllm_flash_attn/*.so")):  # imported beside the MoE layer, but not used
    sys.modules["vllm.vllm_flash_attn._vllm_fa2_C"] = ModuleType("_vllm_fa2_C")
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # or vLLM requantises FP8 weights

from vllm import distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoE, RoutedExperts, unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle
from vllm.model_executor.layers.quantization import fp8, mxfp4
from vllm.model_executor.model_loader import reload
from vllm.v1.worker.workspace import init_workspace_manager

from turnout import (
    Router,
    reference,
    testing,
)
from turnout.integrations.vllm import (
    coverage,
    register,
)

STOCK_CHOICE = RoutedExperts._get_quant_method
_BLOCKS = {"is_checkpoint_fp8_serialized": True, "weight_block_size": [128, 128]}
GPT_OSS = {"activation": "gpt_oss", "layout": "interleaved", "bias": True}
# For random_experts, vLLM's quantisation, and for its layer.
KINDS = {
    "bf16": ({}, lambda: None, {}),
    "fp8": ({"format": "fp8_block"}, lambda: fp8.Fp8Config(**_BLOCKS), {}),
    "mxfp4": ({"format": "mxfp4"}, lambda: fp8.Fp8Config(**_BLOCKS, store_dtype="mxfp4"), {}),
    "gpt_oss": ({"format": "mxfp4", **GPT_OSS}, mxfp4.GptOssMxfp4Config, {"activation": "swigluoai", "has_bias": True}),
}


class Communicator(CpuCommunicator):
    """With the two collectives of data parallelism that vLLM has only for GPUs."""

    def all_gatherv(self, tensors, dim, sizes):
        everyone = [None] * self.world_size
        dist.all_gather_object(everyone, tensors, self.device_group)
        return [torch.cat(parts, dim) for parts in zip(*everyone, strict=True)]

    def reduce_scatterv(self, tensor, dim, sizes):
        return self.all_reduce(tensor).split(sizes, dim)[self.rank_in_group]


def random_experts(kind, sizes, **options):
    return testing.random_experts(*sizes, device=DEVICE, **KINDS[kind][0] | options)


class Layer:
    def __init__(self, kind, experts, *, top_k=2, plugin=True, parallel=None, configure=None, **options):
        self.kind, self.router, self.config = kind, Router(top_k), _config(**parallel or {})
        _start(self.config.parallel_config.data_parallel_size)
        if configure is not None:
            configure(self.config)
        options = {"quant_config": KINDS[kind][1](), "params_dtype": torch.bfloat16} | KINDS[kind][2] | options
        if not HAS_GPU:
            options["custom_routing_function"] = self._route_without_kernels
        sizes = experts.num_experts, top_k, experts.hidden_size, experts.intermediate_size
        with set_current_vllm_config(self.config), DEVICE, _choosing(plugin):
            self.runner = FusedMoE(*sizes, prefix="model.layers.3.mlp.experts", **options)
            reload.record_metadata_for_reloading(self.runner)
        self.routed = self.runner.routed_experts

    def load(self, experts):
        with set_current_vllm_config(self.config):
            self.copy_in(experts)
            self.routed.quant_method.process_weights_after_loading(self.routed)
            self.runner.maybe_init_modular_kernel()
        return self

    def reload(self, experts):
        """What vLLM does when a trainer sends it new weights."""
        with set_current_vllm_config(self.config):
            reload.initialize_layerwise_reload(self.runner)
            self.copy_in(experts)
            reload.finalize_layerwise_reload(self.runner, None)

    def copy_in(self, experts):
        scale = "weight_scale_inv" if experts.down.format == "fp8_block" else "weight_scale"
        for stem, weight in (("w13", experts.gate_up), ("w2", experts.down)):
            for leaf, tensor in (("weight", weight.data), (scale, weight.scale), ("bias", weight.bias)):
                if tensor is not None:
                    self._copy_tensor(f"{stem}_{leaf}", tensor)

    def __call__(self, x, logits, **context):
        with torch.inference_mode(), set_forward_context(None, self.config, num_tokens=len(x), **context):
            return self.runner(x, logits)

    def _copy_tensor(self, name, tensor):
        def load(part, shard, expert):
            parameter = getattr(self.routed, name)
            parameter.weight_loader(parameter, part, name, shard, expert)

        if self.kind == "gpt_oss":
            return load(self._gpt_oss_part(name, tensor), None, None)
        for expert, matrix in enumerate(tensor):
            shards = ("w2",) if name.startswith("w2") else ("w1", "w3")[: 1 + self.routed.activation.is_gated]
            for shard, part in zip(shards, matrix.chunk(len(shards)), strict=True):
                load(part, shard, expert)

    def _gpt_oss_part(self, name, tensor):
        """That model cuts each rank's part itself, in whole groups of 32 channels."""
        moe, places = self.routed.moe_config, self.routed.expert_map
        if places is not None:
            return tensor[places >= 0]
        if name == "w2_bias":
            return tensor * (moe.tp_rank == 0)
        axis = 1 if name.startswith("w13") else 2
        groups = tensor.unflatten(axis, (moe.intermediate_size // 32, -1))
        return groups.chunk(moe.tp_size, axis)[moe.tp_rank].flatten(axis, axis + 1)

    def _route_without_kernels(self, gating_output, **_):
        routing = reference.route(gating_output, self.router)
        return routing.weights.float(), routing.expert_ids.int()


def _config(**parallel):
    config = VllmConfig(parallel_config=ParallelConfig())
    vars(config.parallel_config).update(parallel)  # afterwards, as the process group is there already
    if config.parallel_config.data_parallel_size > 1:
        config.parallel_config.data_parallel_rank = dist.get_rank()
    return config


@lru_cache(maxsize=1)
def _start(data_parallel):
    with mock.patch.dict(os.environ, TURNOUT_VLLM="1"):
        register()
    with set_current_vllm_config(_config()):
        distributed.init_distributed_environment(local_rank=0, backend=dist.get_backend())
    with set_current_vllm_config(_config(data_parallel_size=data_parallel)):
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel(dist.get_world_size() // data_parallel)
    if HAS_GPU:
        init_workspace_manager(DEVICE)


@contextmanager
def _choosing(plugin):
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(oracle, "_user_moe_activation_override", lambda: None))  # needs a model
        if not plugin:
            patches.enter_context(mock.patch.object(RoutedExperts, "_get_quant_method", STOCK_CHOICE))
        if not HAS_GPU:  # vLLM has no kernel to choose, and Turnout has its PyTorch backend
            patches.enter_context(mock.patch.object(coverage, "_check_device"))
            patches.enter_context(mock.patch.object(moe_config, "current_platform"))  # it wants a gate, on a CPU
            for module, name in (
                (unquantized_fused_moe_method, "select_unquantized_moe_backend"),
                (fp8, "select_fp8_moe_backend"),
                (mxfp4, "select_mxfp4_moe_backend"),
                (mxfp4, "select_deepseek_v4_mxfp4_moe_backend"),
            ):
                patches.enter_context(mock.patch.object(module, name, return_value=(None, mock.Mock())))
        yield
