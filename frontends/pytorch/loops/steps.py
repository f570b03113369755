"""A recorded step, and the op that stands for its whole loop in an exported graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import SymInt, Tensor
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx

from meshloom.frontends.pytorch.loops.tape import Tape


class Retrace(BaseException):
    """The model is to be traced again, with another plan for a loop. No model catches it."""


@dataclass
class Site:
    """A loop in the source, and the plan for it. The first step may be traced by itself, which is
    called peeling. With a `reason`, all steps are. A dynamic length is to be at `least` that.
    """

    place: str
    is_peeled: bool = False
    reason: str = ""
    is_dynamic: bool = False
    least: int = 0

    def failed(self, reason: str, may_peel: bool = True) -> Retrace:
        if may_peel and not self.is_peeled:
            self.is_peeled, self.least = True, 0
        else:
            self.reason = reason
        return Retrace()


@dataclass(eq=False)
class Step:
    """The loop gives the last value of each slot in `following`, which maps an operand to what
    takes its place in the next step; then of each in `last`; then all values of each in `stacked`.

    Without an `index`, it is the combiner of an associative scan, whose operands come first.
    """

    site: Site
    tape: Tape
    index: SymInt | None
    following: dict[int, int]
    last: Sequence[int] = ()
    stacked: Sequence[int] = ()
    is_reversed: bool = False
    can_unroll: bool = True
    body: GraphModule | None = None

    @property
    def results(self) -> list[int]:
        return [*self.following.values(), *self.last, *self.stacked]

    def trace(self, is_plain: Callable[[GraphModule], bool], table: Callable[[], Any]) -> None:
        """Makes `body`. Unless that `is_plain`, it is traced again without writes, and with the
        decompositions in the `table`.
        """
        operands = [self.tape.values[slot] for slot in self.tape.operands]

        def replay(*given: Any) -> list[Tensor]:
            return self.tape.replay(given, self.results)

        mode = detect_fake_mode(operands)
        assert mode
        with mode, torch.no_grad():
            self.body = make_fx(replay, pre_dispatch=True)(*operands)
            if not is_plain(self.body):
                pure = dispatch_functionalize(replay, FunctionalTensorMode(True, export=True))
                self.body = make_fx(pure, table(), pre_dispatch=True)(*operands)


def any_step(length: int | SymInt) -> SymInt:
    """A number below `length`, on whose value nothing can branch."""
    mode = detect_fake_mode()
    assert mode and mode.shape_env
    with mode.shape_env.ignore_fresh_unbacked_symbols(), disable_proxy_modes_tracing():
        index: SymInt = mode.shape_env.create_unbacked_symint()
        for is_inside in (index >= 0, index <= length - 1):
            torch._check(is_inside)  # type: ignore[no-untyped-call]
    return index


STEPS: WeakValueDictionary[str, Step] = WeakValueDictionary()
"""By the names that `meshloom::loop` takes, while a model is being imported."""


@torch.library.custom_op("meshloom::loop", mutates_args=())
def loop(step: str, length: int, operands: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """The results have the types of `like`. It is only ever traced."""
    raise NotImplementedError


@loop.register_fake
def _(step: str, length: int, operands: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(each) for each in like]
