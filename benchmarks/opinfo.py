"""Compares Meshloom with eager PyTorch on the f32 samples of torch's OpInfo database.

With `--gradients`, it compares the gradients of the f64 samples with autograd's.
"""

import argparse
import atexit
import copy
import fnmatch
import functools
import gc
import json
import os
import random
import unittest
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._export import utils as export_utils
from torch.utils import _pytree as pytree

import meshloom as ml
from meshloom.core.errors import InternalError
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.driver.gradients import backward_model
from meshloom.frontends.imported import KEY
from meshloom.frontends.pytorch import import_torch

VERDICTS = ("crashed", "wrong", "refused", "passed")
"""An operator's verdict is the first of these that any of its samples has."""

RELATIVE, ABSOLUTE = 1e-4, 1e-5
"""The absolute tolerance is scaled by the greatest finite magnitude of a result, if above 1."""

F64_TOLERANCE = 1e-8
"""Takes the place of both for a gradient in f64."""

_BATCH = 32
"""Samples in one module. Exporting it costs far less than exporting each."""


class Outcome(NamedTuple):
    verdict: str
    message: str = ""


class Case(NamedTuple):
    """A sample's arguments, and what eager PyTorch gives for them.

    With `cotangents`, for the results at these positions, that is a gradient for each tensor.
    """

    leaves: list[Any]
    structure: pytree.TreeSpec
    wanted: Any
    cotangents: dict[int, torch.Tensor] | None = None

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]


class Calls(nn.Module):
    """Calls an operator on several samples. Each of their tensors is an input of the program."""

    def __init__(self, operator: Any, cases: Sequence[Case]) -> None:
        super().__init__()
        self.operator = operator
        self.positions = [list(case.cotangents or ()) for case in cases]
        self.arguments: Callable[[Iterator[torch.Tensor]], list[Any]] = lambda tensors: [
            _arguments(case, tensors) for case in cases
        ]

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        found = [self.operator(*args, **kwargs) for args, kwargs in self.arguments(iter(tensors))]
        pairs = zip(found, self.positions, strict=True)
        return [[pytree.tree_leaves(y)[n] for n in some] if some else y for y, some in pairs]


def _arguments(case: Case, tensors: Iterator[torch.Tensor]) -> Any:
    leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in case.leaves]
    return case.structure.unflatten(leaves)


def _has_gradient(operator: Any) -> bool:
    """In f64, and not one that PyTorch's own tests know to be wrong."""
    marks = (d for d in operator.decorators if getattr(d, "test_name", "") == "test_fn_grad")
    is_wrong = any(unittest.expectedFailure in each.decorators for each in marks)
    return torch.float64 in operator.supported_backward_dtypes("cpu") and not is_wrong


def operators(patterns: Sequence[str] = (), gradients: bool = False) -> list[Any]:
    """Those that take f32 on the CPU, or else that have a gradient in f64."""
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        each
        for each in op_db
        if (_has_gradient(each) if gradients else each.supports_dtype(torch.float32, "cpu"))
        and any(fnmatch.fnmatchcase(each.full_name, pattern) for pattern in patterns or ["*"])
    ]


def _samples(operator: Any, gradients: bool) -> list[Any]:
    """In a seeded order, so that the first few are of all kinds."""
    torch.manual_seed(0)
    dtype = torch.float64 if gradients else torch.float32
    samples = list(operator.sample_inputs("cpu", dtype, requires_grad=gradients))
    return random.Random(0).sample(samples, len(samples))


def _case(operator: Any, sample: Any) -> Case | None:
    """Nothing if PyTorch itself cannot run the sample on this machine."""
    arguments = (sample.input, *sample.args), sample.kwargs
    try:
        args, kwargs = copy.deepcopy(arguments)
        return Case(*pytree.tree_flatten(arguments), operator(*args, **kwargs))
    except Exception:
        return None


