"""Carries the factors of `add_lora` through `save_pretrained` and `from_pretrained`.

The model's weights hold them, for `Trainer` to resume from, but not their scales. So they are saved as an adapter too.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import cached_file

from ...nn.distributed import gathered
from ...nn.experts import loras_of
from ...nn.libraries import Loras
from ...nn.lora import find_sites
from ...nn.peft_format import CONFIG, WEIGHTS, write_adapter
from ...weights import Lora

FOLDER = "experts_lora"
FACTOR_KEY = re.compile(r"\.experts\.adapter\.\w+\.[ab]$")


def save_factors(model: PreTrainedModel, folder: Any, state_dict: Mapping[str, Any] | None, is_main: bool) -> None:
    """A trainer calls this on one rank, with a `state_dict` that it gathered. Without one, every rank must call."""

    def saved(path: str, name: str, lora: Lora) -> Lora:
        given, prefix = state_dict or {}, f"{path}.adapter.{name}"
        a, b = given.get(f"{prefix}.a", lora.a), given.get(f"{prefix}.b", lora.b)
        return Lora(gathered(a.detach()), gathered(b.detach()), lora.scale)

    by_site: dict[str, Loras] = {
        path: {name: saved(path, name, lora) for name, lora in loras.items()}
        for path, site in find_sites(model).items()
        if (loras := loras_of(site.module))
    }
    if by_site and model.should_save_on_this_rank(is_main):
        write_adapter(Path(folder, FOLDER), by_site, model.name_or_path)


def find_factors(source: Any, hub_options: Mapping[str, Any]) -> Path | None:
    """Their folder. Release 2aaa0af wrote none."""
    files = [
        cached_file(source, f"{FOLDER}/{name}", _raise_exceptions_for_missing_entries=False, **hub_options)
        for name in (WEIGHTS, CONFIG)
    ]
    return Path(files[-1]).parent if files[-1] else None
