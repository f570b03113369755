"""The compiler's work grows no faster than the model."""

import cProfile
import gc
import pstats

import pytest

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.text.module import parse
from meshloom.driver.building import build_executable

ROWS, WEIGHT = "!relax.tensor<[n, 16], f32>", "!relax.tensor<[16, 16], f32>"


def stack(layers):
    """Each layer reads `%table`, as a transformer's read its mask and rotary tables."""
    weights = "".join(
        f', %{name}{n}: {WEIGHT} {{relax.weight = "{name}{n}"}}'
        for n in range(layers)
        for name in ("up", "down")
    )
    body = "".join(
        f"""
        %a{n} = relax.linear %x{n}, %up{n} : {ROWS}
        %b{n} = relax.multiply %a{n}, %table : {ROWS}
        %c{n} = relax.linear %b{n}, %down{n} : {ROWS}
        %x{n + 1} = relax.add %x{n}, %c{n} : {ROWS}"""
        for n in range(layers)
    )
    text = f"""func.func @main(%x0: {ROWS}{weights}) -> {ROWS} {{
        %table = relax.softmax %x0 {{axis = 0}} : {ROWS}{body}
        func.return %x{layers} : {ROWS}
    }}"""
    return ml.trace(parse(text), mesh=ml.Mesh(tp=2), shard={"up*": "S[0]"})


def calls(layers):
    module, profile = stack(layers), cProfile.Profile()
    profile.runcall(build_executable, module, "cpu", DType.BF16)
    return pstats.Stats(profile).total_calls


def test_a_late_layer_takes_as_many_calls_as_an_early_one():
    calls(4)  # Work on kernels is remembered, and so is done here.
    few, more, many = calls(4), calls(12), calls(84)
    assert (many - more) / 72 < 1.05 * (more - few) / 8


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        build_executable(stack(1), "cpu")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
