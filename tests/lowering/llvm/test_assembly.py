"""The machine code of each instruction set, which this machine need not be able to run."""

import re
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
import pytest
from cpu_graphs import GRAPHS, WEIGHTS, linear
from graphs import Graph, Value

import meshloom as ml
from meshloom.core.cpus import CPUS
from meshloom.core.executable import Launch
from meshloom.core.targets import Target
from meshloom.dialects.relax.operator import build
from meshloom.driver.building import build_executable
from meshloom.runtime.targets.native.codegen import SETTINGS


class Processor(NamedTuple):
    triple: str
    name: str
    fma: str


PROCESSORS = {
    "avx2": Processor("x86_64-linux-gnu", "haswell", r"vfmadd\d+ps.*%ymm"),
    "avx512": Processor("x86_64-linux-gnu", "skylake-avx512", r"vfmadd\d+ps.*%zmm"),
    "neon": Processor("aarch64-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s"),
}

pytestmark = pytest.mark.parametrize("arch", CPUS)


@cache
def machine_for(arch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, name, *_ = PROCESSORS[arch]
    machine = llvm.Target.from_triple(triple).create_target_machine(name, **SETTINGS)
    # The comments mark each spill.
    machine.set_asm_verbosity(True)
    return machine


def assembly(arch, g, results, precision=None):
    """That of each launch."""
    executable = build_executable(g.module(*results), Target.named("cpu", arch), precision)
    found, machine = [], machine_for(arch)
    for step in executable.steps:
        if isinstance(step, Launch):
            module = llvm.parse_assembly(step.kernel.source)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            found.append(machine.emit_assembly(module))
    return found


def hottest_loop(arch, text):
    """Of the basic blocks that branch to themselves, the one with most vector multiply-adds."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.L|^(?:#|//) %bb)", text, re.M | re.S)
    loops = [body for label, body in blocks if re.search(rf"\s{re.escape(label)}\b", body)]
    return max(loops, key=lambda body: len(re.findall(PROCESSORS[arch].fma, body)), default="")


def check_register_tile(arch, launches):
    loop = hottest_loop(arch, "".join(launches))
    assert len(re.findall(PROCESSORS[arch].fma, loop)) >= CPUS[arch].registers // 2, loop
    assert not re.search(r"(16|32|64)-byte (Folded )?(Spill|Reload)", loop), loop


@pytest.mark.parametrize("name", ["gemm NN", "gemm NT", "gemm of whole tiles", "2d convolution"])
def test_a_gemm_keeps_its_sums_in_vector_registers(arch, name):
    check_register_tile(arch, assembly(arch, g := Graph(), GRAPHS[name](g)))


@pytest.mark.parametrize("name", ["bf16", "int8", "int4"])
def test_packed_weights_are_widened_in_vectors(arch, name):
    dtype, format, levels, _ = WEIGHTS[name]
    precision = format and ml.Precision("f32", weights=format, group_size=32)
    launches = assembly(arch, g := Graph(), linear(g, dtype, levels), precision)
    *_, one_row, few_rows, many_rows = launches
    assert all(re.search(PROCESSORS[arch].fma, hottest_loop(arch, t)) for t in (one_row, few_rows))
    check_register_tile(arch, [many_rows])


@pytest.mark.parametrize("name", ["norms", "causal attention"])
def test_exponentials_are_vector_code_that_calls_no_library(arch, name):
    text = "".join(assembly(arch, g := Graph(), GRAPHS[name](g)))
    assert re.search(PROCESSORS[arch].fma, text)
    assert not re.findall(r"^\s+(?:callq?|bl)\s.*", text, re.M)


@pytest.mark.parametrize(("stride", "groups"), [(2, 1), (3, 1), (1, 8)])
def test_no_guard_is_left_in_the_loop_of_a_convolution(arch, stride, groups):
    g, side = Graph(), (57 - 3) // stride + 1
    x, w = g.input("x", 1, 64, 57, 57), g.weight("w", 64, 64 // groups, 3, 3)
    op = build(
        "convolution", x.ssa, w.ssa, shape=(1, 64, side, side), strides=(stride,) * 2, groups=groups
    )
    g.block.add_op(op)
    loop = hottest_loop(arch, "".join(assembly(arch, g, [Value(op.result, None)])))
    assert re.search(PROCESSORS[arch].fma, loop) and not re.search("cmov|csel", loop), loop