@torch.enable_grad()
def _gradient_case(operator: Any, sample: Any) -> Case | None:
    """Nothing if autograd gives it no gradient."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    fresh = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), leaves
    )
    case = Case(fresh, structure, None)
    try:
        args, kwargs = _arguments(case, (x.clone() for x in case.tensors))
        results = pytree.tree_leaves(operator(*args, **kwargs))
        varying = {n: y for n, y in enumerate(results) if getattr(y, "requires_grad", False)}
        cotangents = {n: torch.randn_like(y) for n, y in varying.items()}
        wrt = [x for x in case.tensors if x.requires_grad]
        found = torch.autograd.grad(
            list(varying.values()), wrt, list(cotangents.values()), materialize_grads=True
        )
    except Exception:
        return None
    return case._replace(wanted=[each.to_dense() for each in found], cotangents=cotangents)


def _gradients(calls: Calls, cases: Sequence[Case], options: dict[str, Any]) -> list[Any] | None:
    """For each case, those of its tensors that require one. Nothing if it draws random numbers."""
    inputs = tuple(tensor for case in cases for tensor in case.tensors)
    imported = import_torch(calls, inputs, training=True)
    if any(p.name == KEY and p.value.uses for p in parameters(entry_function(imported.module))):
        return None
    seeds = [seed for case in cases for seed in (case.cotangents or {}).values()]
    wrt = {f"tensors.{n}": x for n, x in enumerate(inputs) if x.requires_grad}
    given = [*(x.detach() for x in inputs), torch.tensor(0)]
    model, names = backward_model(imported, given, dict(enumerate(seeds)), list(wrt))
    with ml.compile(model, **options) as program:
        found = dict(zip(names, pytree.tree_leaves(program(*given, *seeds)), strict=True))
    gradients = (found.get(name, torch.zeros_like(x)) for name, x in wrt.items())
    return [[next(gradients) for _ in case.wanted] for case in cases]


def _compare(operator: Any, result: Any, case: Case) -> Outcome:
    is_f64 = all(x.dtype is torch.float64 for x in (case.cotangents or {}).values())
    relative, absolute = [F64_TOLERANCE] * 2 if case.cotangents and is_f64 else (RELATIVE, ABSOLUTE)
    try:
        for ours, theirs in zip(*map(pytree.tree_leaves, (result, case.wanted)), strict=True):
            if not isinstance(theirs, torch.Tensor):
                assert ours == theirs, f"{ours} is not {theirs}"
            elif operator.has_nondeterministic_output:
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "the types differ"
            elif theirs.is_floating_point():
                scale = max([1, *theirs[theirs.isfinite()].abs().tolist()])
                torch.testing.assert_close(
                    ours, theirs, equal_nan=True, rtol=relative, atol=absolute * scale
                )
            else:
                torch.testing.assert_close(ours, theirs)
    except (AssertionError, ValueError) as error:
        return Outcome("wrong", " ".join(str(error).split()))
    return Outcome("passed")


def _together(operator: Any, cases: Sequence[Case], options: dict[str, Any]) -> list[Outcome]:
    """An outcome for each case, or a single one if the program gives no results."""
    inputs = tuple(tensor for case in cases for tensor in case.tensors)
    workers = options["mesh"].size
    cut = {
        f"tensors.{n}": f"S[{random.Random(n).randrange(x.dim())}]"
        for n, x in enumerate(inputs)
        if x.dim() and workers > 1
    }
    calls, options = Calls(operator, cases), options | {"shard": cut}
    try:
        if not cases[0].cotangents:
            with ml.compile(calls, inputs, **options) as program:
                results = program(*inputs)
        elif (results := _gradients(calls, cases, options)) is None:
            return [Outcome("random")]
    except Exception as error:
        is_refusal = isinstance(error, ml.Error) and not isinstance(error, InternalError)
        return [Outcome("refused" if is_refusal else "crashed", " ".join(str(error).split()))]
    return [_compare(operator, got, case) for got, case in zip(results, cases, strict=True)]


def _outcomes(operator: Any, cases: Sequence[Case], options: dict[str, Any]) -> Iterator[Outcome]:
    """If a batch gives no results, each of its samples is tried alone."""
    for start in range(0, len(cases), _BATCH):
        batch = cases[start : start + _BATCH]
        if len(found := _together(operator, batch, options)) == len(batch):
            yield from found
        else:
            yield from (_together(operator, [case], options)[0] for case in batch)


def judge(
    operator: Any, limit: int | None, patience: int, gradients: bool = False, **options: Any
) -> dict[str, Any]:
    """Stops early only if each of the first `patience` samples is refused."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples, prepare = _samples(operator, gradients), _gradient_case if gradients else _case
        cases = [case for sample in samples[:limit] if (case := prepare(operator, sample))]
        counts, messages = Counter[str](), dict[str, str]()
        for outcome in _outcomes(operator, cases, options):
            counts[outcome.verdict] += 1
            messages.setdefault(outcome.verdict, outcome.message)
            if counts["refused"] == counts.total() == patience:
                break
    verdict = next((each for each in VERDICTS if counts[each]), "without a reference")
    record = {"name": operator.full_name, "verdict": verdict, "samples": len(samples)}
    return record | {"outcomes": dict(counts), "message": messages.get(verdict, "")}


def _totals(records: Sequence[dict[str, Any]]) -> str:
    verdicts = Counter(record["verdict"] for record in records)
    outcomes = sum((Counter(record["outcomes"]) for record in records), Counter[str]())
    whole = sum(record["outcomes"].get("passed") == record["samples"] for record in records)
    return (
        f"operators: {dict(verdicts)}, of which {whole} passed every sample that they have\n"
        f"samples: {dict(outcomes)}, of {sum(record['samples'] for record in records)}"
    )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators, or globs of them (default: all)")
    parser.add_argument("--limit", type=int, help="the most samples of one operator")
    parser.add_argument(
        "--patience",
        type=int,
        default=2,
        help="leave an operator whose first so many samples are refused; 0 never does (default: 2)",
    )
    parser.add_argument("--gradients", action="store_true", help="check gradients, in f64")
    parser.add_argument("--target", default="cpu", choices=["cpu", "numpy", "interpret", "cuda"])
    parser.add_argument("--workers", type=int, default=1, help="shard each input over so many")
    parser.add_argument(
        "--record",
        type=Path,
        help="a file of JSON lines to add to; its operators are not run again",
    )
    flags = parser.parse_args(arguments)
    if not (chosen := operators(flags.names, flags.gradients)):
        parser.error("no operator has such a name")
    lines = flags.record.read_text().splitlines() if flags.record and flags.record.exists() else []
    records = {record["name"]: record for record in map(json.loads, lines)}
    options = {"target": flags.target, "mesh": ml.Mesh(tp=flags.workers)}
    for operator in (each for each in chosen if each.full_name not in records):
        record = records[operator.full_name] = judge(
            operator, flags.limit, flags.patience, flags.gradients, **options
        )
        print(f"{record['name']}: {record['verdict']} {record['message'][:200]}", flush=True)
        if flags.record:
            with flags.record.open("a") as file:
                print(json.dumps(record), file=file)
    found = [records[each.full_name] for each in chosen]
    print(_totals(found))
    return any(record["verdict"] in VERDICTS[:2] for record in found)


if __name__ == "__main__":
    os.environ["MESHLOOM_CACHE_DIR"] = "off"
    operators()
    gc.freeze()
    atexit.register(gc.unfreeze)
    # Each decomposition would list all of PyTorch's ops again, fifty times over.
    export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
    raise SystemExit(main())
