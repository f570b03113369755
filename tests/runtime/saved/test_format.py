"""Format 1 is for ever: its fixture is never written again, and its fields only grow."""

import dataclasses
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np

import meshloom as ml
from meshloom.core.convention import Constant
from meshloom.core.gpus import Gpu
from meshloom.core.placement import Placement
from meshloom.core.sizes import parse_size
from meshloom.runtime.saved.compiled import Description, read_program
from meshloom.runtime.saved.encoding import Decoding, Encoding

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1"

# A field that is added later needs a default that means what the programs without it meant.
FIELDS = {
    "Description": "executable convention examples aliases decoder",
    "Executable": "mesh target tensors inputs weights states outputs checks steps arena_bytes"
    " requires gpu",
    "Tensor": "shape dtype offset",
    "Port": "name layout tensor bound",
    "Layout": "shape mesh placement",
    "Weight": "recipe tensor",
    "Read": "name layout dtype",
    "Transform": "step arguments inputs",
    "Launch": "kernel tensors modules",
    "KernelCode": "name source sizes conditions programs warps stages descriptors dependent bytes"
    " flops",
    "Descriptor": "position box",
    "Collective": "kind axis source target reduction cause",
    "Gpu": "arch shared_memory processors",
    "Convention": "parameters inputs results fixed from_torch",
    "Parameter": "name kind default",
    "Container": "kind items keys name",
    "Decoder": "context vocabulary stop_tokens precision sampling",
}


def test_a_program_of_format_1_runs():
    x, weight = np.arange(12, dtype=np.float32).reshape(3, 4), np.arange(8).reshape(2, 4)
    y = x @ weight.T
    with ml.load(FIXTURE) as program:
        np.testing.assert_equal(program(x[:2], np.array([2, 0])), (y[:2], y[:2].sum(0)))
        np.testing.assert_equal(program(x[2:], slots=np.array([0])), (y[2:], y[0] + y[2]))
        assert [each.kind for each in program.report.collectives] == ["all_reduce"]


def test_renamed_fields_are_read_under_their_old_names():
    executable = read_program(FIXTURE)[0].description.executable
    kernel, n = executable.steps[0].kernel, parse_size("n")
    assert (kernel.bytes, kernel.flops) == (16 * n + 16, 8 * n)
    assert executable.compiled_for.generator == "numpy"
    stored = Encoding({}).fields(executable)
    del stored["gpu"], stored["cpu"]
    stored["card"] = {"arch": "sm_80", "shared_memory": 1024, "processors": 3}
    assert Decoding({}).build(stored, type(executable)).gpu == Gpu("sm_80", 1024, 3)


def test_fields_are_kept_and_new_ones_have_defaults():
    found, pending = {}, [Description]
    while pending:
        if (hint := pending.pop()) in (Placement, Constant, ml.Mesh, *found.values()):
            continue
        pending += get_args(hint)
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found[hint.__name__] = hint
            pending += get_type_hints(hint).values()
    for name, names in FIELDS.items():
        fields = {field.name: field for field in dataclasses.fields(found[name])}
        assert fields.keys() >= set(names.split())
        for new in (fields[each] for each in fields.keys() - names.split()):
            assert (new.default, new.default_factory) != (dataclasses.MISSING,) * 2, new.name
