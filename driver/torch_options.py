"""The options of the `torch.compile` back end, and what they mean for one of a model's graphs."""

from __future__ import annotations

import re
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakValueDictionary

from meshloom.core.errors import CompileError, ShardingError, suggestion
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Partial, R, format_placement, parse_placement
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.driver.options import Shard
from meshloom.frontends.pytorch.dynamo.names import Caller
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.session.session import Session
from meshloom.runtime.targets.devices import parse_target

_SESSIONS: WeakValueDictionary[object, Session] = WeakValueDictionary()
_STARTING = threading.Lock()


@dataclass(frozen=True)
class TorchOptions:
    """As the arguments of `compile`. `frozen` promises that no weight is written to."""

    mesh: Mesh | None = None
    shard: Shard | None = None
    precision: Precision | str | None = None
    target: TargetName | None = None
    session: SessionChoice | Session = None
    devices: list[int] | None = None
    timeout: float | None = None
    threads: int | None = None
    tune: bool = False
    frozen: bool = False

    @staticmethod
    def of(given: Mapping[str, Any], mode: str | None) -> TorchOptions:
        known = [each.name for each in fields(TorchOptions)]
        if mode is not None:
            raise CompileError(f'the back end "meshloom" has no mode "{mode}", only options')
        for name in sorted(given.keys() - known, key=str):
            raise CompileError(
                f'the back end "meshloom" has no option "{name}"; there are {", ".join(known)}'
                + suggestion(str(name), known)
            )
        if Precision.of((options := TorchOptions(**given)).precision).calibrate:
            raise CompileError(
                "calibrate: it takes the whole model, so it needs `meshloom.compile`"
            )
        if not isinstance(options.mesh, Mesh | None):
            raise ShardingError(f"mesh: expected one such as ml.Mesh(tp=2), not {options.mesh!r}")
        return options

    def workers(self) -> Session:
        """All graphs with the same options share them."""
        if isinstance(self.session, Session):
            return self.session
        chosen = SessionOptions.of(self.session, self.devices, self.timeout, threads=self.threads)
        key = self.mesh, parse_target(self.target), chosen
        with _STARTING:
            if (session := _SESSIONS.get(key)) is None or session.is_closed:
                session = _SESSIONS[key] = Session(key[0], chosen, target=key[1])
        return session

    def shard_for(self, names: Collection[str], caller: Caller, is_whole: bool) -> Shard | None:
        """The entries for a graph with these names. The rest must be for other graphs."""
        if not isinstance(self.shard, Mapping) or (is_whole and not caller.is_compiled):
            return self.shard
        elsewhere = [
            *(name for tied in caller.tensors.values() for name in tied),
            *caller.arguments,
        ]
        kept = {}
        for key, placement in self.shard.items():
            is_output = _is_output(key)
            if not isinstance(key, str) or _matches(key, names) or (is_output and is_whole):
                kept[key] = placement
            elif caller.is_compiled and not (
                is_output or _matches(key, elsewhere) or key.partition(".")[0] in caller.arguments
            ):
                near = (re.sub(r"\b\d+\b", "*", n) if "*" in key else n for n in elsewhere)
                hint = suggestion(key, set(near))
                raise ShardingError(f'shard: "{key}" matches no parameter or input{hint}')
        return kept


def _is_output(key: object) -> bool:
    return str(key).partition(".")[0] == "output"


def for_results(shard: Shard | None, count: int) -> Shard | None:
    """For a program of which only the first results, if any, are the graph's own."""
    if not isinstance(shard, Mapping):
        return shard
    kept = {key: placement for key, placement in shard.items() if not _is_output(key)}
    for name in (f"output.{n}" for n in range(count)):
        if keys := [key for key in (name, "output", "output.*") if key in shard]:
            kept[name] = shard[keys[0]]
    return kept


def with_inputs(shard: Shard | None, placements: Mapping[str, str]) -> Shard | None:
    """With these for inputs that the user does not know of. A partial sum arrives completed."""
    if not (shard and placements):
        return shard
    given = shard if isinstance(shard, Mapping) else {"*": shard}

    def completed(text: str) -> str:
        entries = parse_placement(text)
        return format_placement(tuple(R if isinstance(each, Partial) else each for each in entries))

    return {**given, **{name: completed(text) for name, text in placements.items()}}


def close_sessions() -> None:
    for session in list(_SESSIONS.values()):
        session.close()


def _matches(key: str, names: Collection[str]) -> bool:
    return key in names or any(fnmatchcase(name, key) for name in names)
