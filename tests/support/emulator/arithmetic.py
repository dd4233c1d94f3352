"""Instructions that each thread carries out on its own registers."""

import numpy as np

from .machine import instruction
from .numbers import BITS, INTEGERS, ROUNDINGS, flush

FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}
WITH_NAN = {"min": np.minimum, "max": np.maximum}
ORDERS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
ORDERS |= {"eq": np.equal, "ne": lambda a, b: (a < b) | (a > b)}
COMPARISONS = ORDERS | {f"{name}u": lambda a, b, f=f: f(a, b) | (a != a) | (b != b) for name, f in ORDERS.items()}
COMPARISONS |= {"nan": lambda a, b: (a != a) | (b != b), "num": lambda a, b: (a == a) & (b == b)}
COMPARISONS |= {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}


def sources(t, s, type):
    values = [t.read(each, type) for each in s.operands[1:]]
    return [flush(each, type) for each in values] if "ftz" in s.modifiers and type not in INTEGERS else values


def finish(t, s, type, values):
    if "ftz" in s.modifiers and type not in INTEGERS:
        values = flush(values, type)
    if "relu" in s.modifiers:
        values = np.maximum(values, 0)
    if "sat" in s.modifiers:
        assert type not in INTEGERS, "The emulator does not saturate integers"
        values = np.fmin(np.fmax(values, 0), 1)
    rounding = next((each for each in s.modifiers if each in ROUNDINGS), "rn")
    t.write(s.operands[0], type, values, rounding, "satfinite" in s.modifiers)


@instruction(" ".join(FUNCTIONS), "rn rz rm rp ftz sat relu approx full NaN")
@instruction("mul.lo")
def compute(t, s):
    """The approximate functions are as good as NumPy's."""
    type, function = s.types[0], (WITH_NAN if "NaN" in s.modifiers else FUNCTIONS)[s.name]
    values = sources(t, s, type)
    if type in INTEGERS and not s.modifiers:
        t.set(s.operands[0], function(*values))
    else:
        finish(t, s, type, function(*(values if type in INTEGERS else [each.astype(np.float64) for each in values])))


@instruction("mul.wide mul.hi mad.lo mad.wide mad.hi")
def multiply_integers(t, s):
    type, (target, a, b, *addend) = s.types[0], s.operands
    width, a, b = int(type[1:]), t.get(a, type), t.get(b, type)
    if "hi" in s.modifiers:
        wide = object if width == 64 else INTEGERS[f"{type[0]}64"]
        product = (a.astype(wide) * b.astype(wide) >> width).astype(a.dtype)
    else:
        type = f"{type[0]}{2 * width}" if "wide" in s.modifiers else type
        product = a.astype(INTEGERS[type]) * b
    t.set(target, product + t.get(addend[0], type) if addend else product)


@instruction("mov cvta", "param to global")
def move(t, s):
    type, (target, source) = s.types[0], s.operands
    if isinstance(source, np.ndarray):
        t.set(target, t.get(source, f"b{int(type[1:]) // len(source)}").T.copy().view(BITS[type])[:, 0])
    elif isinstance(target, np.ndarray):
        t.set(target, t.get(source, type).view(f"u{BITS[type].itemsize // len(target)}").reshape(-1, len(target)).T)
    else:
        t.set(target, t.get(source, type))


@instruction("cvt", "rn rz rm rp rna rni rzi rmi rpi ftz sat satfinite relu")
def convert(t, s):
    to, source = s.types
    values = sources(t, s, source)
    values = np.stack(values[::-1], 1).ravel() if len(values) == 2 else values[0]
    for name, rounded in ROUNDINGS.items():
        if f"{name}i" in s.modifiers:
            values = rounded(values)
    if to in INTEGERS and source not in INTEGERS:
        limits = np.iinfo(INTEGERS[to])
        values = np.nan_to_num(values.astype(np.longdouble)).clip(limits.min, limits.max)
    finish(t, s, to, values)


