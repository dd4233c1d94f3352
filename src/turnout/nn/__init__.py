"""Modules that own their weights, what pre-training them needs, and LoRA for their experts."""

from .bias_balancer import BiasBalancer
from .expert_parallel import shard_experts
from .experts import ExpertsModule
from .lora import add_lora
from .moe import MoE
from .peft_format import load_lora, save_lora
from .router_stats import RouterStats

__all__ = ["BiasBalancer", "ExpertsModule", "MoE", "RouterStats", "add_lora", "load_lora", "save_lora", "shard_experts"]
