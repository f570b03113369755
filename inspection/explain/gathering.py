"""Putting the facts together, from a compiled program and the record of its compilation."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace

from xdsl.ir import SSAValue

from meshloom.core import executable as ex
from meshloom.core.cpus import Cpu
from meshloom.core.gpus import DEFAULT_GPU, GPUS
from meshloom.core.layout import Layout, place
from meshloom.core.mesh import Mesh
from meshloom.core.rates import Rates
from meshloom.core.sizes import Expr, evaluate_shape, product
from meshloom.dialects.dist import layout_of, mesh_of
from meshloom.dialects.relax.function import entry_function
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.driver.placement_checks import ports_by_role
from meshloom.inspection.explain.arenas import arena_of
from meshloom.inspection.explain.causes import Causes
from meshloom.inspection.explain.facts import (
    Cause,
    CollectiveFact,
    Estimate,
    Facts,
    Name,
    OpLocation,
    Origin,
    Placed,
    Wide,
)
from meshloom.inspection.explain.recorder import PassRecorder
from meshloom.inspection.report import Amounts, Report, describe
from meshloom.lowering.assemble import entry_ops, step_origins
from meshloom.passes.planning.cost_model import CostModel
from meshloom.runtime.saved.compiled import Description
from meshloom.runtime.targets.native.processor import host_cpu
from meshloom.runtime.targets.peak_rates import host_limits

_UNRECORDED = (
    "compiling this program again gives another, so origins, reasons, the estimate and TIR are "
    "left out: it is from another version of Meshloom, or from other passes or tilings"
)


def _origin(name: str, layout: Layout, record: PassRecorder | None, has_plan: bool) -> Origin:
    if record is None:
        return Origin("unknown")
    if (asked := record.named.get(name)) is None:
        return record.origins.get(name, Origin("default"))
    is_refined = asked != str(layout) and asked != "R"
    return Origin("default plan" if has_plan else "named", asked * is_refined)


def _tensors(
    description: Description,
    report: Report,
    amounts: Amounts,
    record: PassRecorder | None,
    has_plan: bool,
) -> Iterator[Placed]:
    executable, found = description.executable, dict[str, Placed]()
    for role, ports in ports_by_role(executable).items():
        for port in ports:
            layout, dtype = port.layout, executable.tensors[port.tensor].dtype
            placed = Placed(
                Name(port.name),
                role,
                evaluate_shape(layout.shape, amounts.symbols),
                dtype.text,
                layout,
                max(amounts.on_each(product(layout.local_shape))) * dtype.itemsize,
                tuple(report.stages.get(port.name, ())),
                _origin(port.name, layout, record, has_plan),
            )
            if found.setdefault(port.name, placed) is placed:
                yield placed
    for name, own in description.aliases.items():
        tie = Origin("tied", "", (("", Name(own)),))
        yield replace(found[own], name=Name(name), bytes=0, origin=tie)


def _collectives(
    executable: ex.Executable, report: Report, record: PassRecorder | None
) -> list[CollectiveFact]:
    steps = [(n, s) for n, s in enumerate(executable.steps) if isinstance(s, ex.Collective)]
    causes: list[tuple[Cause, ...]]
    if record is None:
        causes = [(Cause(OpLocation("", Name(step.cause)), ""),) for _, step in steps]
    else:
        finder = Causes(entry_function(record.placed) if record.placed else None)
        ops, origins = entry_ops(record.module), step_origins(record.module, executable.target)
        causes = [finder.of(step, ops[origins[n]]) for n, step in steps]
    pairs = zip(report.collectives, causes, strict=True)
    return [CollectiveFact(each.kind, each.axis, each.bytes, found) for each, found in pairs]


def _wide(executable: ex.Executable, record: PassRecorder | None) -> list[Wide]:
    """To the conversion, what calibration chose looks like any other rule."""
    calibrated = {
        OpLocation(kept.op, Name(kept.module), kept.source): f"calibration: {kept.reason}"
        for kept in executable.kept_wide
    }
    others = (each for each in (record.wide if record else ()) if each.site not in calibrated)
    return [*(Wide(*pair) for pair in calibrated.items()), *others]


def _whole(value: SSAValue) -> Layout:
    return place(spec_of(value).shape, Mesh())


def _rates(executable: ex.Executable, threads: int | None) -> tuple[str, Rates, bool]:
    """One worker's, with their architecture, and whether they were measured on this machine."""
    if (cpu := executable.cpu) is None:
        gpu = GPUS.get(executable.compiled_for.arch or "", DEFAULT_GPU)
        return gpu.arch, gpu.rates, False
    if cpu.arch != host_cpu().arch:
        return cpu.arch, Cpu.named(cpu.arch).rates, False
    # Stages take turns in the estimate, and the threads of those that wait help the one at work.
    copy, multiply = (int(n / len(executable.stages[0])) for n in astuple(host_limits(threads)))
    return cpu.arch, replace(cpu, copy_rate=copy, multiply_rate=multiply).rates, True


def _estimate(
    executable: ex.Executable,
    report: Report,
    record: PassRecorder | None,
    sizes: Mapping[Expr, int],
    threads: int | None,
) -> Estimate | None:
    if record is None or (module := record.placed) is None:
        return None
    arch, rates, is_measured = _rates(executable, threads)
    layout = _whole if mesh_of(module) == Mesh() else layout_of
    cost = CostModel(rates, sizes).estimate(entry_function(module), Kernels(module), layout)
    # The model sees the graph before collectives are merged, and before there are stages.
    waits = (len(report.collectives) - cost.collectives) * rates.latency
    sends = sum(each.bytes for each in report.collectives if each.kind == "send") / rates.link
    return Estimate(
        arch, cost.computation, max(cost.communication + waits + sends, 0.0), is_measured
    )


def gather(
    description: Description,
    record: PassRecorder | None,
    has_plan: bool,
    threads: int | None = None,
) -> Facts:
    """Without a record, only what the executable itself shows."""
    executable = description.executable
    report = describe(executable, description.examples, description.aliases)
    amounts = Amounts(executable, description.examples)
    notes = report.notes + [_UNRECORDED] * (record is None)
    notes += [f'"{n}" is not quantised: {why}' for n, why in report.left_as_floats.items()]
    if record and record.placed is None:
        notes.append("there is no estimate for a module that is written for one worker")
    dtype, weights = map(description.precision.get, ("dtype", "weights"))
    precision = str(dtype or "the model's own") + f", weights in {weights}" * bool(weights)
    return Facts(
        mesh=executable.mesh,
        stages=executable.stages,
        target=executable.target,
        arch=executable.compiled_for.arch,
        precision=precision if record or description.precision else "",
        sizes=amounts.symbols,
        report=report,
        tensors=list(_tensors(description, report, amounts, record, has_plan)),
        collectives=_collectives(executable, report, record),
        wide=_wide(executable, record),
        estimate=_estimate(executable, report, record, amounts.symbols, threads),
        arenas=[arena_of(executable, amounts, workers) for workers in executable.stages],
        notes=list(map(Name, notes)),
    )
