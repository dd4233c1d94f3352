"""Layers whose tensors require gradients, and the comparison of those gradients with the oracle's."""

from dataclasses import replace

import torch

import turnout
from support.cases import Problem
from turnout import Lora, reference, testing
from turnout.convert.prepare import pack
from turnout.dispatch.calls import trained_inputs
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import training_step
from turnout.weights import projections

LIMIT = 0.02
# Cases and LoRA ranks with every activation, format, layout and place of the route's weight, kept and recomputed.
KERNEL_CASES = [
    ("bf16", 16),
    ("fp16-bias-gelu-up_gate", 0),
    ("bf16-llama4", 4),
    ("bf16-qwen2-map", 0),
    ("bf16-clamp_after-invariant-208", 0),
    ("bf16-odd-input_major-fp8_x", 0),
    ("bf16-ungated-1856", 0),
    ("fp32", 0),
    ("fp8", 16),
    ("fp8-small_blocks", 0),
    ("mxfp4-160", 0),
    ("mxfp4-deepseek_v4", 0),
    ("mxfp4-gpt_oss-2880", 8),
    ("mxfp4-input_major-704", 0),
    ("mxfp4-fp16", 4),
    ("fp8-by_channel-528", 16),
    ("nvfp4-80", 4),
    ("nvfp4-fp16-interleaved-gelu-prepared", 8),
    ("int4-by_row-160", 0),
    ("int4-32-symmetric-relu-prepared", 16),
]


def with_lora(weight, rank, seed=0):
    """In fp32, as trainers keep it, and about half as strong as the weight."""
    experts, outputs, inputs = weight.shape
    kind = {"dtype": torch.float32, "device": weight.data.device}
    a = testing.random_weight(experts, rank, inputs, seed=seed + 50, **kind).data
    b = testing.random_weight(experts, outputs, rank, seed=seed + 60, **kind).data
    return replace(weight, lora=Lora(a.bfloat16().float(), b.bfloat16().float(), 0.5))


def adapted(experts, rank):
    *first, down = (with_lora(weight, rank, seed) for seed, weight in enumerate(projections(experts)))
    shared = experts.shared and adapted(experts.shared, rank)
    return replace(experts, gate_up=first[0] if len(first) == 1 else tuple(first), down=down, shared=shared)


def parameters(weight, name):
    found = {"data": None if weight.is_quantized else weight.data, "bias": weight.bias}
    if weight.lora is not None:
        found |= {"a": weight.lora.a, "b": weight.lora.b}
    return {f"{name}.{key}": tensor.requires_grad_() for key, tensor in found.items() if tensor is not None}


def parameters_of(experts, prefix=""):
    found = {} if experts.shared is None else parameters_of(experts.shared, "shared.")
    for number, weight in enumerate(projections(experts)):
        found |= parameters(weight, f"{prefix}{number}")
    return found


def gradients(out, leaves, upstream=None):
    if upstream is None:
        upstream = testing.random_rows(*out.shape, device=out.device, seed=99).to(out.dtype)
    return dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), upstream), strict=True))


def assert_gradients_close(actual, expected, whole=("logits", "weights", "shared_scale", "expert_scale")):
    """By token or by expert. Those in `whole` have a few values a row, each a sum that may cancel, and count as one."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        rows = 1 if name in whole else len(wanted)
        errors = testing.row_errors(actual[name].reshape(rows, -1), wanted.reshape(rows, -1))
        assert errors.max() <= LIMIT, f"{name}: row {errors.argmax()} is off by {errors.max():.2%}"


class Training(Problem):
    def __init__(self, case, device, backend=None, tokens=21, rank=0):
        super().__init__(case, device, backend, tokens)
        if rank:
            self.original = adapted(self.original, rank)
        self.parameters = parameters_of(self.original)
        self.experts = pack(self.original) if case.prepared else self.original

    @property
    def leaves(self):
        found = {name: self.tensors[name] for name in ("expert_scale", "shared_scale") if name in self.tensors}
        found |= {"logits": self.logits} | ({} if "x_scale" in self.tensors else {"x": self.x})
        return {name: tensor.requires_grad_() for name, tensor in found.items()} | self.parameters

    def step(self, upstream=None, **options):
        leaves = self.leaves
        return gradients(self.run(**options), leaves, upstream)

    def dry_step(self, gpu):
        """A step's launches, for a GPU that need not be there."""
        leaves, call = self.leaves.values(), describe(turnout.moe, *self.args, **self.options)
        return training_step(call, trained_inputs(call, leaves), gpu, len(self.x))

    def check_step(self, run=None):
        leaves = self.leaves
        out = (run or self.run)()
        expected = reference.moe(self.x, self.logits, self.router, self.original, **self.tensors)
        testing.assert_rows_close(out.detach(), expected.detach(), limit=self.limit)
        assert_gradients_close(gradients(out, leaves), gradients(expected, leaves))
