"""Writes the reference pages from the code's docstrings and signatures. `make docs` runs it."""

import dataclasses
import inspect
import re
import textwrap
from collections import defaultdict
from importlib import import_module
from pathlib import Path

from xdsl.context import Context

import meshloom
from meshloom.core.precision import PrecisionClass
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.options import Options
from meshloom.dialects.text.module import load_dialects
from meshloom.dialects.tir.scalars import FLOAT_OPS, INTEGER_OPS
from meshloom.driver.pass_manager.levels import LEVELS
from meshloom.driver.pass_manager.named_pipelines import PIPELINES
from meshloom.driver.pass_manager.registry import PASSES
from meshloom.inspection.explain.explanation import Explanation

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]

DIALECTS = {
    "relax": "relax-tensor-graphs",
    "tir": "tir-kernels",
    "dist": "dist-the-global-view",
    "ccl": "ccl-the-local-view",
    "tile": "tile-scheduled-kernels",
}
"""Each with its section of ir.md."""

MODULES = ("instruments", "builder", "random", "runtime")
MADE_BY_MESHLOOM = ("Program", "Trainer", "Explanation", "Reference", "Exchange", "Membership")
MEMBERS = {
    "Error": [],
    "Mesh": ["parse", "size"],
    "PassContext": ["current"],
    "Precision": ["register"],
}
"""The public members of the classes that also have some for the compiler's own use."""

ARGUMENT = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)


def page(title, introduction, *parts):
    notice = "<!-- `make docs` writes this page from the code. Edit the docstrings instead. -->"
    return "\n\n".join(filter(None, (notice, f"# {title}", introduction, *parts))) + "\n"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |".replace("|  |", "| |") for line in cells)


def code(names):
    return " ".join(f"`{name}`" for name in names)


def described(thing, name):
    """Its own docstring. One that a class inherits is about something else."""
    if not thing.__doc__:
        raise SystemExit(f"{name} needs a docstring, for the reference")
    return inspect.cleandoc(thing.__doc__)


def operator_row(op):
    operator = op.OPERATOR
    operands, options, typed = [], [], []
    for each in list(operator.signature.parameters.values())[1:]:
        if each.kind is each.VAR_POSITIONAL:
            operands.append(f"{each.name}...")
        elif each.kind is not each.KEYWORD_ONLY:
            operands.append(each.name if each.default is each.empty else f"[{each.name}]")
        elif each.name in ("shape", "dtype"):
            typed.append(each.name.replace("dtype", "element type"))
        else:
            written = Options.of({each.name: each.default}).text[1:-1]
            options.append(each.name if each.default is each.empty else written)
    kind = operator.precision
    takes = f" The result type gives its {' and '.join(typed)}." * bool(typed)
    return (
        ", ".join(operands),
        ", ".join(f"`{option}`" for option in options),
        kind.value if isinstance(kind, PrecisionClass) else "depends",
        described(operator.define, op.name) + takes,
    )


def operators(ops):
    """Those that differ only in name share a row."""
    rows = defaultdict(list)
    for op in sorted(ops, key=lambda op: op.OPERATOR.define.__module__):
        rows[operator_row(op)].append(op.OPERATOR.name)
    header = "operators", "operands", "options", "class", "gives"
    return (
        "An operand in brackets is optional. The class is that of "
        "[mixed precision](../guides/precision.md#classes).\n\n"
        + table(header, [(code(names), *row) for row, names in rows.items()])
    )


def dialect(name, context):
    def own(things):
        return [each for each in things if each.name.startswith(f"{name}.")]

    ops = own(context.loaded_ops)
    defined = [op for op in ops if issubclass(op, TensorOp)]
    rows = [(code([op.name]), described(op, op.name)) for op in ops if op not in defined]
    kinds = [("!", each) for each in own(context.loaded_types)]
    kinds += [("#", each) for each in own(context.loaded_attrs)]
    yield f"## {name}\n\n[Its rules, and examples](ir.md#{DIALECTS[name]})."
    yield defined and operators(defined)
    yield table(("op", "meaning"), rows)
    if name == "tir":
        scalars = ("floats", FLOAT_OPS), ("integers", INTEGER_OPS)
        rows = [(kind, code(sorted(op.name for op in ops.values()))) for kind, ops in scalars]
        yield table(("arithmetic on", "ops"), rows)
    rows = [(code([sign + each.name]), described(each, each.name)) for sign, each in kinds]
    yield rows and table(("type or attribute", "meaning"), rows)


def dialects():
    context = load_dialects(Context())
    parts = (part for name in DIALECTS for part in dialect(name, context))
    return page("Dialects", "Every op, type and attribute. [The IR](ir.md) explains them.", *parts)


