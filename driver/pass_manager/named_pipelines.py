"""All that `compile` runs for a target, under one name for `meshloom-opt -p`."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpecConvertible

from meshloom.core.targets import TargetName
from meshloom.driver.importing import distribute, import_model
from meshloom.driver.marking import classified
from meshloom.driver.options import CodeOptions, CompileOptions
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.driver.pass_manager.runner import run_passes


@dataclass(frozen=True)
class NamedPipeline(ArgSpecConvertible):
    """`precision` is `compile`'s, and `arch` is the flag of `meshloom compile`."""

    target: ClassVar[TargetName]
    precision: str | None = None
    arch: str | None = None

    def _options(self) -> CodeOptions:
        return CompileOptions(target=self.target, precision=self.precision, arch=self.arch).code()

    def passes(self) -> list[ModulePass]:
        options = self._options()
        precision = options.precision.without_rules
        return pipeline(options.target, precision, dict(options.tuned))

    def lowered(self, module: ModuleOp) -> ModuleOp:
        """A copy, which is first taken in as `compile` takes a module."""
        imported = distribute(import_model(module), CompileOptions())
        classified(imported, self._options())
        run_passes(self.passes(), imported.module)
        return imported.module


class CompileForCPU(NamedPipeline):
    """What `compile` runs for the target "cpu"."""

    name, target = "compile-cpu", "cpu"


class CompileForNumPy(NamedPipeline):
    """What `compile` runs for the target "numpy"."""

    name, target = "compile-numpy", "numpy"


class CompileForCUDA(NamedPipeline):
    """What `compile` runs for the target "cuda"."""

    name, target = "compile-cuda", "cuda"


class CompileForInterpreter(NamedPipeline):
    """What `compile` runs for the target "interpret"."""

    name, target = "compile-interpret", "interpret"


PIPELINES = {
    each.name: each
    for each in (CompileForCPU, CompileForNumPy, CompileForCUDA, CompileForInterpreter)
}
