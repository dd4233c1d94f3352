"""The layers that every backend is tested on. Hopper kernels are slow to compile, so each combines features."""

from dataclasses import dataclass, field, replace

import torch

import turnout
from turnout import Activation, Placement, Router, Routing, reference, testing
from turnout.convert.prepare import pack
from turnout.device import gpu_of
from turnout.dispatch.selection import GLUON
from turnout.formats import PACKED, STORED, packed_name

FP16, FP32 = torch.float16, torch.float32
FP8_SIZES = (6, 512, 384)  # a much shorter row has too few values for FP8 rounding to average out below the limit
DEEPSEEK_V3 = Router(4, score="sigmoid", scale=2.5, num_groups=4, top_groups=2)
DEEPSEEK_V4 = Router(3, score="sqrt_softplus", scale=1.5)


def has_packed_form(format):
    return packed_name(format) in PACKED


@dataclass(frozen=True)
class Case:
    name: str
    format: str = "dense"
    dtype: torch.dtype = torch.bfloat16
    sizes: tuple[int, int, int] = (6, 256, 128)  # experts held, hidden, intermediate
    router: Router = field(default_factory=lambda: Router(2))
    experts: dict = field(default_factory=dict)  # for random_experts
    shared: dict | None = None  # for random_experts, with the intermediate size as "size"
    placement: str | None = None  # "range" or "map", among 16 experts
    inputs: tuple[str, ...] = ()  # optional tensors to pass
    options: dict = field(default_factory=dict)  # for moe
    gain: float = 1.0  # of x, so that clamps bite
    input_major: bool = False
    zero_points: bool = True  # of INT4
    prepared: bool = False
    declined_by: tuple[str, ...] = ()  # besides the Gluon backends, for 4-bit weights that are not prepared

    def __str__(self):
        return self.name + "-prepared" * self.prepared

    def declines(self, backend):
        return (backend in GLUON and has_packed_form(self.format) and not self.prepared) or backend in self.declined_by


