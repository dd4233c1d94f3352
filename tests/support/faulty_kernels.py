"""One small GEMM, spoilt in each way that the compile tests look for. Run as a script, it prints what they find."""

import json

import torch
import triton
import triton.language as tl

from support.compiler import GPUS, faults, stores_to_shared
from turnout.backends.common.launch import Launch


@triton.jit
def gemm(a, b, out, depth, SIZE: tl.constexpr, FLAW: tl.constexpr):
    side, step = tl.arange(0, SIZE), tl.arange(0, 64)
    total = tl.zeros([SIZE, SIZE], tl.float32)
    for start in range(0, depth, 64):
        left = tl.load(a + side[:, None] * depth + start + step[None, :])
        if FLAW == "staged":
            left = tl.cumsum(left, 1).to(left.dtype)
        total = tl.dot(left, tl.load(b + side[None, :] * depth + start + step[:, None]), total)
        if FLAW == "call":
            tl.device_print("", start)
    tl.store(out + side[:, None] * SIZE + side[None, :], total)


def findings(capability, size=64, flaw="", **options):
    matrix = torch.empty(size, 4096, dtype=torch.float16, device="meta")
    launch = Launch(gemm, 1, (matrix, matrix, matrix.float(), 4096, size, flaw), options)
    return faults(launch, GPUS[capability]) + ["stores to shared"] * stores_to_shared(launch, GPUS[capability])


if __name__ == "__main__":
    found = {
        "sound": findings(86) + findings(90),
        "shared memory": findings(86, num_stages=8),
        "spills": findings(86, size=128, maxnreg=96),
        "serialised": findings(90, flaw="call"),
        "serialised, cached": findings(90, flaw="call"),
        "stores to shared": findings(86, flaw="staged"),
    }
    print(json.dumps(found))
