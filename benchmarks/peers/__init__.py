"""Other libraries as whole layers, from logits to the summed output.

A peer is a function that repacks a layer's weights, which is not timed, and returns a function of a batch. It returns
None if the library has no kernel for that layer. Modules are imported on demand, as any library may be missing.
"""

from importlib import import_module
from importlib.util import find_spec

from layers import Forward, Layer

_LIBRARIES = {"vllm": ("vllm",), "marlin": ("vllm",), "humming": ("vllm", "humming")}  # that each module needs
PEERS = {  # the module, its function, and what that takes after the layer
    "vllm-triton": ("vllm", "vllm_triton"),
    "vllm-cutlass": ("vllm", "vllm_cutlass"),
    "deepgemm": ("vllm", "deepgemm"),
    "deepgemm-tight": ("vllm", "deepgemm_tight"),
    "grouped-mm": ("vllm", "grouped_mm"),
    "triton-kernels": ("vllm", "triton_kernels"),
    "marlin": ("marlin", "marlin"),
    "humming-indexed": ("humming", "indexed"),
    "humming-grouped": ("humming", "grouped"),
    "humming-indexed-a8": ("humming", "indexed", 0),
    "humming-grouped-a8": ("humming", "grouped", 0),
    "humming-indexed-a8-g128": ("humming", "indexed", 128),
    "humming-grouped-a8-g128": ("humming", "grouped", 128),
}


def is_installed(peer: str) -> bool:
    return all(map(find_spec, _LIBRARIES[PEERS[peer][0]]))


def build(peer: str, layer: Layer) -> Forward | None:
    module, function, *options = PEERS[peer]
    return getattr(import_module(f".{module}", __name__), function)(layer, *options)