# fmt: off
CASES = [
    Case("bf16"),
    Case("fp16-bias-gelu-up_gate", dtype=FP16, sizes=(5, 192, 704), router=Router(3, renormalize=False),
         experts={"bias": True, "activation": "gelu_tanh", "layout": "up_gate"}, inputs=("expert_scale",)),
    Case("bf16-ungated-1856", sizes=(4, 128, 1856), router=Router(2, score="sigmoid"),
         experts={"layout": "up", "activation": "relu2", "weight_on": "intermediate"}),
    Case("bf16-gpt_oss-2880", sizes=(3, 2880, 64), gain=4,
         experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}),
    Case("bf16-llama4", router=Router(1, score="sigmoid", renormalize=False), shared={"size": 192},
         experts={"weight_on": "input", "layout": "pair"}),
    Case("bf16-qwen2-map", router=Router(5), placement="map", shared={"size": 64}, inputs=("shared_scale",),
         options={"out_dtype": FP32}),
    Case("bf16-clamp_after-invariant-208", sizes=(4, 208, 80), options={"batch_invariant": True},
         experts={"activation": Activation(limit=1.0, clamp="after")}, inputs=("expert_ids",)),
    Case("bf16-odd-input_major-fp8_x", sizes=(3, 200, 72), input_major=True, inputs=("x_scale",),
         experts={"bias": True, "weight_on": "input"}, declined_by=GLUON),
    Case("fp32", dtype=FP32, sizes=(4, 72, 40), declined_by=GLUON),

    Case("fp8", "fp8_block", sizes=FP8_SIZES),
    Case("fp8-flashinfer", "fp8_block", sizes=(6, 384, 256), router=DEEPSEEK_V3, placement="range",
         experts={"layout": "up_gate"}, inputs=("x_scale", "choice_bias")),
    Case("fp8-flashinfer-high", "fp8_block", sizes=(6, 384, 256), router=DEEPSEEK_V3, placement="range",
         experts={"layout": "up_gate"}, inputs=("x_scale", "choice_bias"), options={"precision": "high"}),
    Case("fp8-704-high-bias", "fp8_block", sizes=(4, 320, 704), options={"precision": "high"},
         experts={"bias": True, "activation": "gelu_tanh", "weight_on": "intermediate"}),
    Case("fp8-704-pair-shared", "fp8_block", sizes=(4, 704, 192), shared={"size": 128, "format": "fp8_block"},
         experts={"layout": "pair"}, router=Router(2, num_groups=2, group_score="max")),
    Case("fp8-fp16-gpt_oss-2880", "fp8_block", FP16, sizes=(3, 2880, 192), gain=3,
         experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}),
    Case("fp8-ungated-1856-input", "fp8_block", sizes=(3, 128, 1856),
         experts={"layout": "up", "activation": "relu2", "weight_on": "input"}),
    Case("fp8-pair-528", "fp8_block", sizes=(3, 528, 400), experts={"layout": "pair"}),
    Case("fp8-by_channel-528", "fp8_block", sizes=(4, 528, 720), experts={"block": (1, None), "bias": True}),
    Case("fp8-small_blocks", "fp8_block", sizes=(3, 160, 96), experts={"block": (32, 64)}, declined_by=GLUON),

    Case("mxfp4", "mxfp4"),
    Case("mxfp4-gpt_oss-2880", "mxfp4", sizes=(3, 2880, 192), gain=4,
         experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}),
    Case("mxfp4-deepseek_v4", "mxfp4", router=DEEPSEEK_V4, gain=6, inputs=("choice_bias",),
         experts={"layout": "pair", "activation": Activation(limit=10), "rounding": "deepseek_v4"},
         shared={"size": 128, "format": "fp8_block", "activation": Activation(limit=10), "rounding": "deepseek_v4"},
         options={"precision": "high"}),
    Case("mxfp4-input_major-704", "mxfp4", sizes=(4, 192, 704), input_major=True, placement="range", router=Router(6),
         experts={"layout": "up_gate"}),
    Case("mxfp4-fp16", "mxfp4", FP16, sizes=(3, 128, 64), experts={"bias": True}),
    Case("mxfp4-ungated-1856-fp8_x", "mxfp4", sizes=(3, 128, 1856), inputs=("x_scale",),
         experts={"layout": "up", "activation": "gelu_tanh", "weight_on": "input"}),
    Case("mxfp4-160", "mxfp4", sizes=(3, 160, 96)),
    Case("mxfp4-fp8-gpt_oss", "mxfp4", sizes=(3, 576, 704), gain=3, options={"precision": "fp8"},
         experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}),

    Case("nvfp4", "nvfp4"),
    Case("nvfp4-fp16-interleaved-gelu", "nvfp4", FP16, sizes=(3, 192, 320),
         experts={"layout": "interleaved", "activation": "gelu", "bias": True}),
    Case("nvfp4-80", "nvfp4", sizes=(3, 80, 48), experts={"layout": "pair"}),

    Case("int4", "int4"),
    Case("int4-32-symmetric-relu", "int4", sizes=(4, 192, 320), zero_points=False,
         experts={"block": (1, 32), "layout": "up", "activation": "relu"}),
    Case("int4-64-fp16-high", "int4", FP16, sizes=(3, 320, 192), options={"precision": "high"},
         experts={"block": (1, 64), "layout": "up_gate", "bias": True}),
    Case("int4-by_row-160", "int4", sizes=(3, 160, 96), input_major=True, experts={"block": (1, None)}),
]
GPU_CASES = [
    Case("mxfp4-v4.1_flash_draft", "mxfp4", sizes=(128, 5120, 2304), router=DEEPSEEK_V4, gain=6,
         experts={"layout": "pair", "activation": Activation(limit=10), "rounding": "deepseek_v4"},
         inputs=("choice_bias",), options={"precision": "high"}),
]
# These need the most shared memory on Hopper: biases, a factor for each token, and an intermediate in fp32.
FULLEST_CASES = [
    Case("fp16-high-fp8_x", dtype=FP16, inputs=("x_scale",), options={"precision": "high"}),
    Case("int4-32-fp16-high", "int4", FP16, experts={"block": (1, 32), "bias": True}, options={"precision": "high"},
         prepared=True),
    Case("nvfp4-fp16-high", "nvfp4", FP16, experts={"bias": True}, options={"precision": "high"}, prepared=True),
    Case("fp8-by_channel-bias", "fp8_block", experts={"block": (1, None), "bias": True}),
]
# fmt: on
for table in (CASES, GPU_CASES):
    table += [
        replace(case, prepared=True) for case in table if has_packed_form(case.format) and case.sizes[1] % 64 == 0
    ]

FORMATS = tuple(STORED)


def token_counts(case, backend, device):
    """The interpreter takes many milliseconds for each step of a tile, so it gets few."""
    if device.type == "cuda" and backend != "torch":
        return 1, 2, 3, 5, 8, 17, 45, 130, 333, 900
    if gpu_of(device) is not None and backend != "torch":  # the emulator
        return (2, 21, 130) if max(case.sizes) <= 512 else (2, 21)
    return (1, 21) if backend == "torch" or max(case.sizes) <= 256 else (2,)


