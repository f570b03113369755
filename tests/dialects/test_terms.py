"""Terms are interned and remembered, which must not confuse values that Python takes for equal."""

import math

from meshloom.core.dtypes import DType
from meshloom.dialects.tir.terms import Const, const


def test_constants_that_compare_equal_stay_apart():
    zeros = [const(zero, DType.F32).value for zero in (0.0, -0.0, 0, -0.0)]
    assert [math.copysign(1, zero) for zero in zeros] == [1, -1, 1, -1]
    assert const(math.nan, DType.F32) is const(float("nan"), DType.F32)
    whole = Const(DType.F32, 1)
    assert type(Const(DType.F32, 1.0).value) is float and type(whole.value) is int
