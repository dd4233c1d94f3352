"""Modules that own their weights, and LoRA for their experts."""

from .adapters import add_lora
from .experts import ExpertsModule
from .moe import MoE
from .peft_format import load_lora, save_lora

__all__ = ["ExpertsModule", "MoE", "add_lora", "load_lora", "save_lora"]
