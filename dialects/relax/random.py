"""Random bits as a pure function of a counter, so that they are the same on any mesh and target."""

import math

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Shape
from meshloom.dialects.relax.operator import NEVER, expect, operator
from meshloom.dialects.relax.rules import broadcast_index, broadcast_shapes, common_dtype
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import Buffer, Term, apply, index_value

WORD = 1 << 32

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def _low(value: Term) -> Term:
    return apply("and", value, WORD - 1)


def _high(value: Term) -> Term:
    return _low(apply("floordiv", value, WORD))


def _mix(product: Term, word: Term, key: Term) -> Term:
    return apply("xor", apply("xor", _high(product), word), _low(key))


@operator(NEVER)
def philox(
    k: KernelBuilder, counter: Buffer, stream: Buffer, key: Buffer, *, word: int = 0
) -> Buffer:
    """One of the four 32-bit words of Philox4x32-10 (Salmon et al., 2011), in `[0, 2**32)`.

    `counter` and `stream` are the low and the high half of its 128-bit counter.
    """
    operands = counter, stream, key
    expect(common_dtype(*operands) is DType.I64, "its operands are i64")
    expect(0 <= word < 4, f"there is no word {word}; there are 0 to 3")

    def element(i: Shape) -> Term:
        given = (x[broadcast_index(x.shape, i)] for x in operands)
        a, b, c, d, first, second = (half(value) for value in given for half in (_low, _high))
        for _ in range(_ROUNDS):
            # A product of two words may wrap past the sign, but its 64 bits are exact.
            left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
            a, b, c, d = _mix(right, b, first), _low(right), _mix(left, d, second), _low(left)
            first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
        return (a, b, c, d)[word]

    return k.compute(broadcast_shapes(*(x.shape for x in operands)), element)


def _rotated(word: Term, places: int) -> Term:
    shifted = word * (1 << places)
    return apply("or", _low(shifted), _high(shifted))


def _threefry(counter: Term, key: Term) -> tuple[Term, Term]:
    a, b, first, second = (half(value) for value in (counter, key) for half in (_high, _low))
    keys = first, second, apply("xor", apply("xor", first, second), _KEY_PARITY)
    a, b = a + first, _low(b + second)
    for group in range(1, 6):
        for places in _ROTATIONS[1 - group % 2]:
            a = _low(a + b)
            b = apply("xor", _rotated(b, places), a)
        a, b = a + keys[group % 3], _low(b + keys[(group + 1) % 3] + group)
    return _low(a), b


@operator(NEVER)
def threefry(k: KernelBuilder, counter: Buffer, key: Buffer, *, word: int = 0) -> Buffer:
    """One of the two 32-bit words of Threefry2x32-20 (Salmon et al., 2011), in `[0, 2**32)`.

    The high half of an operand is its first word, as in JAX.
    """
    expect(common_dtype(counter, key) is DType.I64, "its operands are i64")
    expect(0 <= word < 2, f"there is no word {word}; there are 0 and 1")

    def element(i: Shape) -> Term:
        return _threefry(*(x[broadcast_index(x.shape, i)] for x in (counter, key)))[word]

    return k.compute(broadcast_shapes(counter.shape, key.shape), element)


def is_kept(seed: Term, shape: Shape, index: Shape, dropout: float) -> Term:
    """Whether dropout keeps this element: whether the uniform draw at its position, which has 23
    bits, is at least the probability.
    """
    # Counted in 64 bits: the whole tensor may be larger than any worker's offsets reach.
    counter = index_value(0)
    for length, entry in zip(shape, index, strict=True):
        counter = counter * index_value(length) + index_value(entry)
    return apply("le", math.ceil(dropout * 2**23) << 9, apply("xor", *_threefry(counter, seed)))
