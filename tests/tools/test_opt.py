"""`meshloom-opt` as its users call it."""

import re
from pathlib import Path

import numpy as np
import pytest

from meshloom.core.targets import Target
from meshloom.driver.pass_manager.pipeline import pipeline

ROOT = Path(__file__).parents[2]
MLP = ROOT / "examples" / "mlp.mlir"
ORDER = [step.name for step in pipeline(Target.named("cuda"))]
LOCAL = "propagate-sharding,lower-global-view-to-local-view"


def numbers(output):
    _, values = output.split("\n", 1)
    return np.array(re.findall(r"[^\s,\[\]]+", values), float)


def test_each_pass_reads_the_last_and_keeps_the_result(opt):
    text, wanted = MLP.read_text(), numbers(opt(MLP, "--run"))
    assert wanted.any()
    for name in ["dce", *ORDER]:
        text = opt("-p", name, text=text)
        np.testing.assert_allclose(numbers(opt("--run", text=text)), wanted, 1e-5, err_msg=name)
    assert "tile.kernel" in text and "ccl.all_reduce" in text


def test_mixed_precision_stays_near_the_result(opt):
    wanted = numbers(opt(MLP, "--run"))
    result = numbers(opt(MLP, "-p", ",".join(["to-mixed-precision", *ORDER]), "--run"))
    assert 0 < np.abs(result - wanted).max() < 0.02 * np.abs(wanted).max()


def test_run_prints_each_result(opt):
    text = """
    func.func @main() -> (!relax.tensor<[3], f16>, !relax.tensor<[], i1>) {
      %a = relax.constant {values = [0.5, -0.0, inf]} : !relax.tensor<[3], f16>
      %b = relax.constant {values = [true]} : !relax.tensor<[], i1>
      func.return %a, %b : !relax.tensor<[3], f16>, !relax.tensor<[], i1>
    }"""
    assert opt("--run", text=text) == "output.0: [3], f16\n[0.5, 0, inf]\noutput.1: [], i1\nTrue\n"


def test_triton_runs_like_numpy(opt):
    result, wanted = opt(MLP, "--run", "-t", "triton"), opt(MLP, "--run")
    np.testing.assert_allclose(numbers(result), numbers(wanted), 1e-5)


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_size(opt, rows):
    output = opt(MLP, "-p", LOCAL, "--run", "--size", f"batch={rows}")
    assert output.startswith(f"output.0: [{rows}, 8], f32\n")


def test_seed(opt):
    assert opt(MLP, "--run") == opt(MLP, "--run", "--seed", 0) != opt(MLP, "--run", "--seed", 1)


@pytest.mark.parametrize("arguments", [(), ("-",)])
def test_standard_input(opt, arguments):
    assert opt(*arguments, text=MLP.read_text()) == opt(MLP)


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("  ", "\t").rstrip(),
        lambda text: "// \u00e9\u4e2d\n" + text,
    ],
    ids=["byte order mark", "CRLF", "CR", "tabs", "non-ASCII comment"],
)
def test_other_spellings_of_a_file(opt, spell, tmp_path):
    (path := tmp_path / "my model.txt").write_bytes(spell(MLP.read_text()).encode())
    assert opt(path) == opt(MLP)


def test_output_file_may_be_the_input(opt, tmp_path):
    (path := tmp_path / "mlp.mlir").write_text(MLP.read_text())
    assert opt(path, "-p", LOCAL, "-o", path) == ""
    assert path.read_text() == opt(MLP, "-p", LOCAL)


def test_failure_leaves_the_output_file(opt, tmp_path):
    (path := tmp_path / "out.mlir").write_text("before")
    opt(MLP, "-p", "legalize-ops,convert-tir-to-tile", "-o", path, fails=True)
    assert path.read_text() == "before"


def test_pass_config_overrides_the_pipeline(opt):
    option = "to-mixed-precision.dtype"
    configs = ("--pass-config", f"{option}=bf16", "--pass-config", f"{option}=f16")
    output = opt(MLP, "-p", "to-mixed-precision{dtype=f32}", *configs)
    assert output == opt(MLP, "-p", "to-mixed-precision{dtype=f16}") != opt(MLP)


