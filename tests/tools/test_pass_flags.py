"""The pass context from both commands, named pipelines, generic syntax, and plugins."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.parser import Parser

import meshloom as ml
from meshloom.dialects import plugins
from meshloom.dialects.relax.defined import DEFINITIONS
from meshloom.dialects.text.module import parse
from meshloom.driver.building import compile_imported
from meshloom.driver.importing import distribute, import_model
from meshloom.driver.options import CompileOptions
from meshloom.tools.meshloom import main

ROOT = Path(__file__).parents[2]
MLP = ROOT / "examples" / "mlp.mlir"


class Watch(ml.Instrument):
    def __init__(self):
        self.steps = []

    def after_pass(self, step, module):
        self.steps.append(str(step))
        self.module = module


@pytest.mark.parametrize(
    ("target", "precision", "flags", "context"),
    [
        ("cpu", None, "", {}),
        ("cuda", "bf16", "", {}),
        (
            "interpret",
            None,
            "-O0 --require-pass dce,cse --disable-pass cse --pass-config plan-sharding.arch=sm_80",
            {"opt_level": 0, "required": ["dce"], "config": {"plan-sharding.arch": "sm_80"}},
        ),
    ],
)
def test_a_named_pipeline_is_what_compile_runs(opt, target, precision, flags, context):
    with ml.PassContext(instruments=[watch := Watch()], **context):
        imported = distribute(import_model(MLP), CompileOptions())
        compile_imported(imported, CompileOptions(target=target, precision=precision).code(), None)
    named = "-p", f"compile-{target}{{precision={precision}}}", *flags.split()
    assert opt(MLP, *named).strip() == str(watch.module)
    listed = opt(*named, "--print-pipeline").strip()
    assert listed == ",".join(watch.steps)
    assert ml.first_difference(parse(opt(MLP, "-p", listed)), watch.module) is None


def test_both_commands_run_the_same_passes(opt, capsys, tmp_path):
    flags = ["-O", "1", "--require-pass", "fuse-kernels", "--disable-pass", "cse", "--verify-each"]
    flags += ["--pass-config", "to-mixed-precision.dtype=f32", "--print-after", "fuse-kernels"]
    flags += ["--pass-config", "to-mixed-precision.dtype = BFloat16"]
    opt(MLP, "-p", "compile-cpu", *flags, "--dump-stages", tmp_path / "a")
    flags += ["--dump-stages", str(tmp_path / "b"), "--time-passes"]
    assert main(["explain", str(MLP), "--target", "CPU", "--json", *flags]) == 0
    output, messages = capsys.readouterr()
    assert json.loads(output) and "Pass fuse-kernels took" in messages
    assert messages.count("// IR after") == 1
    a, b = ({file.name: file.read_text() for file in (tmp_path / d).iterdir()} for d in "ab")
    assert a == b and "bf16" in a[max(a)] and not any("cse" in name for name in a)


def test_a_saved_program_takes_no_pass_flags(capsys):
    assert main(["explain", str(ROOT / "tests" / "fixtures" / "format1"), "-O0"]) == 1
    assert "compiled already; leave out --opt-level" in capsys.readouterr().err


def test_the_level_and_disabling_apply_to_a_list_of_passes(opt):
    passes = "-p", " cse, legalize-ops , fuse-kernels{ rolling = 1 }", "--print-pipeline"
    assert opt(*passes) == "cse,legalize-ops,fuse-kernels{rolling=true}\n"
    assert opt(*passes, "-O1", "--disable-pass", "cse") == "legalize-ops\n"


def test_flags_that_print_between_passes(opt):
    output = opt(MLP, "-p", "cse,dce", "--print-between-passes", "--time-passes")
    assert output.startswith("IR after cse:\nbuiltin.module {") and "IR after dce" not in output
    assert "Pass dce took " in output


def test_generic_syntax_needs_none_of_the_dialects(opt, tmp_path):
    passes = (
        "-p",
        "compile-cuda{precision=bf16}",
        "--pass-config",
        "to-mixed-precision.weights=int8",
    )
    opt(MLP, *passes, "--dump-stages", tmp_path)
    for stage in ("input", "propagate-sharding", "plan-memory", "chain-launches"):
        (file,) = tmp_path.glob(f"*-{stage}.mlir")
        generic, context = opt(file, "--print-op-generic"), Context(allow_unregistered=True)
        for dialect in (Builtin, Func):
            context.load_dialect(dialect)
        assert "#builtin." not in generic
        count = len(list(Parser(context, generic).parse_module().walk()))
        assert count == len(list((own := parse(file.read_text())).walk()))
        assert ml.first_difference(parse(generic), own) is None


PLUGIN = '''
from dataclasses import dataclass

from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from meshloom import builder as mb
from meshloom.dialects.relax.operator import build


@mb.op(precision="follow")
def tripled(k, x):
    return k.compute(x.shape, lambda i: x[i] * 3.0)


@irdl_op_definition
class FlipOp(IRDLOperation):
    name = "toy.flip"
    source = operand_def()
    result = result_def()


TOY = Dialect("toy", [FlipOp])


@dataclass(frozen=True)
class LowerToy(ModulePass):
    """Turns `toy.flip` into an operator."""

    name = "lower-toy"
    into: str = "negative"

    def apply(self, ctx, op):
        for flip in [inner for inner in op.walk() if isinstance(inner, FlipOp)]:
            Rewriter.replace_op(flip, build(self.into, flip.source))
'''
ENTRY_POINTS = """
[meshloom.passes]
lower-toy = toy_plugin:LowerToy
[meshloom.dialects]
toy = toy_plugin:TOY
[meshloom.ops]
toy = toy_plugin
"""
TOY = """!t = !relax.tensor<[2], f32>
func.func @main(%x: !t) -> !t {
  %y = "toy.flip"(%x) : (!t) -> !t
  %z = relax.tripled %y : !t
  func.return %z : !t
}"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entry_points):
        (tmp_path / "toy_plugin.py").write_text(PLUGIN)
        (info := tmp_path / "toy-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
        (info / "entry_points.txt").write_text(entry_points)
        monkeypatch.syspath_prepend(tmp_path)
        plugins._entries.cache_clear()

    yield install
    plugins._entries.cache_clear()
    sys.modules.pop("toy_plugin", None)
    DEFINITIONS.pop("relax.tripled", None)


def test_a_package_adds_a_pass_an_op_and_a_dialect(install, opt):
    install(ENTRY_POINTS)
    assert "lower-toy into=negative\n    Turns `toy.flip`" in opt("--list-passes")
    assert "relax.abs" in opt("-p", "lower-toy", "--pass-config", "lower-toy.into=abs", text=TOY)
    assert "stdin:3:3: toy.flip cannot be run" in opt("--run", text=TOY, fails=True)
    with pytest.raises(ml.Error, match=r"toy\.flip"):
        ml.compile(parse(TOY), target="cpu", precision="bf16")
    with ml.PassContext(required=["lower-toy"]), ml.compile(parse(TOY), target="cpu") as program:
        assert program(np.float32([1, -2])).tolist() == [-3, 6]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("mine = absent_module:Pass", 'cannot load the plugin "mine" of the package toy'),
        ("mine = toy_plugin:TOY", "no subclass of ModulePass"),
        ("mine = toy_plugin:LowerToy", 'a pass of another name, "lower-toy"'),
        ("mine = toy_plugin:LowerToy\nmine = os:sep", 'two plugins are named "mine"'),
    ],
)
def test_a_broken_plugin_fails_only_where_it_is_used(install, opt, entry, cause):
    install(f"[meshloom.passes]\n{entry}\n")
    assert opt(MLP, "-p", "cse")
    assert cause in opt(MLP, "-p", "mine", fails=True)
