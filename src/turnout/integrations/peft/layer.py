"""PEFT's layer for one projection of the experts."""

from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import layer as stock

from ...errors import bad_value
from ...nn.libraries import Loras, Site
from ...nn.lora import site_of
from ...nn.peft_format import from_matrices
from ...weights import Experts, Lora
from ..huggingface import runs_on_turnout
from .configs import note_adapted


class ParamWrapper(stock.ParamWrapper):
    """Hands its factors to the experts with each call, where PEFT's own would add BA to their weights.

    All else is PEFT's, which finds these layers by the name of their class.
    """

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: LoraConfig, **options: Any) -> None:
        super().update_layer(adapter_name, r, lora_alpha, config, **options)
        note_adapted(config, {self.parameter_name: self.site.is_input_major})

    def forward(self, x: torch.Tensor, *args: Any, loras: Loras | None = None, **options: Any) -> torch.Tensor:
        if not runs_on_turnout(self.get_base_layer()):
            if self.site.is_quantized:
                raise bad_value("experts_implementation", "'turnout', which alone applies this LoRA", "another")
            return super().forward(x, *args, **options)
        self._check_forward_args(x, *args, **options)
        options.pop("adapter_names", None)
        return self.base_layer(x, *args, loras=self._with_own(loras), **options)

    def as_experts(self, loras: Loras | None = None) -> Experts:
        """`turnout.nn.MoE` asks for this, and does not call its experts."""
        return self.base_layer.as_experts(self._with_own(loras))  # type: ignore[operator]

    def _with_own(self, loras: Loras | None) -> Loras:
        if self.disable_adapters and self.merged:
            self.unmerge()
        lora = None if self.disable_adapters or self.merged else active_lora(self)
        return {**(loras or {}), **({} if lora is None else {self.parameter_name: lora})}

    @property
    def site(self) -> Site:
        site = site_of(self.get_base_layer())
        assert site is not None
        return site

    def get_param(self) -> torch.Tensor:
        """PEFT takes the factors' sizes, device and dtype from this, and those of codes would mislead it."""
        site = self.site
        if not site.is_quantized:
            return super().get_param()
        dense = torch.empty((), dtype=torch.float32, device=site.device).expand(site.shapes[self.parameter_name])
        return dense.mT if getattr(site.module, "is_transposed", False) else dense  # PEFT reads that attribute too

    def check_mergeable(self, adapter_names: list[str] | None) -> None:
        names = self.active_adapters if adapter_names is None else adapter_names
        if self.site.is_quantized and any(name in self.lora_A for name in names):
            raise NotImplementedError(
                "LoRA is not merged into quantised experts, as rounding would lose most of it. Run the adapter as it "
                "is, or merge it into the dense model: turnout.integrations.transformers.dequantize_experts("
                "model.get_base_model()) makes this one dense."
            )

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        self.check_mergeable(adapter_names)
        super().merge(safe_merge, adapter_names)


def active_lora(layer: stock.ParamWrapper, read: Any = lambda weight: weight) -> Lora | None:
    """Several active adapters make one LoRA, with the sum of their ranks."""
    loras = [
        from_matrices(
            read(layer.lora_A[name].weight), read(layer.lora_B[name].weight), layer.num_experts, layer.scaling[name]
        )
        for name in layer.active_adapters
        if name in layer.lora_A
    ]
    if len(loras) < 2:
        return loras[0] if loras else None
    return Lora(torch.cat([lora.a for lora in loras], 1), torch.cat([lora.b * lora.scale for lora in loras], 2))
