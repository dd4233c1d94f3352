"""Between the bits of a register and the numbers that they stand for. A pair, such as bf16x2, gives two numbers."""

from typing import NamedTuple

import numpy as np
import torch

INTEGERS = {"pred": np.dtype(bool)} | {
    f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}") for kind in "bsu" for size in (1, 2, 4, 8)
}


class Format(NamedTuple):
    bits: np.dtype
    precision: int
    least_exponent: int  # of a normal number, as frexp counts
    largest: float
    values: np.ndarray | None = None  # of every code, for the narrow ones


def _format(dtype):
    info = torch.finfo(dtype)
    bits = INTEGERS[f"b{info.bits}"]
    values = (
        torch.from_numpy(np.arange(2**info.bits, dtype=bits)).view(dtype).float().numpy() if info.bits < 32 else None
    )
    return Format(bits, 1 - int(np.log2(info.eps)), 1 + int(np.log2(info.tiny)), info.max, values)


FLOATS = {
    "e4m3": _format(torch.float8_e4m3fn),
    "e5m2": _format(torch.float8_e5m2),
    "f16": _format(torch.float16),
    "bf16": _format(torch.bfloat16),
    "f32": _format(torch.float32),
    "tf32": _format(torch.float32)._replace(precision=11),
    "f64": _format(torch.float64),
}
BITS = INTEGERS | {name: each.bits for name, each in FLOATS.items()}
BITS |= {f"{name}x2": np.dtype(f"u{2 * each.bits.itemsize}") for name, each in FLOATS.items() if name != "f64"}
ROUNDINGS = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.sign(x) / 2),
}


def decode(bits, type):
    """`bits` may be of any width that holds whole numbers of the type."""
    if type in INTEGERS:
        return bits.view(INTEGERS[type])
    format = FLOATS[type.removesuffix("x2")]
    if format.values is not None:
        return format.values.take(bits.view(format.bits))
    return (bits & 0xFFFFE000 if type == "tf32" else bits).view(f"f{format.bits.itemsize}")


def encode(values, type, rounding="rn", saturate=False):
    """Rounds once. Every NaN becomes the one that a GPU makes."""
    if type in INTEGERS:
        return values.astype(INTEGERS[type])
    format = FLOATS[name := type.removesuffix("x2")]
    if rounding != "rn" or name not in ("f16", "f32", "f64"):
        values = values.astype(np.float64)
        step = np.maximum(np.frexp(values)[1], format.least_exponent) - format.precision
        values = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -step)), step)
    if saturate:
        values = values.clip(-format.largest, format.largest)
    if name == "bf16":
        bits = (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    elif format.bits.itemsize == 1:
        bits = (format.values[:128].searchsorted(abs(values)) + 128 * np.signbit(values)).astype(np.uint8)
    else:
        bits = values.astype(f"f{format.bits.itemsize}").view(format.bits)
    bits[np.isnan(values)] = (1 << 8 * format.bits.itemsize - 1) - 1
    return bits.view(BITS[type])


def flush(values, type):
    """Subnormal numbers become zeros."""
    return values * ~(abs(values) < 2.0 ** (FLOATS[type.removesuffix("x2")].least_exponent - 1))
