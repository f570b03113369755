"""What the two printers of Python source share."""

import ast
import builtins
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Atom, Call, Expr, Leaf, Size, format_size, of

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
}


class Library:
    """A file of imports and definitions that generated code may call. It is read, not imported."""

    def __init__(self, file: Path) -> None:
        text = file.read_text(encoding="utf-8")
        self.imports: list[str] = []
        self.definitions: dict[str, str] = {}
        for node in ast.parse(text).body[1:]:
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            source = "\n".join(text.splitlines()[first - 1 : node.end_lineno])
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.imports.append(source)
            else:
                self.definitions[getattr(node, "name", source.split()[0])] = source

    def namer(self) -> Namer:
        """One that avoids every name that a generated module may need."""
        imported = (line.split()[-1] for line in self.imports)
        return Namer((*dir(builtins), *imported, *self.definitions))

    def module(self, functions: Iterable[str]) -> str:
        """A self-contained module, with the definitions that the functions need."""
        parts = list(functions)
        words = set(re.findall(r"(?<![.\w])\w+", "\n".join(parts)))
        for name, source in reversed(self.definitions.items()):
            if name in words:
                parts.insert(0, source)
                words.update(re.findall(r"(?<![.\w])\w+", source))
        return "\n\n\n".join(("\n".join(self.imports), *parts)) + "\n"


library = cache(Library)


class Lines:
    """An indented function body."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1

    def add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        count = len(self._lines)
        yield
        if len(self._lines) == count:
            self.add("pass")
        self._depth -= 1

    def function(self, header: str, kernel_name: str) -> str:
        origins = re.sub(r"[^\w.]", "_", re.sub(r"_\d+$", "", kernel_name), flags=re.ASCII)
        comment = f"    # From {origins.replace('.', ', ')}."
        return "\n".join((header, comment, *(self._lines or ["    pass"])))


def grouped(code: str) -> str:
    """In parentheses, unless it is a name or a number, perhaps with calls and subscripts."""
    flat = code
    while (shorter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", flat)) != flat:
        flat = shorter
    return code if re.fullmatch(r"[\w.]*", flat) else f"({code})"


def shifted(op: str, value: str, amount: str, dtype: DType) -> str:
    """Neither NumPy nor Triton takes the amount modulo the width."""
    sign, last = "<<" if op == "shl" else ">>", 8 * dtype.itemsize - 1
    return f"{grouped(value)} {sign} ({grouped(amount)} & {last})"


def ungrouped(code: str) -> str:
    return ast.unparse(ast.parse(code, mode="eval"))


def number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def size_code(size: Size, names: Mapping[Expr, str], call: Callable[[Call, str, str], str]) -> str:
    """A size as Python. `call` writes a `floordiv`, `mod`, `min` or `max` from its operands."""

    def spell(atom: Atom) -> str:
        if isinstance(atom, Leaf):
            return grouped(names[of(atom)])
        return grouped(call(atom, *(size_code(s, names, call) for s in (atom.left, atom.right))))

    return format_size(size, spell)


def divided(call: Call, left: str, right: str) -> str:
    return f"{grouped(left)} {'//' if call.function == 'floordiv' else '%'} {grouped(right)}"


def size_parameter(name: Expr) -> str:
    return f"rank_{name.leaf.name}" if name.leaf.kind == "rank" else f"{name.leaf.name}_size"
