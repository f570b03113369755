"""A static check of dependent launch, from the PTX and the executable's memory plan alone.

On no path through a kernel may a write, a release of the next launch, or the exit come before the
wait. What it reads before the wait must not overlap anything that the launch before it writes.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import ptx

from meshloom.core.executable import Launch
from meshloom.core.sizes import evaluate

_REGISTER = re.compile(r"%\w+|\w+_param_\d+")


class Accesses(NamedTuple):
    """Positions among a launch's tensors."""

    early: set[int]
    written: set[int]


def _origins(function):
    """For each register, the parameters that it may be computed from without a global load.

    A scatter's addresses change layout through shared memory, which counts as one register.
    """
    users, found = defaultdict(set), defaultdict(set)
    for each in (each for block in function.blocks for each in block.instructions):
        loads = each.name[0] == "ld" and "param" not in each.name
        is_shared = any(word.startswith("shared") for word in each.name)
        if is_shared and each.name[0] in ("st", "stmatrix"):
            for source in _REGISTER.findall(each.operands[1]):
                users[source].add("shared")
        elif is_shared and each.name[0] in ("ld", "ldmatrix"):
            users["shared"].update(_REGISTER.findall(each.operands[0]))
        elif len(each.operands) > 1 and not loads and not each.operands[0].startswith("["):
            for source in _REGISTER.findall(" ".join(each.operands[1:])):
                users[source].update(_REGISTER.findall(each.operands[0]))
    for position, name in enumerate(function.parameters):
        pending = [name]
        while pending:
            if position not in found[register := pending.pop()]:
                found[register].add(position)
                pending += users[register]
    return found


def _before_the_wait(function):
    seen, pending = set(), [0]
    while pending:
        if (number := pending.pop()) in seen:
            continue
        seen.add(number)
        block = function.blocks[number]
        for each in block.instructions:
            if each.name == ["griddepcontrol", "wait"] and not each.guard:
                break
            yield each
            if each.name[0] in ("bra", "ret") and not each.guard:
                pending += [block.successor] * (block.successor is not None)
                break
        else:
            pending += [n for n in (block.successor, number + 1) if n is not None]


def accesses(text, launch):
    """Raises if the kernel breaks a rule by itself."""
    function, name = ptx.parse(text).entry, launch.kernel.name
    origins, tensors = _origins(function), dict(enumerate(range(len(launch.tensors))))
    described = (n for n, p in enumerate(function.parameters) if function.variables[p] == 128)
    tensors |= zip(described, (each.position for each in launch.kernel.descriptors), strict=False)

    def touched(instruction, writes):
        spaces = [word for word in instruction.name if word.startswith(("global", "shared"))]
        if "global" not in spaces or instruction.name[0] == "cvta":
            return set()
        is_write = instruction.name[0] != "ld" and spaces[0] == "global"
        address = instruction.operands[not is_write]
        found = {tensors[n] for n in origins[_REGISTER.search(address)[0]] if n in tensors}
        # Only libdevice's tables are no parameter's.
        assert found or "nc" in instruction.name, f"{name}: {instruction.text}"
        return found if is_write == writes else set()

    early = set()
    for each in _before_the_wait(function):
        releases = each.name[0] in ("ret", "griddepcontrol")
        assert not (releases or touched(each, True)), f"{name} has `{each.text}` before its wait"
        early |= touched(each, False)
    written = (touched(each, True) for block in function.blocks for each in block.instructions)
    return Accesses(early, set().union(*written))


def check_chain(executable, texts, symbols=None, worker=0):
    """`texts` has each kernel's PTX by name. Gives the `Accesses` of each launch that is made."""
    values = {**(symbols or {}), **executable.mesh.rank_values(worker)}

    def span(position):
        tensor = executable.tensors[position]
        owner = executable.tensors[executable.owner(position)]
        start = evaluate(tensor.offset or 0, values)
        start += evaluate(owner.offset or 0, values) if owner is not tensor else 0
        memory = "arena" if owner.offset is not None else executable.owner(position)
        return memory, start, start + evaluate(tensor.nbytes, values)

    def is_made(kernel):
        return (
            min(evaluate(size, values) for size in (kernel.programs - 1, *kernel.conditions)) >= 0
        )

    # A collective may have nothing to do, so the launch before it counts too.
    unsettled, known, found = [p.tensor for p in (*executable.inputs, *executable.states)], {}, []
    for step in executable.steps:
        if not isinstance(step, Launch):
            unsettled.append(step.target)
        elif executable.holds(worker, *step.tensors) and is_made(step.kernel):
            if (name := step.kernel.name) not in known:
                known[name] = accesses(texts[name], step)
            for memory, start, end in (span(step.tensors[n]) for n in known[name].early):
                for other, first, last in map(span, unsettled):
                    overlaps = memory == other and max(start, first) < min(end, last)
                    assert not overlaps, f"{name} reads what is being written before its wait"
            unsettled = [step.tensors[n] for n in known[name].written]
            found.append((step, known[name]))
    return found