@instruction("setp set", " ".join(COMPARISONS) + " ftz")
def compare(t, s):
    type, target = s.types[-1], s.operands[0]
    result = COMPARISONS[s.modifiers[0]](*sources(t, s, type))
    if s.name == "set" and tuple(s.types) == ("u32", "f16x2"):
        t.write(target, "u32", (result.reshape(-1, 2) * np.array([0xFFFF, 0xFFFF0000])).sum(1).astype(np.uint32))
    elif s.name == "set":
        assert s.types[0] not in INTEGERS, "The emulator sets only floats and pairs of masks"
        t.write(target, s.types[0], result.astype(np.float32))
    elif type.endswith("x2"):
        t.set(target, result.reshape(-1, 2).T)
    else:
        t.set(target, np.stack([result, ~result]) if isinstance(target, np.ndarray) else result)


@instruction("selp")
def select(t, s):
    type, (target, a, b, condition) = s.types[0], s.operands
    t.set(target, np.where(t.get(condition, "pred"), t.get(a, type), t.get(b, type)))


@instruction("shl shr")
def shift(t, s):
    values = t.get(s.operands[1], s.types[0])
    by = np.minimum(t.get(s.operands[2], "u32"), 64).astype(values.dtype)
    t.set(s.operands[0], values << by if s.name == "shl" else values >> by)


def words(t, s):
    """The sources, with room to spare."""
    return [t.get(each, "u32").astype(np.uint64) for each in s.operands[1:]]


@instruction("shf", "l r wrap clamp")
def funnel_shift(t, s):
    low, high, by = words(t, s)
    both, by = high << 32 | low, by & 31 if "wrap" in s.modifiers else np.minimum(by, 32)
    t.set(s.operands[0], both << by >> 32 if "l" in s.modifiers else both >> by)


@instruction("bfe")
def extract_field(t, s):
    values = t.get(s.operands[1], s.types[0])
    start, length = ((t.get(each, "u32") & 255).clip(0, 64).astype(values.dtype) for each in s.operands[2:])
    spare = 8 * values.itemsize - np.minimum(length, 8 * values.itemsize)
    t.set(s.operands[0], values >> start << spare >> spare)


@instruction("bfi")
def insert_field(t, s):
    field, values = (t.get(each, "u64") for each in s.operands[1:3])
    start, length = (t.get(each, "u64") & 255 for each in s.operands[3:])
    mask = (1 << length) - 1 << start
    t.set(s.operands[0], values & ~mask | field << start & mask)


@instruction("prmt")
def permute_bytes(t, s):
    target, low, high, selector = s.operands
    bytes = np.stack([t.get(low, "b32"), t.get(high, "b32")], 1).view(np.int8)
    selector = t.machine.program.literals.get(selector) or t.get(selector, "s32")
    result = np.empty((len(bytes), 4), np.int8)
    for place in range(4):
        choice = selector >> 4 * place & 15
        byte = bytes[np.arange(len(bytes)) if np.ndim(choice) else slice(None), choice & 7]
        result[:, place] = byte >> 7 * (choice >> 3)
    t.set(target, result.view(np.uint32)[:, 0])


@instruction("lop3")
def look_up_bits(t, s):
    a, b, c = (t.get(each, "u32") for each in s.operands[1:4])
    table, result = t.machine.program.literals[s.operands[4]], 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    t.set(s.operands[0], result)


@instruction("popc")
def count_ones(t, s):
    t.set(s.operands[0], np.bitwise_count(t.get(s.operands[1], s.types[0])))


@instruction("clz")
def count_leading_zeros(t, s):
    values = t.get(s.operands[1], s.types[0])
    t.set(s.operands[0], 8 * values.itemsize - np.frexp(values.astype(np.longdouble))[1])


@instruction("brev")
def reverse_bits(t, s):
    values = t.get(s.operands[1], s.types[0])
    t.set(
        s.operands[0],
        np.packbits(np.unpackbits(values.byteswap().view(np.uint8)), bitorder="little").view(values.dtype),
    )
