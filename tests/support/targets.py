"""The targets that a test of generated code runs on."""

import pytest

HOST = ["cpu", "numpy"]
TRITON = ["interpret", pytest.param("cuda", marks=pytest.mark.gpu)]
on_host = pytest.mark.parametrize("target", HOST)
on_triton = pytest.mark.parametrize("target", TRITON)
on_every_target = pytest.mark.parametrize("target", [*HOST, *TRITON])
