"""Which passes a context runs, with which options, and what its instruments see."""

import io
import re
import shlex
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from xdsl.passes import ModulePass

import meshloom as ml
from meshloom.core.errors import InternalError
from meshloom.dialects.relax.function import entry_function, return_op
from meshloom.dialects.relax.operator import build
from meshloom.dialects.text.module import parse
from meshloom.driver.pass_manager.levels import LEVELS
from meshloom.driver.pass_manager.registry import PASSES
from meshloom.passes.fusion.fuse_kernels import FuseKernels
from meshloom.tools.opt import main as opt

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"
RANDOM = np.random.default_rng(0)
SHAPES = {"fc1.weight": (32, 16), "fc1.bias": (32,), "fc2.weight": (8, 32), "fc2.bias": (8,)}
WEIGHTS = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
X = RANDOM.standard_normal((3, 16), np.float32)
HIDDEN = np.maximum(X @ WEIGHTS["fc1.weight"].T + WEIGHTS["fc1.bias"], 0)
Y = HIDDEN @ WEIGHTS["fc2.weight"].T + WEIGHTS["fc2.bias"]


def compiled(**options):
    with ml.compile(MLP, weights=WEIGHTS, **{"target": "cpu"} | options) as program:
        return program(X), program.report


class Log(ml.Instrument):
    """Notes each hook in `events`, and raises in the one that `fails`."""

    def __init__(self, events=None, label="", fails=None, skips=()):
        self.events = [] if events is None else events
        self.label, self.fails, self.skips, self.steps = label, fails, skips, {}

    def note(self, hook, name=""):
        self.events.append(f"{self.label} {hook} {name}".strip())
        if hook == self.fails:
            raise KeyError(hook)

    def enter(self):
        self.note("enter")

    def exit(self):
        self.note("exit")

    def should_run(self, step, module):
        self.note("ask", step.name)
        return step.name not in self.skips

    def before_pass(self, step, module):
        self.note("before", step.name)

    def after_pass(self, step, module):
        self.note("after", step.name)
        self.steps[step.name] = step


def ran(options=None, **context):
    with ml.PassContext(instruments=[log := Log()], **context):
        compiled(**options or {})
    return log.steps


@dataclass(frozen=True)
class Negate(ModulePass):
    name, after = "negate", "check-indices"
    times: int = 1
    gain: float = 1.0
    is_on: bool = True
    labels: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    mode: Literal["f16", "Fast"] | None = None

    def apply(self, ctx, op):
        returned = return_op(entry_function(op))
        for _ in range(self.times):
            returned.parent.insert_op_before(new := build("negative", *returned.operands), returned)
            returned.operands = new.results


def test_disabled_beats_required_which_beats_the_level():
    assert not ran(opt_level=0).keys() & LEVELS.keys()
    assert "cse" in ran(opt_level=1) and "fuse-kernels" not in ran(opt_level=1)
    found = ran(opt_level=0, required=["fuse-kernels", "cse", "dce"], disabled=["cse"])
    assert found.keys() & LEVELS.keys() == {"fuse-kernels", "dce"}


@pytest.mark.parametrize("name", sorted(PASSES.keys() - LEVELS.keys()))
def test_a_needed_pass_cannot_be_disabled(name):
    with pytest.raises(ml.Error, match=f"{name} cannot be disabled"):
        ml.PassContext(disabled=[name])


@pytest.mark.parametrize(
    ("context", "options", "message"),
    [
        ({"disabled": ["compact-buffers"]}, {"target": "interpret"}, "Triton kernels need it"),
        ({"required": ["chain-launches"]}, {}, 'has no pass "chain-launches" to require'),
        ({"config": {"schedule-kernels.target": "cuda"}}, {}, "set the target itself"),
        ({"config": {"to-mixed-precision.rules": "a.py"}}, {}, "call Precision.register"),
    ],
)
def test_a_context_that_does_not_fit_the_compilation(context, options, message):
    with ml.PassContext(**context), pytest.raises(ml.Error, match=message):
        compiled(**options)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"opt_level": 4}, "0 to 3, not 4"),
        ({"opt_level": "2"}, "0 to 3, not '2'"),
        ({"disabled": ["fuse-kernel"]}, 'did you mean "fuse-kernels"'),
        ({"required": ["canonicalise"]}, 'did you mean "canonicalize"'),
        ({"disabled": "cse"}, r"expected a list, such as \['cse'\]"),
        ({"disabled": [3]}, "expected the name of a pass"),
        ({"required": [FuseKernels()]}, "give that one by its name"),
        ({"config": ["a"]}, "expected a dict"),
        ({"config": {"rolling": True}}, "write PASS.OPTION=VALUE"),
        ({"config": {"fuse.rolling": True}}, 'there is no pass "fuse"'),
        ({"config": {"fuse-kernels.roling": True}}, 'did you mean "rolling"'),
        ({"config": {"cse.deep": True}}, "it has none"),
        ({"config": {"fuse-kernels.rolling": "maybe"}}, 'expected true or false, not "maybe"'),
        ({"config": {"merge-collectives.max_bytes": True}}, "a whole number, not True"),
        ({"config": {"merge-collectives.max_bytes": "1.5"}}, 'a whole number, not "1.5"'),
        ({"config": {"to-mixed-precision.dtype": "f8"}}, "one of bf16, f16, f32"),
        ({"instruments": [Log]}, "no instance of meshloom.Instrument"),
    ],
)
def test_a_bad_context_is_refused_as_it_is_made(context, message):
    with pytest.raises(ml.Error, match=message):
        ml.PassContext(**context)


