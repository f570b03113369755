"""The kernel that draws random tensors: each element follows from the key and its position."""

import math
from collections.abc import Callable
from typing import Any

from meshloom.core.errors import CompileError
from meshloom.core.sizes import Shape
from meshloom.dialects.relax.random import WORD
from meshloom.frontends.builder.elements import Array, Element, operate
from meshloom.frontends.builder.kernels import Builder, Index

# Each takes the counter and the key, and gives the operands of the relax operator of its name.
GENERATORS: dict[str, Callable[[object, object], tuple[object, ...]]] = {
    "threefry": lambda counter, key: (counter, key),
    "philox": lambda counter, key: (counter, 0, key),
}


def generator_named(name: object) -> str:
    if (found := str(name).strip().lower()) not in GENERATORS:
        raise CompileError(f'there is no generator "{name}"; there are {" and ".join(GENERATORS)}')
    return found


def _uniform(first: Element, second: Element) -> Any:
    return ((first ^ second) // (1 << 9)).cast("f32") * 2.0**-23


def _normal(first: Element, second: Element) -> Any:
    """Box and Muller's transform. The logarithm's operand is never zero."""
    length = operate("sqrt", [operate("log", [(first.cast("f32") + 0.5) / WORD]) * -2])
    return length * operate("cos", [second.cast("f32") * (2 * math.pi / WORD)])


_KINDS: dict[str, Callable[..., object]] = {
    "split": lambda first, second: first * WORD | second,
    "bits": lambda first, second: first ^ second,
    "uniform": _uniform,
    "normal": _normal,
}


def random(k: Builder, key: Array, *, shape: Shape, kind: str, generator: str) -> Array:
    k.expect(key.dtype == "i64", f"a key is an i64 tensor, not {key.dtype}")
    keys = len(key.shape)

    def element(i: Index) -> object:
        # Counted in 64 bits: the whole tensor may be larger than any worker's offsets reach.
        counter = Element(0).cast("i64")
        for length, entry in zip(shape, i[keys:], strict=True):
            counter = counter * length + entry
        operands = GENERATORS[generator](counter, key[i[:keys]])
        return _KINDS[kind](*(operate(generator, operands, word=word) for word in (0, 1)))

    return k.compute((*key.shape, *shape), element)
