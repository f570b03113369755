"""Recognising the norms, softmax and attention that an exporter spelled out.

Each node's result is matched as it is imported. The parts stay for whatever else reads them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from meshloom.core.sizes import product
from meshloom.dialects.relax.operator import TensorOp
from meshloom.frontends.composites.contractions import attention
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.ops.activations import log_probabilities
from meshloom.frontends.onnx.patterns import Match, Pattern, either, matches, maybe, op
from meshloom.frontends.onnx.static_values import Folder

_ABSORBING = -1e30
"""A score is lost in rounding when it is added to a number below this one."""


def _square(x: str) -> Pattern:
    return either(op("square", x), op("multiply", x, x))


def _spread(statistic: Pattern) -> Pattern:
    return maybe("broadcast", statistic)


_MEAN = op("mean", "x", called="mean")
_CENTRED = op("subtract", "x", _spread(_MEAN))
_MEAN_SQUARE = op("mean", _square("x"), called="power")
_DIFFERENCE = op("subtract", _MEAN_SQUARE, _square("mean"))
_VARIANCE = either(
    op("mean", either(op("square", _CENTRED), op("multiply", _CENTRED, _CENTRED)), called="power"),
    maybe("relu", _DIFFERENCE),
    op("maximum", _DIFFERENCE, "zero"),
)


def _inverse_root(power: Pattern) -> Pattern:
    inverse = _spread(op("rsqrt", op("add", power, "epsilon")))
    return either(inverse, op("multiply", inverse, "gain"))


def _normalised(x: Pattern, power: Pattern) -> Pattern:
    root = _spread(op("sqrt", op("add", power, "epsilon")))
    return either(op("divide", x, root), op("multiply", x, _inverse_root(power)))


_SHIFT = op("subtract", "bias", op("multiply", _MEAN, "factor"))
_NORMS = [
    ("layer_norm", _normalised(_CENTRED, _VARIANCE)),
    ("layer_norm", op("add", op("multiply", "x", "factor"), _SHIFT)),  # as Keras writes it
    ("rms_norm", _normalised("x", _MEAN_SQUARE)),
]
_SHIFTED = op("subtract", "x", _spread(op("max", "x", called="top")))
_TOTAL = op("sum", op("exp", _SHIFTED), called="total")
_SOFTMAX = op("divide", op("exp", _SHIFTED), _spread(_TOTAL))
_LOG_SOFTMAX = op("subtract", _SHIFTED, _spread(op("log", _TOTAL)))
_WEIGHTS = maybe("cast", op("softmax", maybe("cast", "scores"), called="weights"))
_IS_HIDDEN = either(
    op("not_equal", _WEIGHTS, _WEIGHTS),
    op("equal", op("max", "mask", called="top"), "lowest"),
)
_ATTENTION = op("matmul", either(_WEIGHTS, op("where", _IS_HIDDEN, "zero", _WEIGHTS)), "value")


def fused(folder: Folder, value: Value) -> Value:
    """A value that equals this one, and is one op if it can be."""
    for fuse in (_simpler, _norms, _affine, _softmax, _attention):
        for found in fuse(folder, value):
            if (found.shape, found.dtype) == (value.shape, value.dtype):
                return found
    return value


def _options(value: Value) -> dict[str, Any]:
    assert isinstance(value.ssa.owner, TensorOp)
    return value.ssa.owner.options


def _axes(*reductions: Value) -> tuple[int, ...]:
    """The axes that all of them reduce and keep, or none if they differ."""
    found = {
        tuple(sorted(o["axes"])) if o.get("keepdims") else () for o in map(_options, reductions)
    }
    return found.pop() if len(found) == 1 else ()


def _simpler(folder: Folder, value: Value) -> Iterator[Value]:
    """The forms in which the patterns below expect a mean and an inverse root."""
    for found in matches(op("divide", "one", op("sqrt", "x")), value):
        if folder.number(found["one"]) == 1:
            yield found["x"].apply("rsqrt")
    for found in matches(op("divide", maybe("reshape", op("sum", "x", called="sum")), "n"), value):
        x, axes = found["x"], _axes(found["sum"])
        if axes and folder.number(found["n"]) == product(x.shape[axis] for axis in axes):
            mean = x.graph.emit("mean", x, axes=axes, keepdims=True)
            yield from [mean.reshape(value.shape)] if product(found["n"].shape) == 1 else []


def _as_affine(operand: Value, x: Value, axis: int) -> Value | None:
    """A gain or a bias, if it varies only over the dimensions that are normalised."""
    wanted = x.shape[axis:]
    fits = operand.rank <= x.rank and (1,) * (x.rank - operand.rank) + operand.shape
    return operand.reshape(wanted) if fits == (1,) * axis + wanted else None


def _norm_matches(value: Value) -> Iterator[tuple[str, Match]]:
    for name, pattern in _NORMS:
        for found in matches(pattern, value):
            if "factor" not in found:
                yield name, found
            else:
                for whole in matches(_inverse_root(_VARIANCE), found["factor"], found):
                    yield name, whole


def _norms(folder: Folder, value: Value) -> Iterator[Value]:
    for name, found in _norm_matches(value):
        x, epsilon = found["x"], folder.number(found["epsilon"])
        axes = _axes(*(found[each] for each in ("mean", "power") if each in found))
        is_clamped = "zero" not in found or folder.number(found["zero"]) == 0
        if axes and axes == tuple(range(axes[0], x.rank)) and epsilon is not None and is_clamped:
            result = x.graph.emit(name, x, axis=axes[0], epsilon=epsilon)
            if "gain" in found:
                result = fused(folder, result * found["gain"])
            yield fused(folder, result + found["bias"]) if "bias" in found else result


def _affine(folder: Folder, value: Value) -> Iterator[Value]:
    for name, pattern in (
        ("rms_norm", op("multiply", op("rms_norm", "x", called="norm"), "last")),
        ("layer_norm", op("multiply", op("layer_norm", "x", called="norm"), "last")),
        ("layer_norm", op("add", op("layer_norm", "x", "gain", called="norm"), "last")),
    ):
        for found in matches(pattern, value):
            x, options = found["x"], _options(found["norm"])
            if last := _as_affine(found["last"], x, options["axis"] % x.rank):
                gain = [found["gain"]] if "gain" in found else []
                yield x.graph.emit(name, x, *gain, last, **options)


def _softmax(folder: Folder, value: Value) -> Iterator[Value]:
    for found in matches(_SOFTMAX, value):
        if len(axes := _axes(found["top"], found["total"])) == 1:
            yield value.graph.emit("softmax", found["x"], axis=axes[0])
    for found in matches(_LOG_SOFTMAX, value):
        if len(axes := _axes(found["top"], found["total"])) == 1:
            yield log_probabilities(found["x"], axes[0]).cast(value.dtype)


@dataclass(frozen=True)
class _Scores:
    """`scale * query @ keys`, under a mask. `keys` are transposed."""

    query: Value
    keys: Value
    scale: float
    mask: Value | None = None

    def masked(self, mask: Value) -> "_Scores":
        if self.mask is None:
            return replace(self, mask=mask)
        earlier, later = (self._additive(each) for each in (self.mask, mask))
        return replace(self, mask=earlier + later)

    def _additive(self, mask: Value) -> Value:
        return mask if mask.dtype.is_float else self.query.like(0).where(mask, -math.inf)


def _unscaled(folder: Folder, value: Value) -> tuple[Value, float]:
    for name in ("multiply", "divide"):
        for found in matches(op(name, "x", "factor"), value):
            factor = folder.number(found["factor"])
            if factor and math.isfinite(factor) and factor > 0 and found["x"].shape == value.shape:
                return found["x"], factor if name == "multiply" else 1 / factor
    return value, 1.0


def _scores(folder: Folder, value: Value, masks: int = 3) -> Iterator[_Scores]:
    plain, scale = _unscaled(folder, value)
    for found in matches(op("matmul", "query", "keys"), plain):
        (query, first), (keys, second) = (_unscaled(folder, found[n]) for n in ("query", "keys"))
        if plain.shape == value.shape:
            yield _Scores(query, keys, scale * first * second)
    for inner, mask in _masks(folder, value) if masks else ():
        if inner.shape == value.shape:
            yield from (each.masked(mask) for each in _scores(folder, inner, masks - 1))


def _masks(folder: Folder, value: Value) -> Iterator[tuple[Value, Value]]:
    for found in matches(op("add", "scores", "mask"), value):
        yield found["scores"], found["mask"]
    for is_kept, sides in ((True, ("scores", "fill")), (False, ("fill", "scores"))):
        for found in matches(op("where", "mask", *sides), value):
            fill = folder.number(found["fill"])
            if fill is not None and fill <= _ABSORBING:
                kept = found["mask"] if is_kept else ~found["mask"]
                yield (
                    found["scores"],
                    kept if fill == -math.inf else value.like(0).where(kept, fill),
                )


def _untransposed(keys: Value) -> Value:
    """An exporter may merge batch and heads around the transpose, which hinders sharding."""
    *batch, width, tokens = keys.shape
    merged = op("reshape", op("transpose", op("reshape", "key"), called="swapped"))
    for found in matches(merged, keys):
        is_swap = _options(found["swapped"])["order"] == (0, 2, 1)
        if is_swap and found["swapped"].shape[1:] == (width, tokens):
            return found["key"].reshape((*batch, tokens, width))
    return keys.transpose([*range(len(batch)), keys.rank - 1, keys.rank - 2])


def _zeroes_hidden_rows(folder: Folder, found: Match, scores: _Scores) -> bool:
    """Whether the guard does only what `relax.attention` does for a row with no score left."""
    if "mask" in found:
        mask = found["mask"]
        is_own = scores.mask is not None and scores.mask.ssa is mask.ssa
        is_by_row = _axes(found["top"]) == (mask.rank - 1,)
        if not (is_own and is_by_row and folder.number(found["lowest"]) == -math.inf):
            return False
    return folder.number(found["zero"]) == 0


def _attention(folder: Folder, value: Value) -> Iterator[Value]:
    for found in matches(_ATTENTION, value):
        weights, values = found["weights"], found["value"]
        if _options(weights)["axis"] != weights.rank - 1 or not values.dtype.is_float:
            continue
        for scores in _scores(folder, found["scores"]):
            if "zero" in found and not _zeroes_hidden_rows(folder, found, scores):
                continue
            query, key = scores.query, _untransposed(scores.keys)
            # Only a head that all share may broadcast: attention reads fewer heads in runs.
            is_plain = query.shape[:-2] == weights.shape[:-2] == value.shape[:-2]
            if is_plain and query.dtype is values.dtype and key.shape[:-1] == values.shape[:-1]:
                yield attention(query, key, values, scores.mask, scores.scale)
