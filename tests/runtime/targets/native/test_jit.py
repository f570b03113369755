"""Compiling, caching and freeing machine code."""

import ctypes
import gc
import platform
import weakref
from itertools import count

import llvmlite.binding as llvm
import numpy as np
import pytest
from native_kernels import mapping

from meshloom.core.errors import CompileError, ExecutionError
from meshloom.runtime.targets.native import code_cache, codegen, jit, processor
from meshloom.runtime.targets.native.processor import Processor, host_cpu

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
NUMBERS = count()


def constant(number):
    return f"define i64 @f() {{\n  ret i64 {number}\n}}"


def value_of(module):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(module.address("f"))()


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The sources that LLVM has been given, in a process that keeps no module for long."""
    sources, compile_one = [], codegen._compile
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(codegen, "_compile", lambda s, m: sources.append(s) or compile_one(s, m))
    monkeypatch.setattr(jit, "_RECENT", {})
    monkeypatch.setattr(jit, "KEPT_MODULES", 0)
    return sources


def test_code_is_found_in_the_process_and_then_on_disk(compiled, tmp_path):
    module = jit.load(constant(1))
    assert jit.load(constant(1)) is module and value_of(module) == 1
    del module
    assert value_of(jit.load(constant(1))) == 1 and len(compiled) == 1
    assert (tmp_path / "code").stat().st_mode & 0o777 == 0o700


def test_a_damaged_or_misplaced_entry_is_compiled_again(compiled, tmp_path):
    jit.load(constant(1))
    (file,) = (tmp_path / "code").iterdir()
    jit.load(constant(2))
    (other,) = {*(tmp_path / "code").iterdir()} - {file}
    sound = file.read_bytes()
    for damaged in (b"", sound[:-1], sound[:-9] + b"\xff" + sound[-8:], other.read_bytes()):
        file.write_bytes(damaged)
        compiled.clear()
        assert value_of(jit.load(constant(1))) == 1 and compiled and file.read_bytes() == sound


@on_x86
def test_another_processor_or_llvm_has_its_own_entries(compiled, monkeypatch):
    jit.load(constant(1))
    monkeypatch.setattr(processor, "host_processor", lambda: Processor("x86-64"))
    jit.load(constant(1))
    monkeypatch.setattr(processor, "host_processor", lambda: Processor("x86-64", "+sse3"))
    jit.load(constant(1))
    monkeypatch.setattr(llvm, "llvm_version_info", (99, 0, 0))
    jit.load(constant(1))
    assert len(compiled) == 4


def test_a_folder_that_others_can_write_is_not_read(compiled, tmp_path):
    jit.load(constant(1))
    (tmp_path / "code").chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        jit.load(constant(1))
    assert len(compiled) == 2


def test_old_entries_make_room(compiled, monkeypatch, tmp_path):
    jit.load_all(map(constant, range(5)))
    size = next((tmp_path / "code").iterdir()).stat().st_size
    monkeypatch.setattr(code_cache, "MAX_BYTES", 2.5 * size)
    monkeypatch.setattr(code_cache, "_SWEPT", set())
    jit.load(constant(5))
    assert len(list((tmp_path / "code").iterdir())) == 2


def is_executable(address):
    with open("/proc/self/maps") as lines:
        rows = [line.split()[:2] for line in lines]
    spans = ([int(end, 16) for end in span.split("-")] for span, mode in rows if "x" in mode)
    return any(start <= address < end for start, end in spans)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_code_that_nothing_uses_is_unmapped(compiled):
    module = jit.load(constant(3))
    address, reference = module.address("f"), weakref.ref(module)
    assert is_executable(address)
    del module
    gc.collect()
    jit.load_all([])
    assert reference() is None and not is_executable(address)


def test_modules_compile_side_by_side(compiled, monkeypatch):
    monkeypatch.setattr(codegen, "_SOURCE_PER_THREAD", 1)
    modules = jit.load_all(map(constant, range(40)), threads=4)
    assert [value_of(modules[constant(n)]) for n in range(40)] == list(range(40))


def test_only_kernels_that_are_launched_are_compiled(build):
    for condition in (-1, 0):
        b = build("cpu")
        b.launch("f", "no IR", b.scratch([1]), conditions=(condition,), language="llvm")
        if condition < 0:
            assert b.open().call([]) == []
    with pytest.raises(ExecutionError, match="failed to compile its kernels"):
        b.open().call([])


def mapped(source, target, body, x, dtype):
    module = jit.load(f"{mapping('f', source, target, body)}; {next(NUMBERS)}")
    y = np.empty(len(x), dtype)
    words = np.array([x.ctypes.data, y.ctypes.data])
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(module.address("f"))(
        words.ctypes.data, 0, len(x), 0, 0
    )
    return y


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.fixture(params=["host", pytest.param("baseline", marks=on_x86)])
def _any_processor(request, monkeypatch):
    if request.param == "baseline":
        monkeypatch.setattr(processor, "host_processor", lambda: Processor("x86-64"))


@pytest.mark.usefixtures("_any_processor")
@np.errstate(all="ignore")
def test_half_conversions():
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    for name, dtype in (("float", np.float32), ("double", np.float64)):
        wide = halves.astype(dtype)
        assert_same(mapped("half", name, f"%y = fpext half %x to {name}", halves, dtype), wide)
        ties = np.concatenate([(wide[1:] + wide[:-1]) / 2, np.array([65520, 1e30, 1e-40], dtype)])
        x = np.concatenate([wide, ties, *(np.nextafter(ties, dtype(to)) for to in (0, np.inf))])
        found = mapped(name, "half", f"%y = fptrunc {name} %x to half", x, np.float16)
        assert_same(found, x.astype(np.float16))


@pytest.mark.usefixtures("_any_processor")
def test_rounding_and_fused_multiplication():
    x = np.random.default_rng(0).integers(-99, 99, 999).astype(np.float32) / 4 + 2**-12
    x[::2] -= 2**-12
    exact = x.astype(float) ** 2 - 3
    cases = {
        "%y = call float @llvm.roundeven.f32(float %x)": np.rint(x),
        "%y = call float @llvm.floor.f32(float %x)": np.floor(x),
        "%y = call float @llvm.fma.f32(float %x, float %x, float -3.0)": exact.astype(np.float32),
        "%p = fmul float %x, %x\n%y = fadd float %p, -3.0": x * x - 3,
        "%y = frem float %x, 3.0": np.fmod(x, 3),
    }
    assert (exact.astype(np.float32) != x * x - 3).any()
    for body, expected in cases.items():
        assert_same(mapped("float", "float", body, x, np.float32), expected)


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-macosx"])
def test_the_pool_compiles_for_arm(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(**codegen.SETTINGS)
    with llvm.parse_assembly(jit.packaged("pool") + jit.packaged("aarch64")) as module:
        module.triple = triple
        module.verify()
        assert {"isb", "FPCR"} <= set(machine.emit_assembly(module).replace(",", " ").split())


@pytest.mark.parametrize(
    ("machine", "features", "arch"),
    [
        ("x86_64", "+avx2,+avx512bw,+avx512f", "avx512"),
        ("x86_64", "+avx2,-avx512bw,-avx512f", "avx2"),
        ("arm64", "", "neon"),
    ],
)
def test_the_machine_decides_the_tiling_unless_it_is_named(monkeypatch, machine, features, arch):
    monkeypatch.delenv("MESHLOOM_CPU", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(processor, "host_processor", lambda: Processor("", features))
    assert host_cpu().arch == arch
    monkeypatch.setenv("MESHLOOM_CPU", " AVX512")
    assert host_cpu().arch == "avx512"
    monkeypatch.setenv("MESHLOOM_CPU", "sse")
    with pytest.raises(CompileError, match=r'MESHLOOM_CPU must be one of .*, not "sse"'):
        host_cpu()