@pytest.mark.parametrize(
    ("option", "given", "wanted"),
    [
        ("times", " 3 ", 3),
        ("gain", "1e-5", 1e-5),
        ("gain", 2, 2.0),
        ("is-on", "No", False),
        ("labels", '1, "a,b",true', ("1", "a,b", "true")),
        ("labels", ["x,y"], ("x,y",)),
        ("sizes", "1,2", (1, 2)),
        ("sizes", "", ()),
        ("mode", "Float16", "f16"),
        ("mode", "fast", "Fast"),
        ("mode", "none", None),
    ],
)
def test_values_are_read_by_their_declared_type(option, given, wanted):
    (step,) = ml.PassContext(required=[Negate()], config={f"negate.{option}": given}).added
    found = getattr(step, option.replace("-", "_"))
    assert (found, type(found)) == (wanted, type(wanted))


def test_options_reach_the_pass_and_leave_its_others():
    steps = ran(config={"fuse-kernels.rolling": "true", "schedule-kernels.processors": 3})
    assert steps["fuse-kernels"].rolling and not ran()["fuse-kernels"].rolling
    assert (steps["schedule-kernels"].target, steps["schedule-kernels"].processors) == ("cpu", 3)


@pytest.mark.parametrize(
    ("context", "given", "same"),
    [
        ({"config": {"to-mixed-precision.dtype": "fp16"}}, "bf16", "f16"),
        ({"config": {"to-mixed-precision.overrides": "linear=never"}}, "f16", None),
        ({"required": ["to-mixed-precision"]}, None, "bf16"),
        ({"disabled": ["to-mixed-precision"]}, "bf16", None),
        ({"opt_level": 0}, "bf16", "bf16"),
    ],
)
def test_the_conversion_is_steered_as_any_pass(context, given, same):
    with ml.PassContext(context.get("opt_level", 3)):
        wanted, _ = compiled(precision=same)
    with ml.PassContext(**context):
        np.testing.assert_array_equal(compiled(precision=given)[0], wanted)
    assert np.allclose(wanted, Y, atol=1e-4) == (same is None)


def test_contexts_nest_and_belong_to_their_thread():
    default, seen = ml.PassContext.current(), []
    with ml.PassContext(1) as outer:
        with ml.PassContext(0) as inner:
            thread = threading.Thread(target=lambda: seen.append(ml.PassContext.current()))
            thread.start()
            thread.join()
            assert ml.PassContext.current() is inner and seen == [default]
            with pytest.raises(ml.Error, match="only the innermost"):
                outer.__exit__()
        assert ml.PassContext.current() is outer
    assert ml.PassContext.current() is default


def test_the_cache_tells_contexts_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))

    def compiles(**context):
        stages = set()
        with ml.PassContext(**context):
            compiled(progress=lambda stage, *_: stages.add(stage))
        return "compiling" in stages

    kept = [{}, {"opt_level": 1}, {"opt_level": 1, "required": ["fuse-kernels"]}]
    kept += [{"disabled": ["cse"]}, *({"config": {"fuse-kernels.rolling": r}} for r in "01")]
    assert all(compiles(**each) for each in kept)
    assert not any(compiles(**each) for each in kept)
    never = [{"instruments": [Log()]}, {"required": [Negate()]}]
    assert all(compiles(**each) for each in never * 2)


