"""Telling a model's caches from Python state on which its later calls depend.

A program repeats the model's first call. That is right if a call after any other gives the same
results, and leaves the same state, as a first call would: by induction, all calls then do. So a
first call and a second are traced side by side, and compared op by op.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.failures import quiet
from meshloom.frontends.pytorch.effects.buffers import buffers_of, write_back
from meshloom.frontends.pytorch.effects.reachable import Reachable, is_same
from meshloom.frontends.pytorch.effects.watching import Around, Effects
from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.guards import any_sizes
from meshloom.frontends.pytorch.mutation import is_write

Call: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]

_ATEN = torch.ops.aten
_COPIES = _ATEN.clone, _ATEN.alias, _ATEN.detach, _ATEN.detach_, _ATEN.lift_fresh_copy, _ATEN.copy
_SYMBOLIC = torch.SymInt | torch.SymFloat


def check_repeatable(
    model: nn.Module,
    first: ExportedProgram,
    effects: Effects,
    trace: Callable[[Around], ExportedProgram],
    resized: Callable[[], Sequence[Call]],
) -> None:
    """`first` is the trace that had these effects, and `trace` exports the model again. `resized`
    gives the example, then calls of other sizes.
    """
    if not effects.changes or _only_settles(model, first, effects, trace):
        return
    probe = _Probe(model, effects)
    try:
        program = trace(probe.run)
        # An op that gives back its operand, such as `weight.to(dtype)`, stands for the operand
        # from then on. Functionalisation removes those, as it does writes.
        if any(map(is_write, program.graph.nodes)) or probe.unequal(program):
            with tracing(), any_sizes():
                program = program.run_decompositions({})
    except ModelError as error:
        raise _refusal(model, effects, probe.differing) from error
    if differing := probe.unequal(program):
        raise _refusal(model, effects, differing)
    if probe.sized and not _ignores_earlier_sizes(model, effects, resized()):
        raise _refusal(model, effects, probe.sized)


def _only_settles(
    model: nn.Module,
    first: ExportedProgram,
    effects: Effects,
    trace: Callable[[Around], ExportedProgram],
) -> bool:
    """Whether a first call only sets flags and the like, with which a call has the very same
    trace and changes nothing more. That is common, and takes a fraction of the probe's time.
    """
    is_plain = all(type(new) is str for new in effects.changes.values())
    if not is_plain or sum(map(len, effects.settings.values())) < len(effects.changes):
        return False
    later = Effects()

    def run(call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        start = Reachable({"": model})
        try:
            start.assign(effects.settings)
            if start.changes() != effects.changes:
                raise ModelError("the first call's changes cannot be made again")
            return later.record(model, call, args, kwargs)
        finally:
            start.restore()

    try:
        second = trace(run)
    except ModelError:
        return False
    is_settled = not later.changes and not later.inspected
    return is_settled and (listing := _listing(first)) is not None and listing == _listing(second)


def _listing(program: ExportedProgram) -> list[object] | None:
    """All that it computes, unless an op stands for code that the graph does not show."""
    found: list[object] = [program.call_spec.out_spec, program.graph_signature]
    for node in program.graph.nodes:
        if node.op == "get_attr" or getattr(node.target, "namespace", "aten") != "aten":
            return None
        found.append((node.name, node.target, repr((node.args, node.kwargs))))
    for constant in program.constants.values():
        if type(constant) is not Tensor:
            return None
        flat = constant.detach().flatten()
        values = None if flat.is_meta else flat.contiguous().view(torch.uint8).cpu().numpy().data
        found.append((constant.shape, constant.dtype, values))
    return found


def _refusal(model: nn.Module, effects: Effects, suspects: Sequence[str]) -> ModelError:
    name = next(name for name in (*suspects, *effects.changes) if name in effects.changes)
    old, new = dict(model.named_buffers()).get(name), effects.changes[name]
    if old is not None and isinstance(new, Tensor):
        what = "shape" if old.dtype == new.dtype else f"type, from {old.dtype} to {new.dtype}"
        return ModelError(
            f'the buffer "{name}" changes its {what}, but state keeps one type and shape; '
            "register it with those that it will need, and write into it"
        )
    return ModelError(
        f'"{name}" changes from call to call, but a program would repeat the first call\n'
        "  keep it in a buffer (register_buffer), or pass it in and return its new value; "
        "if it is only set up once, call the model before compiling it"
    )


@dataclass
class _Probe:
    """Its graph gives pairs: each of `names` after a first call, and after a second."""

    model: nn.Module
    effects: Effects
    names: Sequence[str] = ()
    differing: Sequence[str] = ()
    sized: Sequence[str] = ()
    """What may remember the sizes of an earlier call, which here are those of the later one."""

    def unequal(self, program: ExportedProgram) -> list[str]:
        """The names whose pairs its graph computes in different ways."""
        numbers = _value_numbers(program)
        pairs = zip(self.names, numbers[::2], numbers[1::2], strict=True)
        return [name for name, first, second in pairs if first != second]

    def run(
        self, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Tensor]:
        start, given = Reachable({"": self.model}), (args, kwargs)
        written = [each for each in buffers_of(self.model) if each.path in self.effects.written]
        initial = [each.tensor.clone() for each in written]

        def outcome(change: Callable[[Tensor], Tensor]) -> dict[str, object]:
            for each, value in zip(written, initial, strict=True):
                each.tensor.copy_(change(value))
            args, kwargs = pytree.tree_map_only(Tensor, change, given)
            start.refuse_iterators()
            results = write_back(buffers_of(self.model), call(*args, **kwargs))
            found = {f"result {n}": leaf for n, leaf in enumerate(pytree.tree_leaves(results))}
            found |= {f"buffer {b.path}": b.tensor for b in written}
            # If a call changes nothing, another thread or the collector made any change seen here.
            return found | start.changes() if self.effects.changes_state else found

        try:
            first = pytree.tree_map_only(Tensor, torch.clone, outcome(torch.clone))
            start.restore()
            earlier = outcome(lambda x: (x == 0).to(x.dtype))
            second = outcome(torch.clone)
        finally:
            start.restore()
        tensors = (name for name, value in first.items() if isinstance(value, Tensor))
        self.names = [name for name in tensors if isinstance(second.get(name), Tensor)]
        others = (name for name in first | second if name not in self.names)
        self.differing = [n for n in others if not is_same(first.get(n), second.get(n))]
        if self.differing:
            raise ModelError("a second call differs")
        self.sized = [
            name
            for name, value in second.items()
            if name in self.effects.changes
            and (isinstance(value, _SYMBOLIC) or (name in self.names and value is earlier[name]))
        ]
        pairs = [side[name] for name in self.names for side in (first, second)]
        return pytree.tree_map_only(Tensor, torch.clone, pairs)  # type: ignore[no-any-return]


def _value_numbers(program: ExportedProgram) -> list[int]:
    """For each result, a number that is equal for those that are computed in the same way."""
    signature, numbers, known = program.graph_signature, dict[fx.Node, int](), dict[Hashable, int]()

    def spec(node: fx.Node) -> str:
        return f"{node.meta['val'].shape} {node.meta['val'].dtype}"

    def key(node: fx.Node) -> Hashable:
        if not isinstance(value := node.meta.get("val"), Tensor | tuple | list | None):
            return str(value)
        if (path := signature.inputs_to_lifted_tensor_constants.get(node.name)) is not None:
            # A literal in the model's code becomes a new constant each time that it is evaluated.
            constant = program.constants[path]
            if type(constant) is Tensor and not constant.is_meta and "lifted_tensor" in path:
                return spec(node), constant.flatten().view(torch.uint8).numpy().tobytes()
        if node.op != "call_function":
            return node
        name, operands = str(getattr(node.target, "overloadpacket", "")), node.args
        if name.endswith("_like") or name.startswith("aten.new_"):
            operands = spec(node), *operands[1:]
        return node.target, repr(fx.map_arg((operands, node.kwargs), lambda n: f"%{numbers[n]}"))

    for node in program.graph.nodes:
        source = node.all_input_nodes[-1] if node.all_input_nodes else node
        if getattr(node.target, "overloadpacket", None) in _COPIES and spec(node) == spec(source):
            numbers[node] = numbers[source]
        else:
            numbers[node] = known.setdefault(key(node), len(known))
    by_name = {node.name: number for node, number in numbers.items()}
    return [by_name[str(name)] for name in signature.user_outputs]


def _ignores_earlier_sizes(model: nn.Module, effects: Effects, calls: Sequence[Call]) -> bool:
    """A table that is kept while it is long enough makes other ops but the same values, so this
    runs the model: the example must give after a call of another size what it gives alone.
    """
    if not calls[1:]:
        return True
    start, (example, *others) = Reachable({"": model}), calls
    written = [each for each in buffers_of(model) if each.path in effects.written]

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for each in written:
            each.table[each.name] = each.tensor.clone()
        leaves = pytree.tree_leaves(model(*args, **kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def after(*earlier: Call) -> Any:
        try:
            for call in earlier:
                # The model need not accept that size.
                with suppress(Exception):
                    run(*call)
            return run(*example)
        finally:
            start.restore()

    try:
        with quiet(), torch.no_grad():
            compare = partial(torch.testing.assert_close, after(), equal_nan=True)
            for other in others:
                compare(after(other))
    except Exception:
        return False
    return not any(each.is_meta for each in (*model.parameters(), *model.buffers()))
