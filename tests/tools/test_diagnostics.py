"""Errors say where they are, `--verify-diagnostics` checks that, and limits are refused."""

import re
from pathlib import Path

import pytest
from graphs import Graph
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, NameLoc, StringAttr

import meshloom as ml
from meshloom.dialects.text.limits import MAX_BYTES, MAX_NESTING

MLP = (Path(__file__).parents[2] / "examples" / "mlp.mlir").read_text()
T = "!relax.tensor<[4], f32>"


def pointed_at(message):
    """The line, the column, and the source from the caret on."""
    line, column = re.search(r":(\d+):(\d+): ", message).groups()
    *_, source, caret = message.splitlines()
    return int(line), int(column), source[caret.index("^") :][:10]


@pytest.mark.parametrize(
    ("old", "new", "passes", "wanted"),
    [
        ("%x, %rows", "%x, %row", "", (14, 26, "%row : !re")),
        ("relax.relu", "relax.rellu", "", (16, 13, "relax.rell")),
        ("%up, %b1", "%up, %b2", "", (15, 3, "%biased = ")),
        (
            "  %biased = relax.add %up, %b1",
            "\t%biased = relax.add %up, %b2",
            "",
            (15, 2, "%biased = "),
        ),
        ("relax.weight", "relax.wieght", "", (6, 1, "func.func ")),
        ("", "", "propagate-sharding,to-mixed-precision", (14, 3, "%up = rela")),
        ("", "", "propagate-sharding,fuse-kernels", (6, 1, "func.func ")),
        ("f32>\n}\n", "f32>\n", "", (19, 50, "")),
    ],
    ids=["syntax", "op", "type", "tab", "function", "pattern", "pass", "end"],
)
@pytest.mark.parametrize("saved", ["{}", "\ufeff{}"], ids=["clean", "BOM and CRLF"])
def test_the_caret(opt, old, new, passes, wanted, saved, tmp_path):
    text = saved.format(MLP.replace(old, new).replace("layer", "couche é"))
    path = tmp_path / "modèle é.mlir"
    path.write_text(text, "utf-8", newline="\r\n" if saved != "{}" else "\n")
    message = opt(path, "-p", passes, fails=True)
    assert message.startswith(f"error: {path}:") and pointed_at(message) == wanted


def test_lines_count_from_the_top_of_a_split_file(opt):
    text = f"{MLP}// -----\n{MLP.replace('%up, %b1', '%up, %b2')}"
    message = opt("--split-input-file", text=text, fails=True)
    assert pointed_at(message) == (MLP.count("\n") + 16, 3, "%biased = ")


def test_a_long_line_is_cut_around_the_caret(opt):
    message = opt(text=MLP.replace("%x, %rows", f"%x,{' ' * 9000}%row"), fails=True)
    assert len(message) < 500 and pointed_at(message)[2] == "%row : !re"


def test_a_file_that_is_compiled_has_the_same_diagnostics(tmp_path):
    (path := tmp_path / "é.mlir").write_text(MLP.replace("mesh<tp=2>", "mesh<tp=1>"))
    stages = {"fc1": 1, "fc2": 0}
    with pytest.raises(ml.Error, match="values flow only to later stages") as caught:
        ml.verify(path, mesh=ml.Mesh(pp=2, tp=1), stages=stages, target="cpu")
    assert pointed_at(str(caught.value)) == (17, 3, "%down = re")
    assert caught.value.position == (str(path), 17, 3)


def test_an_imported_op_is_named_by_its_module_and_python_line(tmp_path):
    (file := tmp_path / "model.py").write_text("x = self.fc1(x)\ny = self.fc2(x)\n")
    x = (g := Graph()).input("x", 2, 4)
    for line, name in enumerate(("fc1", "fc2"), 1):
        x = g.linear(x, g.weight(f"{name}.weight", 4, 4))
        written = FileLineColLoc(StringAttr(str(file)), IntAttr(line), IntAttr(0))
        x.ssa.owner.location = NameLoc(StringAttr(name), written)
    with pytest.raises(ml.Error) as caught:
        ml.compile(g.module(x), weights=g.weights, mesh=ml.Mesh(pp=2), stages={"fc1": 1, "fc2": 0})
    assert str(caught.value).endswith(f'in "fc2", at {file}:2: y = self.fc2(x)')


def function(above="", beside="", below="", size=5):
    return f"""func.func @main(%x: {T}) {{
      {above}
      // a remark
      %y = relax.exp %x : !relax.tensor<[{size}], f32> {beside}
      {below}
      func.return
    }}\n"""