@pytest.mark.parametrize("target", ["numpy", "triton"])
@pytest.mark.parametrize(
    "passes", ["", "propagate-sharding", ",".join(ORDER[: ORDER.index("convert-tir-to-tile")])]
)
def test_targets_print_python(opt, target, passes):
    source = opt(MLP, "-p", passes, "-t", target)
    compile(source, target, "exec")
    assert "def linear" in source and f"import {target}" in source


def assert_short(message, cause):
    assert cause in message
    assert "Traceback" not in message and len(message[message.index("error:") :].splitlines()) <= 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-p legalise-ops", 'did you mean "legalize-ops"?'),
        ("-p cse,,dce", "pipeline"),
        ("-p to-mixed-precision{type=f16}", "dtype"),
        ("-p to-mixed-precision{dtype=f8}", "bf16"),
        ("-p schedule-kernels{shared_memory=much}", "shared_memory"),
        ("-p cse --pass-config dtype", "NAME=VALUE"),
        ("-p cse --pass-config dtype=f16", "PASS.OPTION=VALUE"),
        ("-p cse --pass-config to-mixed-precision.dtype=f16", "-p has no pass"),
        ("-p to-mixed-precision --pass-config to-mixed-precision.dtype=", "dtype"),
        ("-t cuda", "triton"),
        ("-t mlir{colour=1}", "a target has no options"),
        ("-t {", "error"),
        ("--fast", "--fast"),
        ("--run --size batsh=2", 'did you mean "batch"?'),
        ("--run --size batch=-1", "not a whole number"),
        ("-o /", "Is a directory"),
        ("-p lower-global-view-to-local-view", "run propagate-sharding first"),
        ("-p propagate-sharding,to-mixed-precision", "must run before propagate-sharding"),
        ("-p propagate-sharding,fuse-kernels", "run lower-global-view-to-local-view first"),
        ("-p propagate-sharding,plan-memory", "run lower-global-view-to-local-view first"),
        ("-p legalize-ops,convert-tir-to-tile", "run schedule-kernels first"),
        (f"-p {','.join(ORDER)},fuse-kernels", "already in the tile dialect"),
        (f"-p {','.join(ORDER)} -t numpy", "leave out convert-tir-to-tile"),
    ],
)
def test_bad_arguments(opt, arguments, cause):
    assert_short(opt(MLP, *arguments.split(), fails=True), cause)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("%x, %rows", "%x %rows", "stdin:14:"),
        ("%x, %rows", "%x, %row", "%row is not defined"),
        ("relax.relu", "relax.rellu", 'did you mean "relax.relu"?'),
        ("!relax.tensor<[8]", "!relax.tensr<[8]", "relax.tensr"),
        ("[8], f32", "[8], f80", "expected one of i1, i8"),
        ("[8], f32", "[9], f32", "cannot broadcast [batch, 8] with [9]"),
        ("tp=2", "tp=0", "the size of tp must be 1 or more"),
        ("tp=2", "tp=2, tp=2", "names the axis tp twice"),
        ("tp=2", "dp=2, tp=2", "one entry for each mesh axis"),
        ("S[0]", "S[2]", "there is no dimension 2"),
        ("S[0]", "S[0: 5 x 8]", "it cuts 40 elements, and dimension 0 has 32"),
        ("S[0]", "rows", 'cannot read the placement "rows"'),
        ("relax.weight", "relax.wieght", 'did you mean "relax.weight"?'),
    ],
)
def test_bad_ir(opt, old, new, cause):
    assert_short(opt(text=MLP.read_text().replace(old, new), fails=True), cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no IR"),
        ("// only a comment\n", "holds no IR"),
        (MLP.read_text().encode("utf-16"), "not UTF-8"),
        ("builtin.module {" * 1000, "nested too deeply"),
        ("builtin.module {}", "needs a func.func @main"),
    ],
    ids=["empty", "comment", "UTF-16", "deep", "no function"],
)
def test_input_that_is_no_program(opt, text, cause):
    assert_short(opt("--run", text=text, fails=True), cause)


def test_missing_file(opt, tmp_path):
    assert_short(opt(tmp_path / "absent.mlir", fails=True), "absent.mlir: No such file")
