"""PTX text as functions of basic blocks."""

import re
from dataclasses import dataclass, field

import numpy as np

_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?)([%\w]+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s]+")
_FUNCTION = re.compile(
    r"^\.(?:visible \.entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)([^{;]*)\{", re.M
)
_VARIABLE = re.compile(r"\.[bsuf](\d+)\s[^,;]*?([\w$]+)(?:\[(\d+)\])?\s*(?:,|$)")


@dataclass
class Instruction:
    """`name` is split at its dots. `guard` is a predicate, and whether it is negated."""

    name: list[str]
    operands: list[str]
    guard: tuple[str, bool] | None
    text: str


@dataclass
class Block:
    """It may end in a branch or a return. Otherwise control goes on to the next block."""

    instructions: list[Instruction] = field(default_factory=list)
    successor: int | None = None


@dataclass
class Function:
    """`variables` are the sizes in bytes of its parameters, results and local arrays."""

    name: str
    parameters: list[str]
    results: list[str]
    variables: dict[str, int]
    blocks: list[Block] = field(default_factory=lambda: [Block()])
    widths: dict[str, int] = field(default_factory=dict)

    def width(self, register):
        """In bits, or None if it is no register."""
        return self.widths.get(register) or self.widths.get(register.rstrip("0123456789") + "<")


@dataclass
class Module:
    entry: Function
    functions: dict[str, Function]
    tables: dict[str, np.ndarray]
    threads: int


def parse(text):
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text, flags=re.M)
    functions, threads = {}, None
    for found in _FUNCTION.finditer(text):
        results, name, parameters, directives = found.groups()
        results, parameters = _variables(results or ""), _variables(parameters)
        function = Function(name, list(parameters), list(results), parameters | results)
        _read_body(function, text[found.end() : text.index("$L__func_end", found.end())])
        functions[name] = function
        if ".entry" in found[0]:
            entry, threads = function, int(re.search(r"\.reqntid\s+(\d+)", directives)[1])
    tables = {}
    for name, size, data in re.findall(r"^\.global .*\.b8 (\S+)\[(\d+)\] = \{(.*)\}", text, re.M):
        values = [int(byte) for byte in data.split(",")]
        tables[name] = np.array(values + [0] * (int(size) - len(values)), np.uint8)
    return Module(entry, functions, tables, threads)


def _variables(text):
    return {name: int(bits) // 8 * int(count or 1) for bits, name, count in _VARIABLE.findall(text)}


def _read_body(function, text):
    blocks, labels, forward = function.blocks, {}, []
    for label, statement in _STATEMENT.findall(text):
        if label.startswith(("$L__tmp", "$L__func")) or statement.startswith(".pragma"):
            continue
        if label:
            labels[label] = len(blocks)
            blocks.append(Block())
        elif statement.startswith(".reg"):
            kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.DOTALL).groups()
            width = 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])
            function.widths |= dict.fromkeys(re.findall(r"[%a-zA-Z_]\w*<?", names), width)
        elif statement.startswith("."):
            for name, size in _variables(statement).items():
                function.variables[name] = max(size, function.variables.get(name, 0))
        elif statement:
            negated, guard, name, rest = _INSTRUCTION.fullmatch(statement).groups()
            guard, operands = guard and (guard, bool(negated)), _OPERAND.findall(rest)
            blocks[-1].instructions.append(Instruction(name.split("."), operands, guard, statement))
            if name.startswith("bra"):
                # Inline assembly repeats its labels, and branches back to the nearest.
                blocks[-1].successor = labels.get(operands[0])
                forward += [blocks[-1]] * (operands[0] not in labels)
            blocks += [Block()] * name.startswith(("bra", "ret"))
    for block in forward:
        block.successor = labels[block.instructions[-1].operands[0]]
