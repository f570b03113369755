"""Telling the conditions on sizes that a model depends on from those of PyTorch's kernels.

While it traces, PyTorch asks whether sizes are 1 to find out whether a tensor is contiguous, and
records "not 1" as a guard. Meshloom has no strides, and such a guard would refuse a batch of one
for nothing. But the model's own `if n == 1` gives the very same guard, so its decisions are
recorded as it makes them.

PyTorch's symbols are also positive, so that `n == 0` is false before anything can record it. Where
the model's comparison is settled in that way, its sizes are required not to be 0.
"""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import product
from unittest.mock import patch

import sympy  # type: ignore[import-untyped]
import torch
from torch._subclasses.fake_impls import op_implementations_dict
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.symbols import expression

_COMPARISONS = {
    **{"__eq__": sympy.Eq, "__ne__": sympy.Ne, "__lt__": sympy.Lt, "__le__": sympy.Le},
    **{"__gt__": sympy.Gt, "__ge__": sympy.Ge, "__sym_max__": sympy.Max, "__sym_min__": sympy.Min},
}
_NUMBER = int | float | torch.SymInt | torch.SymFloat
# Export puts a function of its own in place of `min` and `max`, which passes through its modes.
_RELAYS = (
    "_tensor_min_max",
    "_tensor_min_max.<locals>.<lambda>",
    "torch_function",
    "torch_function__",
)


@contextmanager
def any_sizes() -> Iterator[None]:
    """Stops tracing from taking each dynamic size for at least 2, which it does without a guard."""
    with (
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        patch.object(torch, "_debug_has_internal_overlap", _overlaps_itself),
        patch.dict(op_implementations_dict, {torch.ops.aten.copy.default: _fake_copy}),
    ):
        yield


def _overlaps_itself(x: torch.Tensor) -> bool:
    """PyTorch's own test, before each `copy_`, asks first whether a size is at least 2."""
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True))


def _fake_copy(
    mode: object, op: object, x: torch.Tensor, source: torch.Tensor, *_: object, **__: object
) -> torch.Tensor:
    """PyTorch's own `copy` makes that test in C++."""
    fresh = x.clone() if _overlaps_itself(x) else x.new_empty_strided(x.shape, x.stride())
    return fresh.copy_(source)


@contextmanager
def recorded_decisions() -> Iterator[list[sympy.Basic]]:
    """Collects the conditions on which the model's Python code branches while it is traced."""
    decisions: list[sympy.Basic] = []

    def recording(name: str) -> AbstractContextManager[object]:
        decide = getattr(torch.SymBool, name)

        def record(condition: torch.SymBool) -> object:
            outcome = decide(condition)
            if _is_asked_by_model() and not ShapeEnv._suppress_guards_tls():
                decisions.append(condition.node.expr if outcome else ~condition.node.expr)
            return outcome

        return patch.object(torch.SymBool, name, record)

    def comparing(kind: type, name: str) -> AbstractContextManager[object]:
        compare, through = getattr(kind, name), _RELAYS if name.startswith("__sym") else ()

        def record(left: object, right: object) -> object:
            if isinstance(right, _NUMBER) and _is_asked_by_model(through):
                decisions.extend(_taken_for_positive(name, expression(left), expression(right)))
            return compare(left, right)

        return patch.object(kind, name, record)

    with recording("__bool__"), recording("__int__"), ExitStack() as undo:
        for kind, name in product((torch.SymInt, torch.SymFloat), _COMPARISONS):
            undo.enter_context(comparing(kind, name))
        yield decisions


def _taken_for_positive(name: str, left: sympy.Expr, right: sympy.Expr) -> list[sympy.Basic]:
    """That its symbols are not 0, if the outcome of the comparison rests on that."""
    compare, symbols = _COMPARISONS[name], (left - right).free_symbols
    sizes = {each: sympy.Dummy(integer=True, nonnegative=True) for each in symbols}
    general = compare(left.xreplace(sizes), right.xreplace(sizes))
    if isinstance(compare(left, right), compare) or not isinstance(general, compare):
        return []
    return [sympy.Ge(each, 1, evaluate=False) for each in sorted(symbols, key=str)]


def _is_asked_by_model(through: tuple[str, ...] = ()) -> bool:
    """PyTorch's layers and functions count as part of the model, and the rest of it does not."""
    frames = traceback.walk_stack(inspect.currentframe())
    own = (frame for frame, _ in frames if not frame.f_code.co_qualname.endswith(through))
    modules = (frame.f_globals.get("__name__", "") for frame in own)
    if through:
        modules = (name for name in modules if not name.startswith(f"{__package__}.loops."))
    # The truth of a `SymInt` is asked for by way of the module `torch` itself.
    asker = next(name for name in modules if name not in (__name__, "torch"))
    is_ours = asker.startswith(("torch.", "meshloom.frontends.pytorch."))
    return not is_ours or asker.startswith(("torch.nn.", "torch.functional"))


def _guards(program: ExportedProgram) -> list[sympy.Basic]:
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes: Iterator[object] = (
        n for value in values if isinstance(value, torch.Tensor) for n in value.shape
    )
    shape_env = next((n.node.shape_env for n in sizes if isinstance(n, torch.SymInt)), None)
    return [guard.expr for guard in shape_env.guards] if shape_env else []


def given_guards(program: ExportedProgram) -> list[sympy.Basic]:
    """The guards of a program that the user exported, any of which may be the model's decision."""
    guards = _guards(program)
    if program._guards_code and not guards:
        raise ModelError(
            f"the exported program assumes {program._guards_code[0]}, which cannot be read back "
            "from a saved program; compile the module, or the program as export returns it"
        )
    return guards


def shape_guards(program: ExportedProgram) -> list[sympy.Basic]:
    """The guards on which the shapes of ops' results may depend: all but those of the form `!=`."""
    return [g for g in _guards(program) if g.atoms(sympy.Rel) != g.atoms(sympy.Ne)]
