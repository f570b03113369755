"""Writing the user's overrides and registrations on the ops that they name."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, suggestion
from meshloom.core.precision import Choice, Op, Operand, Precision, Rule
from meshloom.dialects.relax.function import graph_functions, parameters
from meshloom.dialects.relax.marks import OWN_CLASS, mark, marked_rule
from meshloom.dialects.relax.operator import OPS, TensorOp
from meshloom.dialects.relax.ops import KernelCallOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import kernel_name
from meshloom.passes.precision.views import sources, weight_views
from meshloom.passes.stages.naming import lineage, path_of

Computation = TensorOp | KernelCallOp

_FOR_GRADIENTS = ("detach", "cotangent", "own_backward")
"""They compute nothing, and as calls of kernels they would lose their meaning."""


def is_convertible(dtype: DType, wanted: DType | None) -> bool:
    return dtype in (DType.F16, DType.BF16, DType.F32) and dtype is not wanted


def _names(function: func.FuncOp) -> dict[Computation, list[str]]:
    """For each op, the modules around it and then the weights that it reads, outermost first."""
    ops = list(function.body.block.ops)
    named: dict[SSAValue, str] = {p.value: p.name for p in parameters(function)}
    views, found = weight_views(ops), {}
    for op in ops:
        if isinstance(op, Computation):
            weights = [named[w] for value in op.inputs if value in views for w in sources(value)]
            # Hand-written IR has no module paths, but the names of its weights imply them.
            paths = [path_of(op)] if path_of(op) else [w.rpartition(".")[0] for w in weights]
            found[op] = [*(outer for path in paths for outer in lineage(path)), *weights]
    return found


def _described(op: Computation) -> Op:
    def operands(values: Iterable[SSAValue]) -> tuple[Operand, ...]:
        return tuple(
            Operand(tuple(n if isinstance(n, int) else str(n) for n in shape), dtype.text)
            for shape, dtype in map(spec_of, values)
        )

    options = dict(op.written_options.data.values) if isinstance(op, TensorOp) else {}
    return Op(kernel_name(op), path_of(op), operands(op.inputs), operands(op.results), options)


def _decided(key: str, choice: Choice, op: Computation) -> Rule | None:
    if isinstance(choice, Rule):
        return choice
    try:
        given = choice(_described(op))
        return None if given is None else Rule.of(given)
    except Exception as error:
        raise CompileError(
            f'precision: the function for "{key}" failed on {kernel_name(op)}: {error}'
        ) from error


def _keys_by_name(
    keys: Iterable[str], names: Mapping[str, str], operators: Collection[str]
) -> dict[str, list[str]]:
    """The keys that match each module, weight or `relax.<op>`, from the weakest to the strongest.

    A full name beats a glob, and a later glob an earlier one.
    """
    found: dict[str, list[str]] = {}
    for key in sorted(keys, key=names.__contains__):
        globbed = [own for name, own in names.items() if fnmatchcase(name, key)]
        matches = [names[key]] if key in names else globbed
        if not matches and (short := key.removeprefix("relax.")) in operators:
            matches = [f"relax.{short}"]
        if not matches:
            inner = sorted((name for name in names if name.endswith(f".{key}")), key=len)
            near = (
                f'\n  did you mean "*.{key}"?' if inner else suggestion(key, [*names, *operators])
            )
            raise CompileError(f'precision: "{key}" matches no op, kernel, module or weight{near}')
        for name in matches:
            found.setdefault(name, []).append(key)
    return found


def _report_missing(calls: Iterable[KernelCallOp], precision: Precision) -> None:
    counts = Counter(
        kernel_name(call)
        for call in calls
        if not marked_rule(call, OWN_CLASS)
        and any(is_convertible(spec_of(value).dtype, precision.dtype) for value in call.inputs)
    )
    if not counts or precision.dtype is None or precision.missing == "ignore":
        return
    listed = ", ".join(f"@{name} ({n} call{'s' * (n > 1)})" for name, n in counts.items())
    example = f'{{"{next(iter(counts))}": "never"}}'
    message = f"precision: no class is set for {listed}; give one in overrides, as in {example}"
    if precision.missing == "error":
        raise CompileError(message)
    warnings.warn(f"{message}. Until then it is not converted", stacklevel=2)


def classify(
    module: ModuleOp,
    precision: Precision,
    modules: Iterable[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> None:
    """Marks each op that a rule names, and reports the kernels that are left without a class.

    A mark that is there already wins, then a weight's name, the innermost module, an op's name in
    the overrides, and a registration. `modules` and `aliases` are further names that keys may have.
    """
    named = {op: names for f in graph_functions(module) for op, names in _names(f).items()}
    weights = (p.name for f in graph_functions(module) for p in parameters(f) if p.role == "weight")
    known = {*modules, *weights, *(name for names in named.values() for name in names)} - {""}
    overrides, operators = dict(precision.overrides), {*OPS, *map(kernel_name, named)}
    keys = _keys_by_name(overrides, {n: n for n in sorted(known)} | {**(aliases or {})}, operators)
    registered = {name.removeprefix("relax."): rule for name, rule in Precision.registered.items()}
    for op, names in named.items():
        if marked_rule(op) or (own := kernel_name(op)) in _FOR_GRADIENTS:
            continue
        choices = [(own, registered[own])] if own in registered else []
        choices += [(k, overrides[k]) for n in (f"relax.{own}", *names) for k in keys.get(n, ())]
        rules = (_decided(key, choice, op) for key, choice in reversed(choices))
        if rule := next(filter(None, rules), None):
            mark(op, rule)
    calls = (op for op in named if isinstance(op, KernelCallOp) and not marked_rule(op))
    _report_missing(calls, precision)
