"""Running an ONNX model in ONNX Runtime, or else in ONNX's evaluator, as a reference."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper

from meshloom.frontends.onnx.interface import Interface


@dataclass
class Running:
    """`inputs` are those of the program. The others keep their examples."""

    model: ModelProto | Path
    interface: Interface
    inputs: Sequence[str]
    name: str = "ONNX Runtime"

    def results(
        self, weights: Mapping[str, Any], calls: Sequence[Sequence[Any]]
    ) -> list[list[Any]]:
        model = self._with(weights) if weights else self.model
        feeds = [self.interface.feeds(dict(zip(self.inputs, c, strict=True))) for c in calls]
        # ONNX Runtime may not be installed, and lacks kernels for many types and recent opsets.
        with suppress(Exception):
            run, self.name = _runtime(model), "ONNX Runtime"
            return [_flat(run(None, each)) for each in feeds]
        from onnx.reference import ReferenceEvaluator

        self.name = "ONNX's evaluator"
        evaluator = ReferenceEvaluator(model if isinstance(model, ModelProto) else onnx.load(model))
        with np.errstate(all="ignore"):
            return [_flat(evaluator.run(None, each)) for each in feeds]

    def _with(self, weights: Mapping[str, Any]) -> ModelProto:
        if isinstance(self.model, ModelProto):
            model: ModelProto = ModelProto.FromString(self.model.SerializeToString())
        else:
            model = onnx.load(self.model)
        for tensor in (each for each in model.graph.initializer if each.name in weights):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(
                numpy_helper.from_array(weights[tensor.name].astype(dtype), tensor.name)
            )
        return model


def _runtime(model: ModelProto | Path) -> Callable[..., Any]:
    """Unoptimised, so that each op is computed as it is specified."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run  # type: ignore[no-any-return]


def _flat(results: Any) -> list[Any]:
    listed = (each if isinstance(each, list) else [each] for each in results)
    return [np.asarray(x) for each in listed for x in each if x is not None]
