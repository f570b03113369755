"""Kernels that only appear at lengths too great for the interpreter, compiled for sm_90."""

import pytest
import torch
import torch.nn.functional as F
from dependent_launch import check_chain
from offline import SM90_SHARED_MEMORY, compile_all, resources

import meshloom as ml
from meshloom.core.targets import Target
from meshloom.driver.building import build_executable
from meshloom.frontends.huggingface.stand_ins.experts import routed

LENGTH = 2048


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def checked(function, *inputs):
    """The PTX of its kernels, which fit the GPU and wait in time."""
    module = ml.trace(Function(function).eval(), (inputs,))
    executable = build_executable(module, Target.named("cuda", "sm_90"))
    kernels = compile_all(executable)
    for name, code in kernels.items():
        assert code.metadata.shared <= SM90_SHARED_MEMORY and not resources(code)[1], name
    texts = {name: code.asm["ptx"] for name, code in kernels.items()}
    check_chain(executable, texts)
    return list(texts.values())


def windowed(q, k, v):
    gap = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    return F.scaled_dot_product_attention(q, k, v, (gap >= 0) & (gap < 100))


def with_sink(q, k, v):
    return torch.cat([q @ k.mT / 8, q[..., :1]], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize(
    ("function", "width"),
    [(windowed, 128), (with_sink, 64), (with_sink, 128), (F.scaled_dot_product_attention, 320)],
)
def test_streamed_attention(function, width):
    texts = checked(function, *(bf16(2, LENGTH, width) for _ in "qkv"))
    assert all("mma" in text for text in texts)


def test_streamed_cross_entropy():
    def loss(x, table, labels):
        return F.cross_entropy(x @ table.T, labels)

    texts = checked(loss, bf16(LENGTH, 128), bf16(4096, 128), indices(LENGTH))
    assert sum("mma" in text for text in texts) == 1


def test_a_grouped_matmul():
    inputs = bf16(LENGTH, 1, 512), bf16(8, 512, 1024), indices(LENGTH, 2)
    assert sum("mma" in text for text in checked(routed, *inputs)) == 1


def test_an_f32_matmul_whose_operands_lie_along_their_depth_and_their_columns():
    checked(lambda x, y: x @ y.float(), torch.empty(48, 128, 128), bf16(48, 128, 64))


def test_a_scan_in_chunks():
    assert len(checked(lambda x: x.cumsum(1), torch.empty(64, 50_000))) > 1


def test_a_long_sort():
    assert len(checked(lambda x: x.argsort(stable=True), torch.empty(2, 3000))) > 1
