"""Keeping the folders of the machine that made a program out of the saved one."""

import re
from dataclasses import replace

from meshloom.core.executable import Collective, Executable

_LOCATION = re.compile(r'"(/[^"]*)"(?=:\d+:\d+)')
_ESCAPE = re.compile(rb"\\(\\|[0-9A-Fa-f]{2})")


def without_source_folders(module: str, executable: Executable) -> tuple[str, Executable]:
    """Every path that the executable mentions is that of a location in the module's text."""
    files = sorted(map(_unescaped, set(_LOCATION.findall(module))), key=len, reverse=True)

    def short(text: str) -> str:
        for file in files:
            text = text.replace(f"{file}:", f"{_bare(file)}:")
        return text

    steps = (
        replace(step, cause=short(step.cause)) if isinstance(step, Collective) else step
        for step in executable.steps
    )
    checks = (replace(port, faults=tuple(map(short, port.faults))) for port in executable.checks)
    kept = (replace(each, source=short(each.source)) for each in executable.kept_wide)
    return (
        _LOCATION.sub(lambda found: f'"{_bare(found[1])}"', module),
        replace(executable, steps=tuple(steps), checks=tuple(checks), kept_wide=tuple(kept)),
    )


def _bare(file: str) -> str:
    """From its installed package on, or else its name alone."""
    _, is_installed, inside = file.rpartition("-packages/")
    return inside if is_installed else file.rpartition("/")[2]


def _unescaped(text: str) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        return found[1] if found[1] == b"\\" else bytes.fromhex(found[1].decode())

    return _ESCAPE.sub(byte, text.encode()).decode(errors="replace")
