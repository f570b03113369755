"""The attributes that make a module a pipeline, and a function one of its stages.

| attribute           | on               | says                                                    |
| `dist.pipeline`     | module           | the whole mesh; `dist.mesh` is then that of one stage   |
| `dist.stages`       | module           | the stage of each module path, weight or glob it names  |
| `dist.microbatches` | module           | into how many parts a call's batch is divided           |
| `dist.stage`        | function         | only the workers of this stage run it                   |
| `dist.port`         | argument, result | its position among the whole program's inputs, results  |
| `dist.link`         | argument, result | the argument is an earlier stage's result of this link  |
"""

from collections.abc import Mapping

from xdsl.dialects import func
from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr, ModuleOp, i64
from xdsl.ir import Attribute, Operation, SSAValue

from meshloom.core.mesh import STAGE_AXIS, Mesh
from meshloom.dialects.dist import MeshAttr, mesh_of
from meshloom.dialects.relax.function import (
    Parameter,
    entry_function,
    graph_functions,
    parameters,
    result_attributes,
    return_op,
)
from meshloom.dialects.syntax import require

PIPELINE, STAGES, MICROBATCHES = "dist.pipeline", "dist.stages", "dist.microbatches"
STAGE, PORT, LINK = "dist.stage", "dist.port", "dist.link"

MAX_MICROBATCHES = 64
"""Each is written out in the program."""

ON_MODULE: dict[str, type[Attribute]] = {
    PIPELINE: MeshAttr,
    STAGES: DictionaryAttr,
    MICROBATCHES: IntegerAttr,
}
ON_FUNCTION = {STAGE: IntegerAttr}
ON_PORT = {PORT: IntegerAttr, LINK: IntegerAttr}


def integer(value: int) -> Attribute:
    return IntegerAttr(value, i64)


def number(attributes: Mapping[str, Attribute], name: str) -> int | None:
    given = attributes.get(name)
    return given.value.data if isinstance(given, IntegerAttr) else None


def pipeline_mesh(module: ModuleOp) -> Mesh | None:
    given = module.attributes.get(PIPELINE)
    return given.data if isinstance(given, MeshAttr) else None


def named_stages(module: ModuleOp) -> dict[str, int]:
    given = module.attributes.get(STAGES)
    entries = given.data if isinstance(given, DictionaryAttr) else {}
    return {key: stage for key in entries if (stage := number(entries, key)) is not None}


def stage_of(function: Operation | None) -> int | None:
    return None if function is None else number(function.attributes, STAGE)


def stage_functions(module: ModuleOp) -> list[func.FuncOp]:
    """In the order of their stages. There are none until `split-stages` has run."""
    return [function for function in graph_functions(module) if STAGE in function.attributes]


def entry_functions(module: ModuleOp) -> list[func.FuncOp]:
    """What a call runs: the function of each stage, or else the one entry."""
    return stage_functions(module) or [entry_function(module)]


def links_taken(function: func.FuncOp) -> dict[int, SSAValue]:
    found = ((number(p.attributes, LINK), p.value) for p in parameters(function))
    return {link: value for link, value in found if link is not None}


def links_given(function: func.FuncOp) -> dict[int, SSAValue]:
    links = (number(attributes, LINK) for attributes in result_attributes(function))
    found = zip(links, return_op(function).operands, strict=True)
    return {link: value for link, value in found if link is not None}


def verify_pipeline(module: ModuleOp) -> None:
    whole, functions = pipeline_mesh(module), stage_functions(module)
    if whole is None:
        asked = functions or not module.attributes.keys().isdisjoint((STAGES, MICROBATCHES))
        require(not asked, f"stages and microbatches need a module with {PIPELINE}")
        return
    require(STAGE_AXIS in whole.axes, f"{PIPELINE} needs an axis {STAGE_AXIS}")
    require(
        mesh_of(module) == whole.of_stage,
        f"a stage of {whole!r} has the mesh <{whole.of_stage}>; write that in dist.mesh and in "
        "each placement",
    )
    count, given = whole.stage_count, module.attributes.get(STAGES)
    for key in given.data if isinstance(given, DictionaryAttr) else ():
        stage = named_stages(module).get(key, -1)
        require(0 <= stage < count, f'{STAGES}: "{key}" needs a stage from 0 to {count - 1}')
    parts = number(module.attributes, MICROBATCHES)
    require(
        parts is None or 1 <= parts <= MAX_MICROBATCHES,
        f"{MICROBATCHES} must be 1 to {MAX_MICROBATCHES}",
    )
    if functions:
        require(
            list(map(stage_of, functions)) == list(range(count)),
            f"the module needs one function for each {STAGE} from 0 to {count - 1}, in order",
        )
        _verify_ports(functions)


def _verify_ports(functions: list[func.FuncOp]) -> None:
    inputs: dict[int | None, Parameter] = {}
    results: list[int | None] = []
    links: dict[int | None, Attribute] = {}
    for function in functions:
        for p in parameters(function):
            if LINK in p.attributes:
                fits = links.get(number(p.attributes, LINK)) == p.value.type
                require(fits, f'no earlier stage gives the {LINK} that "{p.name}" takes')
            elif p.role == "input":
                first = inputs.setdefault(number(p.attributes, PORT), p)
                same = (first.value.type, first.attributes) == (p.value.type, p.attributes)
                require(same, f'the inputs "{first.name}" and "{p.name}" need a {PORT} each')
            else:
                require(PORT not in p.attributes, f"a {p.role} has no {PORT}")
        returned = zip(return_op(function).operands, result_attributes(function), strict=True)
        for value, attributes in returned:
            if (link := number(attributes, LINK)) is None:
                results.append(number(attributes, PORT))
            else:
                require(link not in links, f"two results give {LINK} {link}")
                links[link] = value.type
    for found in (list(inputs), results):
        require(
            set(found) == set(range(len(found))),
            f"the stages' inputs, and their results, must be numbered from 0 by {PORT}",
        )
