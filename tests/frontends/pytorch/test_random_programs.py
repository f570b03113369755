"""Seeded PyTorch programs against eager PyTorch, over several calls: each is right, or refused."""

import copy
import os

import pytest
import random_programs
import torch

import meshloom as ml
from meshloom.core.errors import ExecutionError, ModelError

COUNT = int(os.environ.get("MESHLOOM_RANDOM_PROGRAMS", "16"))


def calls_compared(seed):
    rows, is_dynamic = (1, 3, 5)[seed % 3], seed % 2
    model = random_programs.draw(seed, rows)
    eager, dynamic = copy.deepcopy(model), {"x": {0: "n"}} if is_dynamic else None
    example = random_programs.inputs(seed, rows, is_transposed=seed % 5 == 0)
    try:
        program = ml.compile(model, example, dynamic=dynamic, target="numpy")
    except (ModelError, ExecutionError) as error:
        assert "relax." not in str(error), model.source
        return 0
    compared = 0
    with program:
        for call, size in enumerate((rows, 1, 0, 2, 7, rows) if is_dynamic else [rows] * 3):
            given = random_programs.inputs(seed + call, size, is_transposed=(seed + call) % 5 == 0)
            try:
                wanted = (after := copy.deepcopy(eager))(*given)
            except (RuntimeError, IndexError):
                continue
            try:
                results = program(*given)
            except ExecutionError:
                continue
            where = f"call {call}, of {size} rows, of\n{model.source}"
            torch.testing.assert_close(results, wanted, rtol=0, atol=0, msg=where)
            eager, compared = after, compared + 1
    return compared


@pytest.mark.parametrize("first", range(0, COUNT, 8))
def test_right_or_refused(first):
    counts = [calls_compared(seed) for seed in range(first, first + 8)]
    assert sum(count > 1 for count in counts) >= 3
