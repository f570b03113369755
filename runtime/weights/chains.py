"""A JSON file that says by which chain of steps each parameter is made from a checkpoint."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshloom.core.errors import Error, ModelError, suggestion
from meshloom.runtime.weights.checkpoint import Checkpoint
from meshloom.runtime.weights.stored import Stored
from meshloom.runtime.weights.user_steps import Steps

MAX_STEPS = 64
"""In one parameter's chain, counting each level of nesting as one."""

_EXAMPLE = '{"parameters": {"fc1.weight": {"from": "dense.kernel", "steps": ["transpose"]}}}'


@dataclass(frozen=True)
class _Chain:
    sources: tuple[str | _Chain, ...]
    steps: tuple[tuple[str, Mapping[str, Any]], ...]


class Chains:
    """The checkpoint that the file names, with the `parameters` that it has chains for.

    Tensors and steps are looked up when a parameter is first asked for.
    """

    def __init__(self, path: Path, parameters: Collection[str]) -> None:
        try:
            checkpoint, chains = _parse(json.loads(path.read_bytes(), object_pairs_hook=_object))
            self._chains = _assign(chains, parameters)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not JSON: {error}") from None
        except Error as error:
            raise ModelError(f"{path}: {error}") from None
        self.checkpoint = Checkpoint(path.parent / Path(checkpoint).expanduser())
        self.chained = self._chains.keys()
        self._names = {*self.checkpoint.names, *self._chains}
        self._steps = Steps()
        self._made: dict[str, Stored] = {}

    @property
    def names(self) -> Collection[str]:
        return self._names

    def __getitem__(self, name: str) -> Stored:
        if name not in self._chains:
            return self.checkpoint[name]
        if name not in self._made:
            try:
                self._made[name] = self._make(*self._chains[name])
            except Error as error:
                reason = str(error).replace("\n  ", "; ")
                raise ModelError(f'"{name}" cannot be made: {reason}') from error
        return self._made[name]

    def _make(self, source: str | _Chain, stars: Sequence[str]) -> Stored:
        if isinstance(source, str):
            texts = iter(stars)
            name = re.sub(r"\*", lambda _: next(texts), source)
            if name not in self.checkpoint.names:
                raise ModelError(f'"{name}" is missing')
            return self.checkpoint[name]
        tensors, faults = [], []
        for each in source.sources:
            try:
                tensors.append(self._make(each, stars))
            except Error as error:
                faults.append(str(error))
        if faults:
            raise ModelError("; ".join(faults))
        for step, options in source.steps:
            tensors = [self._steps.apply(step, tensors, options)]
        return tensors[0]


def _assign(
    chains: Mapping[str, str | _Chain], parameters: Collection[str]
) -> dict[str, tuple[str | _Chain, Sequence[str]]]:
    """Each parameter's chain, with the text for each `*`. The key with most other text wins."""
    claims: dict[str, list[tuple[int, str, Sequence[str]]]] = {}
    unused = []
    for key in chains:
        pattern = re.compile("(.*)".join(map(re.escape, key.split("*"))), re.DOTALL)
        matches = [match for name in parameters if (match := pattern.fullmatch(name))]
        for match in matches:
            rank = len(key.replace("*", "")) + ("*" not in key)
            claims.setdefault(match[0], []).append((rank, key, match.groups()))
        if not matches:
            starred = (re.sub(r"\b\d+\b", "*", name) if "*" in key else name for name in parameters)
            unused.append(f'"{key}" matches no parameter{suggestion(key, set(starred))}')
    if unused:
        raise ModelError("\n  ".join(unused))
    chosen = {}
    for name, found in claims.items():
        (rank, key, stars), *others = sorted(found, reverse=True)
        if others and others[0][0] == rank:
            raise ModelError(f'"{others[0][1]}" and "{key}" both match "{name}"; name it in full')
        chosen[name] = chains[key], stars
    return chosen


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ModelError(f'"{key}" is given twice')
    return dict(pairs)


def _check_keys(data: Mapping[str, Any], *known: str) -> None:
    for key in sorted(data.keys() - known):
        raise ModelError(f'there is no field "{key}"; there are {" and ".join(known)}')


def _parse(data: Any) -> tuple[str, dict[str, str | _Chain]]:
    if not isinstance(data, dict) or not isinstance(data.get("parameters"), dict):
        raise ModelError(f"expected chains such as {_EXAMPLE}")
    _check_keys(data, "checkpoint", "parameters")
    if not isinstance(checkpoint := data.get("checkpoint", "."), str) or "\0" in checkpoint:
        raise ModelError(f'"checkpoint" must be a path, not {checkpoint!r}')
    chains = {}
    for key, chain in data["parameters"].items():
        try:
            chains[key] = _parse_chain(chain, key, MAX_STEPS)
        except Error as error:
            raise ModelError(f'"{key}": {error}') from None
    return checkpoint, chains


def _parse_chain(data: Any, key: str, room: int) -> str | _Chain:
    if isinstance(data, str):
        if data.count("*") > key.count("*"):
            raise ModelError(f'"{data}" has a * for which the parameter\'s name has none')
        return data
    if not isinstance(data, dict):
        raise ModelError(f'expected a tensor\'s name, or "from" and "steps", not {data!r:.60}')
    _check_keys(data, "from", "steps")
    sources, steps = (_listed(each) for each in (data.get("from", key), data.get("steps", [])))
    if (room := room - len(steps) - 1) < 0:
        raise ModelError(f"a chain may have at most {MAX_STEPS} steps")
    if not sources or (sources[1:] and not steps):
        raise ModelError('"from" needs one tensor, or several and a step that joins them')
    parsed = tuple(_parse_chain(each, key, room) for each in sources)
    return _Chain(parsed, tuple(map(_parse_step, steps)))


def _listed(data: Any) -> list[Any]:
    return data if isinstance(data, list) else [data]


def _parse_step(data: Any) -> tuple[str, Mapping[str, Any]]:
    if isinstance(data, str):
        return data, {}
    if not isinstance(data, dict) or not isinstance(data.get("step"), str):
        raise ModelError(
            f'a step is a name, or is written as {{"step": "cast", "dtype": "bf16"}}, '
            f"not {json.dumps(data):.60}"
        )
    return data["step"], {option: value for option, value in data.items() if option != "step"}
