"""vLLM's own MoE layer, filled through its own loaders with the weights of an `Experts`. Needs a process group."""

import os
import re
import sys
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

HAS_GPU = torch.cuda.is_available()


class NoGpu(Platform):
    """What vLLM's layer asks of a platform. Its CUDA build has none for a CPU."""

    _enum, device_type, device_name, dispatch_key, dist_backend = PlatformEnum.CPU, "cpu", "cpu", "CPU", "gloo"

    @classmethod
    def get_device_communicator_cls(cls):
        return f"{__name__}.Communicator"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"  # built for a model, but never called


if not HAS_GPU:
    vllm.platforms._current_platform = NoGpu()
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # or vLLM requantises FP8 weights

from vllm import distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.engine.arg_utils import EngineArgs  # noqa: F401
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model, reload  # noqa: F401
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.v1.worker.workspace import init_workspace_manager

from support.engine_kinds import DEVICE, KINDS, checkpoint, gpt_oss_share
from turnout import Router, reference
from turnout.integrations.vllm import coverage, register

IS_OLDER = not hasattr(fused_moe.oracle.base, "make_moe_kernel")
LOGGER, PREFIX = "vllm.turnout", "model.layers.3.mlp.experts"
_STOCK_CHOICE = RoutedExperts._get_quant_method
_METHODS = {"mxfp4": "gpt_oss_mxfp4", "gptq": "auto_gptq", "awq": "auto_awq", "modelopt": "modelopt_fp4"}
_CHOOSER = re.compile(r"select_\w+_moe_backend|dispatch_cpu_unquantized_gemm")
_MODEL = SimpleNamespace(dtype=torch.bfloat16, quantization=None, word_embeddings_untied_by_checkpoint=False)


class Communicator(CpuCommunicator):
    """With the collectives of data parallelism that vLLM has only for GPUs."""

    def all_gatherv(self, tensors, dim, sizes):
        everyone = [None] * self.world_size
        dist.all_gather_object(everyone, tensors, self.device_group)
        return [torch.cat(parts, dim) for parts in zip(*everyone, strict=True)]

    def reduce_scatterv(self, tensor, dim, sizes):
        return self.all_reduce(tensor).split(sizes, dim)[self.rank_in_group]


def quantization(config):
    method = config and config["quant_method"]
    return config and get_quantization_config(_METHODS.get(method, method)).from_config(deepcopy(config))


class Layer:
    def __init__(self, kind, experts, *, top_k=2, plugin=True, parallel=None, configure=None, **options):
        self.kind, self.config = kind, _config(**parallel or {})
        self.router = Router(top_k, renormalize=options.get("renormalize", True))
        start(self.config.parallel_config.data_parallel_size)
        if configure is not None:
            configure(self.config)
        if kind == "gpt_oss":
            options |= {"activation": "swigluoai", "has_bias": True}
        if experts.layout == "up":
            options["ckpt_names"] = "up_proj", "down_proj", "" if IS_OLDER else None
        if not HAS_GPU:
            options["custom_routing_function"] = self._route_without_kernels
        sizes = experts.num_experts, top_k, experts.hidden_size, experts.intermediate_size
        with set_current_vllm_config(self.config), DEVICE, choosing(plugin):
            options = {"quant_config": quantization(KINDS[kind].config), "params_dtype": torch.bfloat16} | options
            make = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
            self.runner = make(*sizes, prefix=PREFIX, **options)
            reload.record_metadata_for_reloading(self.runner)
        self.routed = self.runner.routed_experts

    def load(self, experts):
        with set_current_vllm_config(self.config):
            self.copy_in(experts)
            self.process()
            if hasattr(self.runner, "maybe_init_modular_kernel"):
                self.runner.maybe_init_modular_kernel()
        return self

    def process(self):
        with set_current_vllm_config(self.config):
            process_weights_after_loading(self.runner, _MODEL, DEVICE)

    def reload(self, experts):
        with set_current_vllm_config(self.config), updating(self.runner, _MODEL):
            self.copy_in(experts)

    def copy_in(self, experts):
        if self.kind != "gpt_oss":
            return list(self.runner.load_weights(checkpoint(self.kind, experts)))
        moe, places = self.routed.moe_config, self.routed.expert_map
        held = slice(None) if places is None else places >= 0
        for name, tensor in gpt_oss_share(experts, held=held, rank=moe.tp_rank, ranks=moe.tp_size):
            parameter = getattr(self.routed, name)
            parameter.weight_loader(parameter, tensor, name, None, None)

    def __call__(self, x, logits, **context):
        with torch.inference_mode(), set_forward_context(None, self.config, num_tokens=len(x), **context):
            return self.runner(x, logits)

    def _route_without_kernels(self, gating_output, **_):
        routing = reference.route(gating_output, self.router)
        return routing.weights.float(), routing.expert_ids.int()


@contextmanager
def updating(model, model_config):
    """What vLLM does around a trainer's new weights, layer by layer or directly."""
    if IS_OLDER:
        reload.initialize_layerwise_reload(model)
        yield
        reload.finalize_layerwise_reload(model, model_config)
    else:
        reload.start_reload(model)
        assert reload.direct.direct_reload_active(model) == (os.environ.get("VLLM_RELOAD_MODE") == "direct")
        yield
        reload.finish_reload(model, model_config, DEVICE)


def _config(**parallel):
    config = VllmConfig(parallel_config=ParallelConfig())
    vars(config.parallel_config).update(parallel)  # afterwards, as the process group is there already
    if config.parallel_config.data_parallel_size > 1:
        config.parallel_config.data_parallel_rank = dist.get_rank()
    config.scheduler_config.max_num_batched_tokens = 4096
    return config


@lru_cache(maxsize=1)
def start(data_parallel=1):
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
def choosing(plugin=True):
    with ExitStack() as patches:
        oracle = import_module(f"{fused_moe.__name__}.oracle.mxfp4")
        patches.enter_context(mock.patch.object(oracle, "_user_moe_activation_override", lambda: None))  # needs a model
        if not plugin:
            patches.enter_context(mock.patch.object(RoutedExperts, "_get_quant_method", _STOCK_CHOICE))
        if not HAS_GPU:  # vLLM has no kernel to choose, and Turnout has its PyTorch backend
            patches.enter_context(mock.patch.object(coverage, "_check_device"))
            patches.enter_context(mock.patch.object(moe_config, "current_platform"))  # it wants a gate, on a CPU
            patches.enter_context(
                mock.patch.object(NoGpu, "get_device_capability", return_value=DeviceCapability(9, 0))
            )
            for module, name in _choosers():
                patches.enter_context(mock.patch.object(module, name, return_value=(mock.Mock(), mock.Mock)))
        yield


@lru_cache(maxsize=1)
def _choosers():
    """Each place where vLLM's layers have imported a function that chooses a kernel."""
    folder = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
    get_quantization_config("fp8")
    for scheme in () if IS_OLDER else ("w8a8_fp8", "wna16", "w4a4_nvfp4"):
        import_module(f"{folder}.compressed_tensors_moe_{scheme}")
    modules = [module for name, module in sys.modules.items() if name.startswith("vllm.model_executor.layers.")]
    return [(each, name) for each in modules for name in vars(each) if _CHOOSER.fullmatch(name)]
