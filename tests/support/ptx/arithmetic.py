"""The instructions that work on one thread's registers.

An approximate one errs as it may on a GPU, so that code which needs the exact result fails.
"""

import operator

import numpy as np

from ptx.machine import TYPES, UNSIGNED, instruction, items

_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_RELATIONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _flushed(x, name):
    if "ftz" not in name:
        return x
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)


def _float(machine, operand, kind, name):
    """Narrow floats are widened, and a packed pair gives a row of two."""
    if kind.endswith("x2"):
        pairs = np.ascontiguousarray(machine.get(operand, "b32")).view(TYPES[kind[:-2]])
        return pairs.astype(np.float32).reshape(-1, 2)
    value = machine.get(operand, kind)
    return _flushed(value.astype(np.float32) if value.itemsize < 4 else value, name)


def _rounded(value, kind, name):
    dtype = TYPES[kind.removesuffix("x2")]
    value = np.clip(np.nan_to_num(value), 0, 1) if "sat" in name else value
    result = value.astype(dtype)
    if mode := {"rz", "rm", "rp"}.intersection(name):
        toward = {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode.pop()]
        past = np.where(toward < value, result > value, result < value)
        result = np.where(past, np.nextafter(result, dtype.type(toward)), result)
    if kind.endswith("x2"):
        return result.view(np.uint32)[:, 0]
    return _flushed(result, name) if dtype.itemsize >= 4 else result


def _fused(a, b, c):
    if a.itemsize == 4:
        return a.astype(np.float64) * b + c
    # Products of halves are exact in extended precision, and the largest cancels first.
    (ah, al), (bh, bl) = (
        (high := (x.view(np.int64) & -(1 << 27)).view(np.float64).astype(np.longdouble), x - high)
        for x in (a, b)
    )
    exact = (ah * bh + c) + (ah * bl + al * bh) + al * bl
    return np.where(np.isnan(exact) | (a == 0) | (b == 0), a * b + c, exact)


def _extreme(name, a, b):
    greatest = name[0] == "max"
    keeps, drops = (np.maximum, np.fmax) if greatest else (np.minimum, np.fmin)
    zero = np.where(np.signbit(a) == greatest, b, a)
    return np.where(a == b, zero, (keeps if "NaN" in name else drops)(a, b))


def _quotient(name, a, b):
    if "approx" not in name and "full" not in name:
        return a / b
    return np.where((abs(b) > 1e-37) & (abs(b) < 8e37), a * (1 / b), a / b)


def _reciprocal(name, a):
    if a.itemsize == 8 and "approx" in name:
        return ((1 / a).view(np.int64) & -(1 << 32)).view(np.float64)
    return 1 / a


def _root(name, a):
    exact = np.sqrt(a)
    return np.where((a > 0) & (a < np.inf), a * (1 / exact), exact) if "approx" in name else exact


_FLOAT = {
    "add": lambda name, a, b: a + b if "rn" in name else a.astype(np.longdouble) + b,
    "sub": lambda name, a, b: a - b,
    "mul": lambda name, a, b: a * b if "rn" in name else a.astype(np.longdouble) * b,
    "fma": lambda name, a, b, c: _fused(a, b, c),
    "neg": lambda name, a: -a,
    "abs": lambda name, a: abs(a),
    "copysign": lambda name, a, b: np.copysign(b, a),
    "min": _extreme,
    "max": _extreme,
    "div": _quotient,
    "rcp": _reciprocal,
    "sqrt": _root,
    "rsqrt": lambda name, a: 1 / np.sqrt(a.astype(np.float64)),
    "ex2": lambda name, a: np.exp2(a.astype(np.float64)),
    "lg2": lambda name, a: np.log2(a.astype(np.float64)),
}


def _remainder(a, b):
    return np.fmod(a, np.where(b == 0, 1, b).astype(b.dtype))


def _multiplied(name, a, b):
    if "lo" in name:
        return a * b
    if a.itemsize == 8:
        return ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)
    wide = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
    return wide if "wide" in name else (wide >> 8 * a.itemsize).astype(a.dtype)


def _bit_length(a):
    return np.array([int(x).bit_length() for x in a])


_INTEGER = _LOGIC | {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": abs,
    "min": np.minimum,
    "max": np.maximum,
    # What a division by zero gives is unspecified.
    "div": lambda a, b: np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b),
    "rem": _remainder,
    "popc": np.bitwise_count,
    "clz": lambda a: 8 * a.itemsize - _bit_length(a),
}


@instruction(*_FLOAT, *_INTEGER, "mad", "addc", "subc", "madc")
def _arithmetic(machine, name, target, *sources):
    op, kind = name[0], name[-1]
    if "f" in kind:
        values = (_float(machine, source, kind, name) for source in sources)
        machine.put(target, _rounded(_FLOAT[op](name, *values), kind, name))
        return
    if kind.endswith("x2"):
        pairs = (machine.each(source, "b32").copy().view(TYPES[kind[:-2]]) for source in sources)
        machine.put(target, _INTEGER[op](*pairs).view(np.uint32))
        return
    values = [machine.get(source, kind) for source in sources[:2]]
    if op in ("mul", "mad", "madc"):
        product = _multiplied(name, *values)
        if op == "mul":
            machine.put(target, product)
            return
        addend = machine.get(sources[2], f"b{8 * product.itemsize}").view(product.dtype)
        op, values = op.replace("mad", "add"), [product, addend]
    if "cc" in name or op in ("addc", "subc"):
        a, b = (value.view(np.uint32).astype(np.int64) for value in values)
        b = b + machine.carry if op in ("addc", "subc") else b
        total = _INTEGER[op[:3]](a, b)
        machine.carry = (total >> 32) & 1 if "cc" in name else machine.carry
        machine.put(target, total)
        return
    result = _INTEGER[op](*values)
    machine.put(target, np.maximum(result, 0) if "relu" in name else result)


