"""The explanation that users get, and the compilation that is watched for it."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from meshloom.core.errors import Error, ExecutionError
from meshloom.core.executable import Executable
from meshloom.core.precision import Precision
from meshloom.dialects.text.module import parse
from meshloom.driver.building import compile_imported
from meshloom.driver.options import CodeOptions, Progress
from meshloom.driver.pass_manager.context import PassContext
from meshloom.frontends.imported import Imported
from meshloom.frontends.ir import import_ir
from meshloom.inspection.explain.facts import Cause, Facts, Listing, Placed
from meshloom.inspection.explain.gathering import gather
from meshloom.inspection.explain.listings import listings, saved_listings
from meshloom.inspection.explain.page import format_page
from meshloom.inspection.explain.recorder import PassRecorder
from meshloom.inspection.explain.text import format_text
from meshloom.runtime.atomic import write_file
from meshloom.runtime.saved.compiled import Compiled, Description


def _tensor(placed: Placed) -> dict[str, Any]:
    origin = placed.origin
    names = ("name", "role", "shape", "dtype", "bytes", "stages")
    return {name: getattr(placed, name) for name in names} | {
        "placement": str(placed.layout),
        "origin": origin.how,
        "asked": origin.asked or None,
        "from": [{"axis": axis or None, "tensor": name} for axis, name in origin.sources],
    }


def _cause(cause: Cause) -> dict[str, Any]:
    return asdict(cause.site) | {"why": cause.why}


class Explanation:
    """Made by `Program.explain`. `str` gives it as tables, with repeated layers folded."""

    def __init__(self, facts: Facts, kernels: Callable[[], list[Listing]]) -> None:
        self.facts, self._kernels = facts, kernels

    def __str__(self) -> str:
        return format_text(self.facts)

    def as_dict(self) -> dict[str, Any]:
        """What `meshloom explain --json` prints. Nothing in it is folded."""
        facts, report, estimate = self.facts, self.facts.report, self.facts.estimate
        pairs = zip(report.collectives, facts.collectives, strict=True)
        return {
            "mesh": dict(zip(facts.mesh.axes, facts.mesh.shape, strict=True)),
            "target": facts.target,
            "sizes": {str(symbol): size for symbol, size in facts.sizes.items()},
            **asdict(report),
            "kernels": [kernel.name for kernel in report.kernels],
            "collectives": [asdict(c) | {"ops": list(map(_cause, e.causes))} for c, e in pairs],
            "tensors": list(map(_tensor, facts.tensors)),
            "wide": [asdict(each.site) | {"why": each.reason} for each in facts.wide],
            "estimate": estimate and asdict(estimate) | {"seconds": estimate.seconds},
            "notes": facts.notes,
        }

    def save_html(self, path: str | PathLike[str], title: str = "A compiled program") -> None:
        """Writes one page that needs no other file, with pictures and each kernel's code."""
        if not isinstance(path, str | PathLike) or not Path(path).name or "\0" in str(path):
            raise ExecutionError(f"expected the path of a file, not {path!r}")
        page = format_page(self.facts, self._kernels(), str(title))
        try:
            write_file(Path(os.path.expanduser(path)), page.encode())
        except OSError as error:
            raise ExecutionError(f"cannot write {path}: {error.strerror}") from None


def watch(
    imported: Imported, options: CodeOptions, progress: Progress | None = None
) -> tuple[Description, PassRecorder]:
    """Compiles in the current pass context, and in place."""
    record = PassRecorder(imported.module)
    with PassContext.current().watched_by(record):
        return compile_imported(imported, options, progress).description, record


def _is_same(ours: Executable, theirs: Executable) -> bool:
    """Saving changes how the weights are read, and calibration's reasons are not in the IR."""
    return replace(ours, weights=theirs.weights, kept_wide=theirs.kept_wide) == theirs


def replay(compiled: Compiled, progress: Progress | None = None) -> PassRecorder | None:
    """Compiles a program's module again. The record counts only if that gives the same program."""
    executable = compiled.description.executable
    arguments: dict[str, Any] = {"dtype": None, **compiled.description.precision}
    try:
        precision = Precision(**arguments, missing="ignore")
        options = CodeOptions.as_tuned(executable.compiled_for, precision)
        again, record = watch(import_ir(parse(compiled.module), None), options, progress)
    except Error:
        return None
    return record if _is_same(again.executable, executable) else None


def explain(
    description: Description,
    record: PassRecorder | None,
    has_plan: bool,
    threads: int | None = None,
) -> Explanation:
    """`has_plan` says that a language model's default plan did the naming, and not the user."""
    executable, facts = description.executable, gather(description, record, has_plan, threads)
    if record and record.fused:
        return Explanation(facts, partial(listings, record.fused, record.module, executable))
    return Explanation(facts, partial(saved_listings, executable))
