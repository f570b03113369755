"""From a model in any format to a relax module that states its mesh, placements and stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from meshloom.core.errors import ModelError
from meshloom.dialects import plugins
from meshloom.driver.annotate import annotate, note_examples
from meshloom.driver.arguments import check_arguments
from meshloom.driver.options import CompileOptions
from meshloom.driver.staging import declare_stages
from meshloom.frontends.formats import is_onnx
from meshloom.frontends.imported import Imported
from meshloom.frontends.ir import import_ir
from meshloom.passes.simplify.flatten import flatten

Dynamic: TypeAlias = Mapping[str, Mapping[int, str]]


def _import_onnx(model: Any, inputs: Any, dynamic: Dynamic | None) -> Imported:
    if find_spec("onnx") is None:
        raise ModelError('an ONNX model needs the onnx package: pip install "meshloom[onnx]"')
    from meshloom.frontends.onnx import import_onnx

    return import_onnx(model, inputs, dynamic)


def import_model(model: Any, inputs: Any = None, dynamic: Dynamic | None = None) -> Imported:
    """The result's module is new, so the caller may change it."""
    plugins.import_ops()
    check_arguments(dynamic=dynamic)
    if isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".pt2":
        from meshloom.frontends.pytorch import read_exported

        model = read_exported(Path(model))
    if is_onnx(model):
        return _import_onnx(model, inputs, dynamic)
    if isinstance(model, Imported):
        return replace(model, module=model.module.clone())
    if isinstance(model, ModuleOp | str | PathLike):
        if dynamic:
            raise ModelError("dynamic: IR declares its own symbolic sizes")
        flatten((imported := import_ir(model, inputs)).module)
        return imported
    from meshloom.frontends.pytorch import import_torch

    return import_torch(model, inputs, dynamic)


def distribute(imported: Imported, options: CompileOptions) -> Imported:
    """Writes into the module how it is to lie on the workers, and its examples' sizes."""
    mesh = declare_stages(imported, options)
    annotate(imported.module, mesh, options.shard, imported.aliases, options.memory_limit)
    note_examples(imported.module, [np.shape(each) for each in imported.examples])
    return imported
