"""Keeping the folders of the machine that made a program out of what users pass on."""

import re
from dataclasses import replace

from meshloom.core.executable import Collective, Executable

_IN_MODULE = re.compile(r'(?<=")/[^"]*(?=":\d+:\d+)')
_IN_DESCRIPTION = re.compile(r"(?:^|(?<=[,;] )|(?<=\())/.*?(?=:\d+(?:$|[;)]))")


def module_without_folders(text: str) -> str:
    return _IN_MODULE.sub(_bare, text)


def without_folders(executable: Executable) -> Executable:
    """Its causes and messages say where an op came from, as in `fc1, /src/model.py:12`."""

    def short(text: str) -> str:
        return _IN_DESCRIPTION.sub(_bare, text)

    steps = (
        replace(step, cause=short(step.cause)) if isinstance(step, Collective) else step
        for step in executable.steps
    )
    checks = (replace(port, faults=tuple(map(short, port.faults))) for port in executable.checks)
    kept = (replace(each, source=short(each.source)) for each in executable.kept_wide)
    return replace(executable, steps=tuple(steps), checks=tuple(checks), kept_wide=tuple(kept))


def _bare(file: re.Match[str]) -> str:
    """From its installed package on, or else its name alone."""
    _, is_installed, inside = file[0].rpartition("-packages/")
    return inside if is_installed else file[0].rpartition("/")[2]
