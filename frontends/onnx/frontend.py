"""The steps from an ONNX model to an `Imported`."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from onnx import ModelProto

from meshloom.core.errors import ModelError
from meshloom.core.sizes import Expr, evaluate, in_order, leaves
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.verifier import verify
from meshloom.frontends.assumptions import Assumptions
from meshloom.frontends.dynamic import Dynamic
from meshloom.frontends.graph import Value
from meshloom.frontends.imported import Imported
from meshloom.frontends.onnx.draft import Draft
from meshloom.frontends.onnx.importer import Importer, NodesError
from meshloom.frontends.onnx.interface import Interface
from meshloom.frontends.onnx.reading import loaded, read_model
from meshloom.frontends.onnx.running import Running
from meshloom.frontends.onnx.static_values import Folder, Pins
from meshloom.frontends.onnx.table import expect

_SUPPOSED_SIZES = 8, 256
"""What a symbol without an example is supposed to be: the first with which the model makes sense.

It decides only what shapes leave open, such as which side of a sum broadcasts. Each such decision
becomes a requirement that calls are checked against.
"""


def import_onnx(
    model: ModelProto | str | PathLike[str], inputs: Any = None, dynamic: Dynamic | None = None
) -> Imported:
    """Imports a model, which it leaves unchanged.

    `inputs` are examples: of all inputs in order, or of some by name. `dynamic` makes more
    dimensions symbolic than the model declares, or renames them.
    """
    path = None if isinstance(model, ModelProto) else Path(model)
    proto = model if isinstance(model, ModelProto) else read_model(Path(model))
    expect(proto.graph.output, f"{path or 'the model'} has no graph with an output")
    interface = Interface(proto.graph, inputs, dynamic)
    unknown = in_order(interface.symbols - interface.sizes.keys())
    failures = []
    for supposed in _SUPPOSED_SIZES[: None if unknown else 1]:
        try:
            sizes = dict.fromkeys(unknown, supposed) | interface.sizes
            return _import(proto, path, interface, sizes, Pins())
        except NodesError as error:
            failures.append(str(error))
    if len(set(failures)) > 1:
        supposition = f"{', '.join(map(str, unknown))} = {_SUPPOSED_SIZES[0]}"
        raise ModelError(f"{failures[0]}\nthis supposes {supposition}; give example inputs")
    raise ModelError(failures[0])


def _import(
    model: ModelProto,
    path: Path | None,
    interface: Interface,
    sizes: Mapping[Expr, int],
    pins: Pins,
) -> Imported:
    """Starts again after pinning something, which is then a constant from the first node on."""
    graph, pinned = Draft(Assumptions(sizes, ()), path), len(pins)
    folder = Folder(graph, interface.examples, set(interface.sizes), pins)
    importer = Importer(model, graph, folder)
    try:
        results = importer.results(interface.arguments(graph, pins))
    except NodesError:
        if len(pins) == pinned:
            raise
    if len(pins) > pinned:
        return _import(model, path, interface, sizes, pins)
    for name in in_order(interface.asked):
        is_free = name not in pins.symbols and _can_vary(name, sizes[name], graph.assumptions)
        expect(is_free, f"dynamic: the model works only with {name} = {sizes[name]}")
    flat = [x for each in results for x in ([each] if isinstance(each, Value) else each or ())]
    verify(module := graph.finish(flat))
    used = {p.name for p in parameters(entry_function(module)) if p.role == "weight"}
    declared = set(graph.names.values())
    constants = folder.weights_read | (graph.weights.keys() - declared)
    convention = interface.convention(pins, results)
    has_examples = interface.examples.keys() >= set(convention.inputs)
    return Imported(
        module,
        {name: values for name, values in graph.weights.items() if name in used},
        {a: name for a, name in importer.aliases.items() if name in used and a not in declared},
        [interface.examples[name] for name in convention.inputs if has_examples],
        convention,
        convention.flatten,
        convention.unflatten,
        compiled_in={name: loaded(graph.weights[name]) for name in sorted(constants)},
        source=Running(path or model, interface, convention.inputs),
        result_name=model.graph.output[0].name,
    )


def _can_vary(name: Expr, example: int, assumptions: Assumptions) -> bool:
    own = [size for size in assumptions.requirements if leaves(size) == {name}]
    others = {example - 1, example + 1, 2 * example} - {example, 0, -1}
    return any(all(evaluate(size, {name: other}) >= 0 for size in own) for other in others)