@pytest.mark.parametrize(
    "text",
    [
        function(beside="// expected-error {{not <[5], f32>}}"),
        function(above="// expected-error@+2 {{relax.exp gives}}"),
        function(above="// expected-error @below {{relax.exp gives}}"),
        function(below="// expected-error @-1{{relax.exp gives}}"),
        function(below="// expected-error@above {{relax.exp gives}}"),
        function(beside=r"// expected-error-re {{gives <[{{\d+}}], f32>}}"),
        function(size=-1, beside="// expected-error {{negative size}}"),
        function(size=4),
    ],
)
def test_expected_errors_pass(opt, text):
    both = f"{function(size=4)}// -----\n{text}".replace("\n", "\r\n")
    assert "func.func" in opt("--verify-diagnostics", "--split-input-file", text=both)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (function(), "no expected-error comment"),
        (function(size=4, beside="// expected-error {{gives}}"), "did not occur on line 4"),
        (function(beside="// expected-error {{other words}}"), '"other words" did not occur'),
        (function(above="// expected-error {{gives}}"), "did not occur on line 2"),
        (function(beside="// expected-error {{gives}} expected-error {{gives}}"), "did not occur"),
        (function(beside="// expected-error gives"), "stdin:4: cannot read this expectation"),
        (function(beside="// expected-warning {{gives}}"), "cannot read this expectation"),
        (function(beside="// expected-error-re {{a{{(}}}}"), "bad regular expression"),
    ],
)
def test_a_mismatch_fails(opt, text, cause):
    assert cause in opt("--verify-diagnostics", text=text, fails=True)


def nested(depth):
    return f"func.func @main(%x: {'tuple<' * depth}{T}{'>' * depth}) {{ func.return }}"


def doubling(line):
    return "\n".join(line.format(n=n + 1, before=n) for n in range(50))


def sized(size):
    return f"func.func @main(%x: !relax.tensor<[{size}], f32>) {{ func.return }}"


CALLS = (
    "func.func private @f{n}() {{ " + "func.call @f{before}() : () -> () " * 2 + "func.return }}"
)
PAST_LIMITS = {
    "brackets": (nested(MAX_NESTING - 2), "the limit is 64 levels"),
    "aliases": (f"!t0 = {T}\n" + doubling("!t{n} = tuple<tuple<!t{before}>>"), "64 levels"),
    "doubling": (f"!t0 = {T}\n" + doubling("!t{n} = tuple<!t{before}, !t{before}>"), "stands for"),
    "calls": ("func.func private @f0() { func.return }\n" + doubling(CALLS), "1,000,000 ops"),
    "products": (sized(" * ".join(f"(a{n} + b{n})" for n in range(40))), "512 terms"),
    "sums": (sized(" + ".join(["n"] * 5000)), "nested too deeply"),
    "digits": (sized("9" * 5000), "cannot read this"),
    "values": (sized(2**40), "too large to make up values for"),
    "workers": (MLP.replace("tp=2", "tp=4097"), "4097 workers exceed 4096"),
    "axes": (MLP.replace("tp=2", ", ".join(f"a{n}=1" for n in range(17))), "17 axes exceed 16"),
    "placement": (MLP.replace("S[0]", "S[0: " + "1 times " * 9000), "16384 characters"),
}


@pytest.mark.parametrize(("text", "cause"), PAST_LIMITS.values(), ids=PAST_LIMITS)
def test_input_past_a_limit_is_refused(opt, text, cause):
    message = opt("--run", text=text, fails=True)
    assert cause in message and len(message) < 1000


def test_nesting_up_to_the_limit_compiles(opt):
    assert "@main" in opt("-p", "compile-cpu", text=nested(MAX_NESTING - 3))
    assert "@main" in opt(text=sized("mod(2 * " * 60 + "n" + " + 1, m)" * 60))


def test_a_file_past_the_limit_is_not_read_to_its_end(opt, tmp_path):
    with (path := tmp_path / "huge.mlir").open("wb") as file:
        file.truncate(MAX_BYTES * 1000)
    assert "larger than 64 MiB" in opt(path, fails=True)


@pytest.mark.parametrize(
    ("ending", "cause", "caret"),
    [("", "no closing quote", '"weights.w'), ('\\q"', "write a backslash as", '\\q"')],
)
def test_a_long_string_that_does_not_end_is_refused(opt, ending, cause, caret):
    text = f'// a lone " in a comment\nfunc.func @main(%x: {T} {{relax.weight = "'
    message = opt(text=f"{text}{'weights.' * 20}{ending}\n", fails=True)
    assert cause in message and pointed_at(message)[::2] == (2, caret)
