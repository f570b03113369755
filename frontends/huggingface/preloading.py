"""Importing transformers' model code without two of its costs, which come to most of a second."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import transformers
from transformers.utils import import_utils


def preload() -> None:
    """Whoever imports it afterwards finds what they would have found without this."""
    if "transformers.models" not in sys.modules:
        # The package lists its files, as `transformers` itself has just done. That list is cached,
        # but under another spelling of the folder.
        models = Path(transformers.__file__).parent / "models"
        listed = import_utils.define_import_structure(models)
        with patch.object(import_utils, "define_import_structure", lambda _: listed):
            import_module("transformers.models")
    # Every model imports the losses, and only those of object detection call this. What else they
    # need comes first, so that no other library meets the stand-in.
    import_module("transformers.image_transforms")

    with _imported_when_called("scipy.optimize", "linear_sum_assignment"):
        import_module("transformers.loss.loss_utils")


@contextmanager
def _imported_when_called(module: str, function: str) -> Iterator[None]:
    """Inside, `from module import function` imports nothing. Any other name has its usual cost."""
    stand_in = ModuleType(module)

    def withdraw() -> None:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]

    def real(name: str) -> Any:
        # `inspect` asks every module for its file.
        if name.startswith("__"):
            raise AttributeError(name)
        withdraw()
        return getattr(import_module(module), name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return real(function)(*args, **kwargs)

    vars(stand_in).update({function: call, "__getattr__": real})
    sys.modules.setdefault(module, stand_in)
    try:
        yield
    finally:
        withdraw()
