"""Meshloom compiles a model written for one device for a mesh of devices.

Names are imported on first use, so that a worker never loads the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from meshloom.core.errors import Error
from meshloom.core.mesh import Mesh

if TYPE_CHECKING:
    from meshloom.compiler import compile, trace
    from meshloom.core.precision import Precision
    from meshloom.dialects.comparison import first_difference
    from meshloom.driver.pass_manager.context import Instrument, PassContext
    from meshloom.generation import compile_generator
    from meshloom.inspection.program import Program
    from meshloom.llm.generator import Generator
    from meshloom.loading import load
    from meshloom.runtime.weights.user_steps import register_step
    from meshloom.trainers import compile_training
    from meshloom.training.trainer import Trainer
    from meshloom.verifying import verify

__all__ = [
    "Error",
    "Generator",
    "Instrument",
    "Mesh",
    "PassContext",
    "Precision",
    "Program",
    "Trainer",
    "compile",
    "compile_generator",
    "compile_training",
    "first_difference",
    "load",
    "register_step",
    "trace",
    "verify",
]

_MODULES = ("builder", "instruments", "random", "runtime")
_LAZY = {
    "compile": "compiler",
    "trace": "compiler",
    "compile_generator": "generation",
    "Generator": "llm.generator",
    "compile_training": "trainers",
    "Trainer": "training.trainer",
    "load": "loading",
    "Precision": "core.precision",
    "Program": "inspection.program",
    "register_step": "runtime.weights.user_steps",
    "PassContext": "driver.pass_manager.context",
    "Instrument": "driver.pass_manager.context",
    "first_difference": "dialects.comparison",
    "verify": "verifying",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f"meshloom.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'meshloom' has no attribute {name!r}")
    return getattr(import_module(f"meshloom.{_LAZY[name]}"), name)