def options_table(kind):
    def row(field):
        hint = field.type if isinstance(field.type, str) else inspect.formatannotation(field.type)
        default = {None: "", (): "", True: "true", False: "false"}
        is_word = field.default in (None, ()) or isinstance(field.default, bool)
        text = default[field.default] if is_word else str(field.default)
        return code([field.name]), code([hint.replace("'", "")]), code([text]) * bool(text)

    rows = list(map(row, dataclasses.fields(kind)))
    return rows and table(("option", "type", "default"), rows)


def links(name, kind):
    defining = next(each for each in kind.__mro__ if "apply" in vars(each))
    source = Path(inspect.getfile(defining)).resolve()
    is_own = defining.__module__.startswith("meshloom.")
    origin = f"[Source](../../{source.relative_to(ROOT).as_posix()})" if is_own else "From xDSL"
    return f"{origin}, [examples](../../tests/filecheck/{name})."


def passes():
    def summary(name, kind):
        return described(kind, name).partition("\n\n")[0]

    def runs(name):
        needed = "in training" if name == "differentiate" else "always"
        return f"from level {LEVELS[name]}" if name in LEVELS else needed

    # xDSL's own passes do not say what they do.
    texts = {
        "cse": "Keeps one of each set of equal ops.",
        "dce": "Removes the ops whose results nothing uses.",
    }
    texts |= {name: described(kind, name) for name, kind in PASSES.items() if name not in texts}
    first = {name: re.split(r"(?<=\.)\s", text)[0] for name, text in texts.items()}
    parts = [
        table(("pass", "runs", "does"), [(f"[`{n}`](#{n})", runs(n), first[n]) for n in PASSES]),
        "## Pipelines",
        table(("name", "runs"), [(code([n]), summary(n, kind)) for n, kind in PIPELINES.items()]),
        options_table(next(iter(PIPELINES.values()))),
    ]
    for name, kind in PASSES.items():
        parts += [f"## {name}", texts[name], options_table(kind), links(name, kind)]
    introduction = (
        "In the order of a compilation. [The tutorial](../internals/tutorial.md) shows each at\n"
        "work, and [the pass context](pass-context.md) says how to choose and configure them."
    )
    return page("Passes", introduction, *parts)


def call_text(name, function):
    """Without the annotations, which an editor shows."""
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    plain = [p for p in plain if p.name not in ("self", "cls")]
    text = f"{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}"
    return re.sub(r"<(?:function|class) '?([\w.]+).*?>", r"\1", text)


def prose(thing):
    """A paragraph of lines such as `name: what it is` becomes a list, and an indented one code."""

    def marked(text):
        if text.startswith("    "):
            return f"```python\n{textwrap.dedent(text)}\n```"
        return ARGUMENT.sub(r"- `\1`: ", text) if ARGUMENT.match(text) else text

    return "\n\n".join(map(marked, inspect.cleandoc(thing.__doc__ or "").split("\n\n")))


def members(kind):
    if issubclass(kind, meshloom.Instrument) and kind is not meshloom.Instrument:
        return
    bases = (base for base in reversed(kind.__mro__) if base.__module__.startswith("meshloom."))
    found = {name: member for base in bases for name, member in vars(base).items()}
    for name in MEMBERS.get(kind.__name__, [name for name in found if not name.startswith("_")]):
        function = getattr(found[name], "__func__", found[name])
        if inspect.isfunction(function):
            yield code([call_text(name, function)]), function.__doc__ or ""
        elif isinstance(function, property):
            yield code([name]), function.__doc__ or ""


def entry(name, thing):
    yield f"### {name}"
    is_class = inspect.isclass(thing)
    function = thing.__init__ if is_class else thing
    if inspect.isfunction(function) and name not in MADE_BY_MESHLOOM:
        yield f"```python\n{call_text(name, function)}\n```"
    yield prose(thing)
    rows = list(members(thing)) if is_class else []
    yield rows and table(("member", "does"), rows)


def python():
    parts = ["## meshloom"]
    for name in meshloom.__all__:
        parts += entry(name, getattr(meshloom, name))
    parts += entry("Explanation", Explanation)
    for short in MODULES:
        module = import_module(f"meshloom.{short}")
        parts += [f"## meshloom.{short}", prose(module)]
        parts += [part for name in module.__all__ for part in entry(name, getattr(module, name))]
    introduction = (
        "Every public function and class. [Public names](README.md) says which guide covers each."
    )
    return page("The Python API", introduction, *parts)


PAGES = {"dialects.md": dialects, "passes.md": passes, "python.md": python}

if __name__ == "__main__":
    for file, write in PAGES.items():
        (FOLDER / file).write_text(write(), encoding="utf-8")
