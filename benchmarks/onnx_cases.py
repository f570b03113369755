"""Runs the onnx package's node cases, and counts those that pass and those that are refused.

    python benchmarks/onnx_cases.py [--target interpret] [--mesh tp=2] [--every 10] [REGEX]

It fails if a case gives a wrong result, or raises anything but a refusal.
"""

import argparse
import os
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import meshloom as ml
from meshloom.core.errors import InternalError
from meshloom.frontends.onnx.importer import MALFORMED

_BF16_TOLERANCE = 2.0**-6
"""Two steps of bf16, as in the package's own runner."""

_NEARER = "it misses its f16 results, but matches the reference evaluated in f32"


class Outcome(NamedTuple):
    kind: Literal["passed", "refused", "wrong", "crashed"]
    detail: str = ""


def load_cases() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _compare(actual: Any, expected: Any, case: TestCase) -> None:
    if not isinstance(expected, np.ndarray):
        assert (actual is None) == (expected is None) and len(actual or ()) == len(expected or ())
        for pair in zip(actual or (), expected or (), strict=True):
            _compare(*pair, case)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
    )
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        rtol = max(case.rtol, _BF16_TOLERANCE * (expected.dtype.name == "bfloat16"))
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, case.atol)


def _difference(actual: Any, expected: Any, case: TestCase) -> str:
    try:
        _compare(actual, expected, case)
    except AssertionError as error:
        return str(error) or "the results differ in structure"
    return ""


def _has_f16(inputs: Sequence[Any]) -> bool:
    return all(getattr(each, "dtype", None) == np.float16 for each in inputs)


def _in_f32(case: TestCase, inputs: Sequence[Any]) -> list[Any]:
    """The package's reference, rounded once. A case's own results are rounded at every step."""
    model = deepcopy(case.model)
    assert model is not None
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    feeds = {i.name: x.astype(np.float32) for i, x in zip(model.graph.input, inputs, strict=True)}
    return [np.asarray(y, np.float16) for y in ReferenceEvaluator(model).run(None, feeds)]


def _first_axes(case: TestCase, inputs: Sequence[Any], options: dict[str, Any]) -> dict[str, str]:
    """The first tensor that a case takes is cut along its longest dimension."""
    assert case.model is not None
    first = next(iter(inputs), None)
    if "mesh" not in options or not isinstance(first, np.ndarray) or first.ndim < 2:
        return {}
    return {case.model.graph.input[0].name: f"S[{np.argmax(first.shape)}]"}


def run_case(case: TestCase, **options: Any) -> Outcome:
    """`options` are `meshloom.compile`'s. Results are held to the case's own tolerances."""
    assert case.model is not None and case.data_sets is not None
    for given, wanted in case.data_sets:
        inputs, expected = _plain(list(given)), _plain(list(wanted))
        try:
            shard = _first_axes(case, inputs, options) or None
            with ml.compile(case.model, inputs, shard=shard, **options) as program:
                results = program(*inputs)
        except ml.Error as error:
            # No case is malformed, so a rule that says so has stumbled.
            is_fault = isinstance(error, InternalError) or MALFORMED in str(error)
            return Outcome("crashed" if is_fault else "refused", str(error))
        except Exception:
            return Outcome("crashed", traceback.format_exc(limit=-3))
        results = results if len(case.model.graph.output) > 1 else [results]
        if difference := _difference(results, expected, case):
            if not _has_f16(inputs) or _difference(results, _in_f32(case, inputs), case):
                return Outcome("wrong", difference)
            return Outcome("passed", _NEARER)
    return Outcome("passed")


def _reasons(message: str) -> Iterator[str]:
    lines = re.findall(r"^  (\S.*)", message, re.MULTILINE) or [message]
    yield re.sub(r'"[^"]*"', "...", lines[0].removeprefix("the input ").removeprefix("the tensor "))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only cases whose names match")
    parser.add_argument("--target", default="cpu", choices=["cpu", "numpy", "interpret", "cuda"])
    parser.add_argument("--mesh", type=ml.Mesh.parse, help="shard each case's first input over it")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each Nth case")
    flags = parser.parse_args()
    os.environ["MESHLOOM_CACHE_DIR"] = "off"
    warnings.simplefilter("ignore")
    options = {"target": flags.target} | ({"mesh": flags.mesh} if flags.mesh else {})
    totals, reasons = Counter[str](), Counter[str]()
    for case in [c for c in load_cases() if re.search(flags.pattern, c.name)][:: flags.every]:
        kind, detail = run_case(case, **options)
        totals[kind] += 1
        if kind == "refused":
            reasons.update(_reasons(detail))
        elif detail:
            print(f"{kind}: {case.name}\n{detail}\n", flush=True)
    for reason, count in reasons.most_common():
        print(f"{count:5} refused: {reason}")
    print(", ".join(f"{totals[k]} {k}" for k in ("passed", "refused", "wrong", "crashed")))
    return int(bool(totals["wrong"] or totals["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