@instruction("shl", "shr")
def _shift(machine, name, target, source, amount):
    value = machine.get(source, name[-1])
    # As PTX does, NumPy shifts everything out when the amount reaches the width.
    count = np.minimum(machine.get(amount, "u32"), 64).astype(value.dtype)
    machine.put(target, value << count if name[0] == "shl" else value >> count)


@instruction("shf")
def _funnel_shift(machine, name, target, low, high, amount):
    low, high, count = (machine.get(x, "u32").astype(np.uint64) for x in (low, high, amount))
    both, count = high << 32 | low, count & 31 if "wrap" in name else np.minimum(count, 32)
    machine.put(target, (both << count) >> 32 if "l" in name else both >> count)


@instruction("bfe")
def _extract_bits(machine, name, target, source, start, length):
    value = machine.get(source, name[-1])
    start, length = (machine.get(x, "u32").astype(value.dtype) for x in (start, length))
    spare = 8 * value.itemsize - length
    machine.put(target, (value >> start << spare) >> spare)


@instruction("bfi")
def _insert_bits(machine, name, target, *sources):
    field, into, start, length = (machine.get(x, name[-1]) for x in sources)
    chosen = ((np.ones_like(length) << length) - 1) << start
    machine.put(target, into & ~chosen | field << start & chosen)


@instruction("prmt")
def _permute_bytes(machine, name, target, low, high, selector):
    assert name == ["prmt", "b32"]
    low, high, selector = (machine.get(x, "u32").astype(np.uint64) for x in (low, high, selector))
    result = 0
    for place in range(4):
        choice = selector >> 4 * place
        byte = (high << 32 | low) >> 8 * (choice & 7) & 255
        result = result | np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    machine.put(target, result)


@instruction("dp4a", "dp2a")
def _dot_bytes(machine, name, target, left, right, start):
    count = int(name[0][2])
    left, right = (
        machine.each(x, "b32").copy().view(TYPES[f"{kind[0]}{bits}"]).reshape(machine.count, -1)
        for x, kind, bits in ((left, name[-2], 32 // count), (right, name[-1], 8))
    )
    right = right[:, 2:] if "hi" in name else right[:, :count]
    machine.put(target, (left.astype(np.int64) * right).sum(1) + machine.get(start, "s32"))


@instruction("setp")
def _compare(machine, name, targets, left, right, other=None):
    relation, kind = name[1], name[-1]
    if "f" in kind:
        a, b = (_float(machine, x, kind, name) for x in (left, right))
        unordered = np.isnan(a) | np.isnan(b)
        if relation in ("nan", "num"):
            result = unordered == (relation == "nan")
        else:
            result = np.where(unordered, relation.endswith("u"), _RELATIONS[relation[:2]](a, b))
    else:
        result = _RELATIONS[relation](machine.get(left, kind), machine.get(right, kind))
    values = result.T if kind.endswith("x2") else (result, ~result)
    for target, value in zip(targets.split("|"), values, strict=False):
        machine.put(target, _LOGIC[name[2]](value, machine.get(other, "pred")) if other else value)


@instruction("selp")
def _select(machine, name, target, then, otherwise, condition):
    values = (machine.get(x, f"b{name[-1][1:]}") for x in (then, otherwise))
    machine.put(target, np.where(machine.get(condition, "pred"), *values))


@instruction("mov", "cvta")
def _move(machine, name, target, source):
    kind, targets, sources = name[-1], items(target), items(source)
    if len(sources) > 1:
        bits = int(kind[1:]) // len(sources)
        parts = np.broadcast_arrays(*(machine.get(x, f"b{bits}") for x in sources))
        machine.put(target, np.stack(parts, 1).view(TYPES[kind])[:, 0])
    elif len(targets) > 1:
        value, bits = machine.get(source, kind), int(kind[1:]) // len(targets)
        for place, each in enumerate(targets):
            machine.put(each, (value >> place * bits).astype(UNSIGNED[bits]))
    else:
        machine.put(targets[0], machine.get(sources[0], kind))


@instruction("cvt")
def _convert(machine, name, target, *sources):
    to, source = name[-2:]
    if "f" not in source:
        value = machine.get(sources[0], source)
        if "sat" in name:
            value = np.clip(value, np.iinfo(TYPES[to]).min, np.iinfo(TYPES[to]).max)
        machine.put(target, value.astype(TYPES[to]))
        return
    values = np.broadcast_arrays(*(_float(machine, x, source, name) for x in reversed(sources)))
    value = np.stack(values, 1) if to.endswith("x2") else values[0]
    for mode in _TO_INTEGER.keys() & name:
        value = _TO_INTEGER[mode](value)
    if "f" in to:
        machine.put(target, _rounded(value, to, name))
        return
    limits = np.iinfo(TYPES[to])
    clamped = np.clip(np.nan_to_num(value).astype(np.longdouble), limits.min, limits.max)
    machine.put(target, clamped.astype(TYPES[to]))
