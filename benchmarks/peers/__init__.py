"""Other libraries as whole layers, from logits to the summed output.

A peer is a function that repacks a layer's weights, which is not timed, and returns a function of a batch. It returns
None if the library has no kernel for that layer. Modules are imported on demand, as any library may be missing.
"""

from importlib import import_module
from importlib.metadata import distributions, version

from layers import Forward, Layer
from packaging.version import Version

_LEAST_VERSIONS = {  # of the packages that each module needs
    "vllm": {"vllm": "0.26"},
    "marlin": {"vllm": "0.26"},
    "humming": {"vllm": "0.26", "humming-kernels": "0.1.21"},
    "sonic": {"sonic-moe": "0.1.2", "quack-kernels": "0.6.5"},
    "flashinfer": {"flashinfer-python": "0.7.2"},
}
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
    "sonic": ("sonic", "sonic"),
    "flashinfer": ("flashinfer", "flashinfer"),
}
ON_AMPERE = ("vllm-triton", "marlin")  # what vLLM runs there: the first on bf16 weights, the second on all others


def is_installed(peer: str) -> bool:
    """An older version does not count: vLLM brings a FlashInfer that lacks the layer."""
    needs = _LEAST_VERSIONS[PEERS[peer][0]].items()
    return all(any(Version(got.version) >= Version(least) for got in distributions(name=name)) for name, least in needs)


def versions(peers: list[str]) -> list[str]:
    packages = dict.fromkeys(name for peer in peers for name in _LEAST_VERSIONS[PEERS[peer][0]])
    return [f"{name} {version(name)}" for name in packages]


def build(peer: str, layer: Layer) -> Forward | None:
    module, function, *options = PEERS[peer]
    return getattr(import_module(f".{module}", __name__), function)(layer, *options)
