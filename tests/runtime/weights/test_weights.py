"""Sources of weights, and loading them on workers."""

import json
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.executable import Read, Transform
from meshloom.runtime.weights.checkpoint import ArrayWeights, Checkpoint, combine
from meshloom.runtime.weights.loader import check_tensors

W = np.arange(60, dtype=np.float32).reshape(6, 10)


def save_indexed(folder, **tensors):
    for name, array in tensors.items():
        save_file({name: array}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_each_worker_holds_its_piece(build, tmp_path, kind, on_disk):
    arrays = {"w": W.astype(bfloat16), "scalar": np.array(7, np.int64), "empty": W[:0]}
    save_indexed(tmp_path, **arrays)
    b = build(tp=2)
    for placement in ("S[0: ~3 x 2]", "S[1: 3 x 2 | 4]", "P(max)"):
        b.output(b.weight("w", [6, 10], placement), [6, 10], placement)
    b.output(b.weight("scalar", [], dtype=DType.I64), [])
    b.output(b.weight("empty", [0, 10]), [0, 10])
    seen = []
    source = Checkpoint(tmp_path) if on_disk else arrays
    session = b.open(kind, source, progress=lambda *counts: seen.append(counts))
    for result, expected in zip(session.call([]), [W, W, W, arrays["scalar"], W[:0]], strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    assert session.weight_bytes == [4 * (40 + 36 + 60) + 8, 4 * (40 + 24 + 60) + 8]
    assert seen == [(done, 5) for done in range(1, 6)]


def test_a_piece_with_gaps_in_two_dimensions(tmp_path):
    save_file({"w": W}, tmp_path / "any.safetensors")
    ranges = [[range(1), range(4, 6)], [range(2, 3), range(9, 10)]]
    for source in (Checkpoint(tmp_path), Checkpoint(tmp_path / "any.safetensors")):
        assert list(source.names) == ["w"]
        assert source["w"].read(ranges).tolist() == [[2, 9], [42, 49], [52, 59]]


def test_a_piece_neither_keeps_the_file_mapped_nor_carries_the_whole(tmp_path):
    big, column = np.ones((512, 512), np.float32), [[range(512)], [range(1)]]
    save_file({"w": big}, tmp_path / "model.safetensors")
    stored = Checkpoint(tmp_path)["w"]
    assert stored.read(column).flags.owndata
    assert len(pickle.dumps(stored.piece(column))) < 1000
    assert len(pickle.dumps(ArrayWeights({"w": big})["w"].piece(column))) < 3000


@pytest.mark.parametrize("target", ["numpy", "interpret"])
def test_steps_run_on_copies_of_the_pieces(build, target):
    b, array = build(target, tp=2), W.copy()
    read = Read("w", b.layout([6, 10], "S[0]"), DType.F32)
    both = Transform("concatenate", (0,), (read, read))
    recipe = Transform("cast", ("bf16",), (Transform("transpose", (1, 0), (both,)),))
    b.output(b.derived(recipe, [10, 6], DType.BF16), [10, 12], "S[1: 2 times 6]")
    b.output(b.weight("w", [6, 10]), [6, 10])
    session = b.open(weights={"w": array})
    array[...] = 0
    derived, plain = session.call([])
    np.testing.assert_array_equal(derived, np.hstack([W.T, W.T]).astype(bfloat16), strict=True)
    np.testing.assert_array_equal(plain, W)


def test_combine_prefers_the_first_source_and_follows_aliases():
    first, second = ArrayWeights({"a": W[:1]}), ArrayWeights({"a": W[:2], "b": W[:3]})
    weights = combine(first, second, aliases={"tied": "b", "lost": "nowhere"})
    assert {name: weights[name].shape[0] for name in weights.names} == {"a": 1, "b": 3, "tied": 3}


def test_every_tensor_at_fault_is_listed(build):
    b = build()
    for name in ("fine", "up.weight", "short", "complex"):
        b.weight(name, [6, 10])
    with pytest.raises(ModelError) as caught:
        b.open(weights={"fine": W, "up.weights": W, "short": W[:5], "complex": W * 1j})
    _, missing, short, unsupported = str(caught.value).splitlines()
    assert missing == '  "up.weight" is missing; did you mean "up.weights"?'
    assert short == '  "short" is f32 [5, 10], but must have shape [6, 10]'
    assert unsupported.startswith(
        '  "complex" cannot be used: the element type complex64 is not supported'
    )


def test_the_tensors_of_every_file_at_fault_are_listed_with_the_others(tmp_path):
    save_indexed(tmp_path, a=W, b=W, c=W, d=W, e=W, f=W[:5], fine=W)
    a, b, c, d, e, *_ = sorted(tmp_path.glob("*.safetensors"))
    a.unlink()
    b.write_bytes(b.read_bytes()[:-3])
    c.write_text("version https://git-lfs.github.com/spec/v1")
    d.write_bytes(d.read_bytes().replace(b"[6,10]", b"[7,10]"))
    save_file({"other": W}, e)
    with pytest.raises(ModelError) as caught:
        check_tensors(dict.fromkeys([*"abcdefg", "fine"], W.shape), Checkpoint(tmp_path))
    assert str(caught.value).splitlines()[1:] == [
        '  "a" cannot be read: a.safetensors is missing',
        '  "b" is truncated: b.safetensors ends 3 bytes short of it',
        '  "c" cannot be read: c.safetensors is a Git LFS pointer, not the file itself; '
        "run `git lfs pull`",
        '  "d" is damaged: its bytes in d.safetensors do not match its shape',
        '  "e" is missing from e.safetensors, where the index puts it',
        '  "f" is f32 [5, 10], but must have shape [6, 10]',
        '  "g" is missing',
    ]


def test_the_index_decides_between_two_files_with_one_name(tmp_path):
    save_indexed(tmp_path, a=W, b=W, c=W)
    for stale in "ac":
        save_file({stale: W, "b": -W}, tmp_path / f"{stale}.safetensors")
    np.testing.assert_array_equal(Checkpoint(tmp_path)["b"].read(), W)


def test_a_file_that_changes_after_it_was_opened_is_refused(tmp_path):
    save_file({"w": W}, file := tmp_path / "model.safetensors")
    stored = Checkpoint(file)["w"]
    save_file({"v": W, "w": -W}, file)
    with pytest.raises(ModelError, match="has changed since it was opened"):
        stored.read()


@pytest.mark.parametrize("value", [np.float32(1.5), np.int64(1 << 40), np.float32("nan")])
def test_an_integer_weight_takes_only_exact_values(build, value):
    b = build()
    b.weight("w", [2], dtype=DType.I32)
    b.open(weights={"w": np.array([0, 3], value.dtype)})
    with pytest.raises(ModelError, match=r'the weight "w" holds .*, which is no value of i32'):
        b.open(weights={"w": np.array([0, value], value.dtype)})


@pytest.mark.parametrize("text", ["{", "[]", '{"weight_map": {"w": "../w.safetensors"}}'])
def test_a_folder_needs_a_sound_index(tmp_path, text):
    with pytest.raises(ModelError, match=r"has no \.safetensors file"):
        Checkpoint(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(ModelError, match=r"index\.json is damaged"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("by_step", [False, True])
def test_overflow_names_the_weight(build, kind, by_step):
    b = build()
    read = Read("w", b.layout([2]), DType.F32 if by_step else DType.F16)
    b.derived(Transform("cast", ("f16",), (read,)) if by_step else read, [2], DType.F16)
    b.open(weights={"w": np.array([-np.inf, 65504], np.float32)})
    with pytest.raises(ModelError, match=r'^the weight "w" holds 70000, which is infinite in f16'):
        b.open(kind, {"w": np.array([-np.inf, 70000], np.float32)})


def test_an_unknown_step_lists_those_that_exist(build):
    b = build()
    b.derived(Transform("flip", (), (Read("w", b.layout([6, 10]), DType.F32),)), [6, 10])
    with pytest.raises(ModelError, match="there are cast, transpose, concatenate"):
        b.open(weights={"w": W})
