"""Makes PEFT's LoRA on `target_parameters` a side path of the experts that Turnout runs.

`turnout.integrations.transformers.register` calls `register` here, if PEFT is installed.
"""

from functools import cache

from ...nn.libraries import LIBRARIES
from .adapters import PeftAdapters
from .patches import patch_peft

__all__ = ["register"]


@cache
def register() -> None:
    """Models whose experts Turnout does not run are not affected."""
    LIBRARIES.append(PeftAdapters())
    patch_peft()