def plain(format, backend):
    """The simplest case of a format that `backend` runs. Tests that start from it share their compiled kernels."""
    sizes = FP8_SIZES if format == "fp8_block" else Case.sizes
    return Case(format, format, sizes=sizes, prepared=has_packed_form(format) and backend in GLUON)


def small(format, backend, device):
    """The interpreter gets a narrow layer, which FP8 can be held to only with high precision."""
    case = plain(format, backend)
    return case if device.type == "cuda" else replace(case, sizes=(6, 128, 64), options={"precision": "high"})


def routing_of(ids, device, dtype=torch.int32):
    ids = torch.as_tensor(ids, device=device).to(dtype)
    return Routing(ids, testing.random_rows(*ids.shape, dtype=FP32, device=device, seed=7).abs() + 0.1)


def build_experts(case, device):
    """The experts as the oracle reads them, and as the backend is given them."""
    count, hidden, intermediate = case.sizes
    options = {"dtype": case.dtype, "device": device}
    if case.shared is not None:
        shared = dict(case.shared)
        options["shared"] = testing.random_experts(1, hidden, shared.pop("size"), seed=1, **options, **shared)
    if case.placement == "range":
        options["placement"] = Placement(total=16, offset=7)
    elif case.placement == "map":
        local = torch.randperm(16, generator=torch.Generator().manual_seed(0))
        options["placement"] = Placement(map=local.where(local < count, -1).to(device))
    experts = testing.random_experts(count, hidden, intermediate, format=case.format, **options, **case.experts)
    if not case.zero_points:
        experts = experts.map(lambda weight: replace(weight, zero_point=None))
    if case.input_major:
        experts = replace(experts, gate_up=input_major(experts.gate_up), down=input_major(experts.down))
    return experts, pack(experts) if case.prepared else experts


def input_major(weight):
    return weight.map(lambda tensor: tensor.mT.contiguous().mT if tensor.ndim == 3 else tensor)


def build_inputs(case, experts, tokens, device):
    """x, logits and the optional tensors. The logits lean towards high ids, so that experts get unequal shares."""
    total, hidden = experts.total_experts, experts.hidden_size

    def random(columns, seed, rows=tokens, dtype=FP32):
        return testing.random_rows(rows, columns, dtype=dtype, device=device, seed=10 * tokens + seed)

    x = random(hidden, 0, dtype=case.dtype) * case.gain
    logits = random(total, 1) + torch.linspace(-1, 1, total, device=device)
    tensors = {
        "choice_bias": 0.1 * random(total, 2, rows=1)[0],
        "expert_scale": random(total, 3, rows=1)[0].abs() + 0.5,
        "expert_ids": random(total, 4).argsort(1)[:, : case.router.top_k],
        "shared_scale": random(1, 5)[:, 0].sigmoid(),
    }
    if "x_scale" in case.inputs:
        x, scale = testing.random_fp8_rows(tokens, hidden, device=device, seed=tokens)
        tensors["x_scale"] = scale.T.contiguous().T  # as FlashInfer lays it out
    return x, logits, {name: tensors[name] for name in case.inputs}


class Problem:
    """A case's tensors on a device, with the call under test and the oracle's answer."""

    def __init__(self, case, device, backend=None, tokens=21):
        self.case, self.device, self.backend, self.router = case, device, backend, case.router
        self.original, self.experts = build_experts(case, device)
        self.limit = testing.error_limit(self.original, precision=case.options.get("precision", "fast"))
        self.draw(tokens)

    def draw(self, tokens):
        self.x, self.logits, self.tensors = build_inputs(self.case, self.original, tokens, self.device)

    @property
    def args(self):
        return self.x, self.logits, self.router, self.experts

    @property
    def options(self):
        return {**self.tensors, **self.case.options, "backend": self.backend}

    def run(self, **options):
        return turnout.moe(*self.args, **self.options | options)

    def check(self, actual):
        expected = reference.moe(self.x, self.logits, self.router, self.original, **self.tensors)
        testing.assert_rows_close(actual, expected, limit=self.limit)

    def apply(self, routing, **options):
        return turnout.apply_experts(self.x, routing, self.experts, **self.options | options)

    def check_applied(self, actual, routing):
        expected = reference.apply_experts(self.x, routing, self.original, **self.tensors)
        testing.assert_rows_close(actual, expected, limit=self.limit)