def test_a_users_pass_runs_where_it_says():
    with ml.PassContext(required=[Negate(times=2)], config={"negate.times": 3}):
        np.testing.assert_allclose(compiled()[0], -Y, atol=1e-4)
    names = list(ran(required=[Negate()]))
    assert names.index("negate") == names.index("check-indices") + 1
    assert "negate" not in ran(required=[Negate()], disabled=["negate"])


def test_hooks_nest():
    events = []
    with ml.PassContext(instruments=[Log(events, "a"), Log(events, "b", skips=["canonicalize"])]):
        compiled()
    assert events[:4] == ["a enter", "b enter", "a ask canonicalize", "b ask canonicalize"]
    hooks = "a ask", "b ask", "a before", "b before", "b after", "a after"
    assert events[4:10] == [f"{hook} fold-constants" for hook in hooks]
    assert events[-2:] == ["b exit", "a exit"]


def test_an_instrument_skips_only_what_is_optional():
    with ml.PassContext(required=["cse"], instruments=[log := Log(skips=PASSES)]):
        np.testing.assert_allclose(compiled()[0], Y, atol=1e-4)
    assert log.steps.keys() == ran(opt_level=0, required=["cse"]).keys()


@pytest.mark.parametrize("hook", ["enter", "ask", "before", "after", "exit"])
def test_instruments_are_left_when_one_raises(hook):
    events, default = [], ml.PassContext.current()
    instruments = [Log(events, "a"), Log(events, "b", fails=hook), Log(events, "c")]
    with pytest.raises(KeyError, match=hook), ml.PassContext(instruments=instruments):
        compiled()
    left = [event[0] for event in events if event.endswith("exit")]
    assert left == (["a"] if hook == "enter" else ["c", "b", "a"])
    assert ml.PassContext.current() is default


def test_timing_and_printing():
    files = [io.StringIO() for _ in range(4)]
    instruments = [
        ml.instruments.PrintBefore("legalize-ops", file=files[0]),
        ml.instruments.PrintAfter("legalize-ops", file=files[1]),
        ml.instruments.PrintChanged(file=files[2]),
        timing := ml.instruments.Timing(file=files[3]),
    ]
    with ml.PassContext(instruments=instruments):
        compiled()
    before, after, changed, times = (file.getvalue() for file in files)
    assert "relax.linear" in str(parse(before)) and "relax.linear" not in str(parse(after))
    assert after in changed and "// IR after cse" not in changed
    assert re.findall(r"Pass (\S+) took", times) == [name for name, _ in timing.passes]
    assert {name for name, _ in timing.passes} == ran().keys()


def test_printing_refuses_a_name_that_is_no_pass():
    with pytest.raises(ml.Error, match='did you mean "cse"'):
        ml.PassContext(instruments=[ml.instruments.PrintAfter("csee")]).__enter__()


def test_each_dump_is_the_next_passes_input(tmp_path):
    for _ in range(2):
        with ml.PassContext(0, instruments=[ml.instruments.DumpStages(tmp_path / "é")]):
            compiled()
    files = sorted((tmp_path / "é").iterdir())
    assert [file.stem[4:] for file in files] == ["input", *ran(opt_level=0)] * 2
    at = [file.stem[4:] for file in files].index("legalize-ops")
    assert opt([str(files[at - 1]), "-p", "legalize-ops", "--compare", str(files[at])]) == 0


def fails_within(self, ctx, op):
    """Only on what the passes before have made, and only once it has spoilt that."""
    function = entry_function(op)
    if any(inner.name == "ccl.all_reduce" for inner in function.walk()):
        function.body.block.last_op.detach()
        raise IndexError("a bug")


def leaves_it_invalid(self, ctx, op):
    entry_function(op).attributes["relax.nonsense"] = entry_function(op).sym_name


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"), [(fails_within, "IndexError: a bug"), (leaves_it_invalid, "invalid IR")]
)
def test_an_internal_failure_can_be_reproduced(
    fault, cause, watched, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(FuseKernels, "apply", fault)
    context = ml.PassContext(instruments=[ml.instruments.VerifyEach()] * watched)
    with context, pytest.raises(InternalError, match=f"fuse-kernels .*{cause}") as caught:
        compiled(precision="bf16", target="numpy")
    (folder,) = tmp_path.iterdir()
    command = (folder / "command.sh").read_text().strip()
    assert command in str(caught.value) and 'fuse-kernels{rolling=true arch="avx2"}' in command
    assert "Traceback" in (folder / "traceback.txt").read_text()
    assert opt(shlex.split(command)[1:]) == 70 and cause in capsys.readouterr().err
    monkeypatch.undo()
    assert opt(shlex.split(command)[1:]) == 0
