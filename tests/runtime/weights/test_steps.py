"""Any piece of any chain of steps is that piece of what NumPy makes of the whole tensors."""

import pickle
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from meshloom.core.dtypes import DType
from meshloom.core.errors import Error
from meshloom.core.quantization import Quantized
from meshloom.runtime.weights import quantizing, steps, stored
from meshloom.runtime.weights.checkpoint import Checkpoint
from meshloom.runtime.weights.stored import InMemory, everything
from meshloom.runtime.weights.user_steps import Steps


def to_blocks(x, heads, kv_heads):
    """As Falcon's attention splits its fused projection."""
    groups = x.reshape(kv_heads, heads // kv_heads + 2, -1, *x.shape[1:])
    parts = groups[:, :-2], groups[:, -2], groups[:, -1]
    return np.concatenate([part.reshape(-1, *x.shape[1:]) for part in parts])


def draw_step(random, tensor, array):
    axis, kind = int(random.integers(array.ndim)), random.integers(6)
    if kind == 0:
        order = random.permutation(array.ndim).tolist()
        return steps.transpose([tensor], order), array.transpose(order)
    if kind == 1:
        dtype = random.choice(["float16", "float32", "bfloat16"])
        return steps.cast([tensor], dtype), array.astype(dtype)
    if kind == 2:
        start, stop = sorted(random.integers(array.shape[axis] + 1, size=2).tolist())
        expected = array.take(np.arange(start, stop), axis)
        return steps.slice_([tensor], start, stop, axis), expected
    if kind == 3:
        shape = random.permutation(array.shape).tolist()
        return steps.reshape([tensor], shape), array.reshape(shape)
    name, other = "concatenate" if kind == 4 else "stack", np.flip(array)
    joined = steps.BUILT_IN[name]([tensor, InMemory(other)], axis)
    return joined, getattr(np, name)([array, other], axis)


def draw_spans(random, size):
    ends = np.sort(random.integers(size + 1, size=(random.integers(1, 4), 2)))
    return [range(start, stop) for start, stop in ends.tolist()]


@pytest.mark.parametrize("block_bytes", [16, 1 << 20])
def test_random_pieces_of_random_chains(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(stored, "BLOCK_BYTES", block_bytes)
    random = np.random.default_rng(block_bytes)
    whole = random.standard_normal((5, 4, 6), np.float32)
    save_file({"w": whole}, tmp_path / "model.safetensors")
    for _ in range(200):
        tensor, array = Checkpoint(tmp_path)["w"], whole
        for _ in range(random.integers(5)):
            tensor, array = draw_step(random, tensor, array)
        np.testing.assert_array_equal(tensor.read(), array, strict=True)
        for _ in range(2):
            ranges = [draw_spans(random, size) for size in array.shape]
            tensor = pickle.loads(pickle.dumps(tensor.piece(ranges)))
            array = array[np.ix_(*(np.array([i for s in r for i in s], int) for r in ranges))]
            np.testing.assert_array_equal(tensor.read(), array, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8])
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (4, 1)])
def test_reorder_qkv_both_ways(dtype, heads, kv_heads):
    fused = np.arange((heads + 2 * kv_heads) * 4 * 2).reshape(-1, 2).astype(dtype)
    blocks = steps.reorder_qkv([InMemory(fused.T)], heads, kv_heads, axis=-1)
    np.testing.assert_array_equal(blocks.read().T, to_blocks(fused, heads, kv_heads), strict=True)
    back = steps.reorder_qkv([blocks], heads, kv_heads, axis=1, to="groups")
    np.testing.assert_array_equal(back.read().T, fused, strict=True)


@pytest.mark.parametrize("part", ["values", "scales"])
@pytest.mark.parametrize("block", [(1, 8), (24, 1)])
def test_quantising_in_portions_changes_nothing(monkeypatch, part, block):
    source = InMemory(np.random.default_rng(0).standard_normal((24, 32), np.float32))
    how = Quantized("int8", block, source="w", part=part, dtype=DType.F32)
    ranges = everything(np.array(source.shape) // how.strides)
    expected = quantizing.quantized(source, how, ranges).read()
    monkeypatch.setattr(quantizing, "BLOCK_BYTES", 300)
    assert len(list(quantizing.quantized(source, how, ranges).blocks())) > 1
    np.testing.assert_array_equal(quantizing.quantized(source, how, ranges).read(), expected)


def test_a_chain_allocates_little_but_the_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_BYTES", 1 << 16)
    save_file({"w": np.ones((1536, 512), np.float32)}, tmp_path / "model.safetensors")
    reordered = steps.reorder_qkv([Checkpoint(tmp_path)["w"]], heads=4)
    chain = steps.cast([steps.transpose([steps.concatenate([reordered] * 2)])], "f16")
    tracemalloc.start()
    try:
        piece = chain.read([[range(256)], [range(3072)]])
        assert tracemalloc.get_traced_memory()[1] < 1.2 * piece.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("step", "count", "options", "message"),
    [
        ("cast", 1, {}, "missing a required argument: 'dtype'"),
        ("cast", 1, {"dtype": "f12"}, '"f12" is not an element type'),
        ("cast", 2, {"dtype": "f16"}, "takes one tensor, not 2"),
        ("concatenate", 2, {"dim": 0}, "its options are axis"),
        ("concatenate", 2, {"axis": 2}, "an axis must be an integer from -2 to 1, not 2"),
        ("concatenate", 2, {"axis": 1}, r"f64 \[6, 4\], f64 \[5, 4\] may differ only"),
        ("stack", 2, {}, "must be alike"),
        ("transpose", 1, {"order": [0, 0]}, "must name each dimension"),
        ("transpose", 1, {"order": 1}, "must be a list"),
        ("slice", 1, {"stop": 7}, "stop must be an integer from 0 to 6, not 7"),
        ("slice", 1, {"start": "1"}, "start must be an integer"),
        ("reshape", 1, {"shape": [5, -1]}, "cannot take the shape"),
        ("reorder_qkv", 1, {"heads": 3}, "cannot hold 3 query heads"),
        ("reorder_qkv", 1, {"heads": 2, "to": "rows"}, '"blocks" or "groups"'),
        ("flip", 1, {}, "there are cast, concatenate, "),
    ],
)
def test_a_step_that_does_not_fit_says_why(step, count, options, message):
    tensors = [InMemory(np.zeros((6 - n, 4))) for n in range(count)]
    with pytest.raises(Error, match=f'"{step}".*{message}'):
        Steps().apply(step, tensors, options)
