"""PyTorch's `scan` and `associative_scan`, recorded like a Python loop.

Left to themselves they would start Dynamo, which is slow and makes fixed sizes dynamic, or write
out a tree of slices, which fixes the length.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from meshloom.frontends.pytorch.loops.steps import Site, Step, any_step
from meshloom.frontends.pytorch.loops.tape import Tape


class Recorder(NamedTuple):
    """`on_tape` calls a function and records it. `run` makes the op, for a length and operands."""

    site: Site
    tape: Tape
    on_tape: Callable[[Callable[[], Any]], Any]
    run: Callable[[Any, Step, list[Tensor]], list[Tensor]]

    def slots(self, tree: object) -> list[int]:
        return list(map(self.tape.slot, pytree.tree_leaves(tree)))

    def operands(self, first: Sequence[Tensor]) -> list[Tensor]:
        """These take the place of the first that the tape has."""
        others = (self.tape.values[slot] for slot in self.tape.operands[len(first) :])
        return [*first, *(each for each in others if isinstance(each, Tensor))]


def _state(like: Tensor, shape: Sequence[int]) -> Tensor:
    """In training, it may come to require a gradient in some step."""
    return like.new_empty(shape).requires_grad_(
        torch.is_grad_enabled() and like.is_floating_point()
    )


def _scan(
    recorder: Recorder, _: object, step: Any, initial: list[Tensor], xs: list[Tensor]
) -> tuple[Any, Any]:
    index = any_step(length := xs[0].shape[0])
    with disable_proxy_modes_tracing():
        slots = recorder.slots(state := [_state(x, x.shape) for x in initial])
        after, outputs = recorder.on_tape(lambda: step(*state, *(x.select(0, index) for x in xs)))
    following = dict(zip(slots, recorder.slots(after), strict=True))
    stacked = recorder.slots([x for x in pytree.tree_leaves(outputs) if x is not None])
    recorded = Step(recorder.site, recorder.tape, index, following, (), stacked, can_unroll=False)
    results = iter(recorder.run(length, recorded, recorder.operands(initial)))
    return pytree.tree_map_only(Tensor, lambda _: next(results), (after, outputs))  # type: ignore[no-any-return]


def _step_by_step(_: object, step: Any, initial: list[Tensor], xs: list[Tensor]) -> tuple[Any, Any]:
    state, outputs = initial, []
    for position in range(xs[0].shape[0]):
        state, output = step(*pytree.tree_leaves(state), *(x[position] for x in xs))
        outputs.append(output)
    return state, pytree.tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *outputs)


def in_training(record: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """For a scan that cannot be recorded. PyTorch's capture of a step would lose `no_grad`, and the
    `backward` of an `autograd.Function`.
    """
    return _step_by_step if record is _scan else plain


def _combined(recorder: Recorder, combine: Any, xs: list[Tensor]) -> tuple[list[Tensor], Any]:
    with disable_proxy_modes_tracing():
        slots = recorder.slots(pair := [_state(x, x.shape[1:]) for x in (*xs, *xs)])
        both = recorder.on_tape(partial(combine, *pair))
    following = dict(zip(slots[: len(xs)], recorder.slots(both), strict=True))
    recorded = Step(recorder.site, recorder.tape, None, following)
    return recorder.run(xs[0].shape[0], recorded, recorder.operands([*xs, *xs])), both


def _pointwise(recorder: Recorder, _: object, combine: Any, xs: list[Tensor]) -> Any:
    results, form = _combined(recorder, combine, xs)
    return pytree.tree_structure(form).unflatten(results)


def _generic(recorder: Recorder, combine: Any, xs: list[Tensor]) -> list[Tensor]:
    """PyTorch has mapped the combiner over pairs of slices, and one pair is enough."""
    own = inspect.getclosurevars(combine.keywords["combine_fn"]).nonlocals["func"]
    return _combined(recorder, partial(combine, combine_fn=own), xs)[0]


_ASSOCIATIVE = import_module("torch._higher_order_ops.associative_scan")

STAND_INS: tuple[tuple[object, str, Callable[..., Any]], ...] = (
    (import_module("torch._higher_order_ops.scan"), "_maybe_compile_and_run_fn", _scan),
    (_ASSOCIATIVE, "_maybe_compile_and_run_fn", _pointwise),
    (_ASSOCIATIVE, "generic_associative_scan", _generic),
)
"""A function of one of PyTorch's modules, and what records its work. The last argument of each is
the tensors that are scanned.
"""
