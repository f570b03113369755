"""Turning a kernel's source into a function."""

import hashlib
import linecache
from typing import Any


def define(name: str, source: str) -> Any:
    """Runs `source` as a module, and returns what it calls `name`."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]
    filename = f"<kernel {name} {digest}>"
    # Tracebacks and Triton both look for the text here. An entry with no time is never stale.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": f"meshloom_kernel_{digest}"}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace[name]
