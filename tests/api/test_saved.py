"""Saving a program, and loading it again."""

import dataclasses
import errno
import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import Graph, N
from safetensors.numpy import load_file
from targets import on_host
from torch import nn
from xdsl.context import Context

import meshloom as ml
from meshloom.core.executable import Transform
from meshloom.dialects.text.module import parse
from meshloom.lowering.legalize_ops import LegalizeOps
from meshloom.runtime.saved.compiled import read_program
from meshloom.runtime.weights import loader

TP2 = ml.Mesh(tp=2)
X = np.arange(12, dtype=np.float32).reshape(3, 4) / 8


def scaling(factor, name="w", **options):
    graph = Graph()
    product = graph.linear(graph.input("x", N, 4), graph.weight(name, 4, 4))
    weights = {name: np.eye(4, dtype=np.float32) * factor}
    return ml.compile(graph.module(product), weights=weights, **{"target": "cpu"} | options)


def factor_in(folder):
    with ml.load(folder) as program:
        return program(X)[-1, -1] / X[-1, -1]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    with scaling(2) as program:
        program.save(tmp_path / "saved")
    return tmp_path / "saved"


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def edit_description(folder, change):
    """As another version would have written it, checksum included."""
    (file,) = folder.glob("program-*.json")
    change(description := json.loads(file.read_text()))
    file.write_text(json.dumps(description))
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()
    edit_manifest(folder, lambda manifest: manifest["files"].update({file.name: checksum}))


class Gated(nn.Module):
    """Its weights are stacked, transposed, cast and cut unevenly as they load."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(4, 7, bias=False), nn.Linear(4, 7, bias=False)
        self.down = nn.Parameter(torch.randn(7, 4))
        self.turned = nn.Parameter(torch.randn(4, 1, 1))
        self.tied = self.gate

    def forward(self, x):
        return (self.gate(x) * self.up(x)) @ self.down + self.turned.permute(1, 2, 0)


@pytest.mark.parametrize(
    ("precision", "session", "target"),
    [(None, "thread", "cpu"), ("bf16", "process", "cpu"), ("f16", "thread", "interpret")],
)
def test_a_moved_copy_gives_the_same_results_and_report(tmp_path, precision, session, target):
    model, x = Gated(), torch.from_numpy(X)
    options = {"precision": precision, "session": session, "target": target}
    shard, dynamic = {"gate.weight": "S[0]", "turned": "P(sum)"}, {"x": {0: "batch"}}
    with ml.compile(model, (x,), mesh=TP2, shard=shard, dynamic=dynamic, **options) as program:
        expected = program(x[:2])
        with torch.no_grad():
            original = {name: p.clone().numpy() for name, p in model.named_parameters()}
            model.down.zero_()
        program.save(tmp_path / "first")
    folder = (tmp_path / "first").rename(tmp_path / "zweite Kopie ü")
    with ml.load(str(folder)) as loaded:
        assert loaded(x=x[:2]).equal(expected) and expected.abs().min() > 0
        assert loaded.report == program.report
        loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    if precision is None:
        np.testing.assert_equal(load_file(*folder.glob("*.safetensors")), original)


def test_every_load_step_can_be_undone():
    undone = {"cast", "transpose", "concatenate", "panels", "words"}
    assert set(loader.STEPS) == undone, "see runtime/saved/weights.py"


def test_the_saved_ir_and_weights_compile_again(saved):
    (module,), (weights,) = saved.glob("*.mlir"), saved.glob("*.safetensors")
    with ml.compile(module, weights=weights, target="cpu") as program:
        np.testing.assert_array_equal(program(X), 2 * X)


def test_the_saved_ir_keeps_kernels_and_locations(tmp_path):
    module = ml.trace(Gated(), (X,))
    LegalizeOps().apply(Context(), module)
    with ml.compile(module, weights=Gated().state_dict(), target="cpu") as program:
        program.save(tmp_path)
    again = parse(next(tmp_path.glob("*.mlir")).read_text())
    assert str(again) == str(module) and "tir.func" in str(again)
    # A saved program names its source files without their folders.
    locations = [str(op.location).replace(f"{Path(__file__).parent}/", "") for op in module.walk()]
    assert [str(op.location) for op in again.walk()] == locations


def test_a_transposed_and_stacked_weight_is_saved_as_it_was_given(tmp_path):
    graph = Graph()
    parts = [graph.weight(name, 2, size, 4) for name, size in (("a", 3), ("b", 1))]
    turned = [graph.transpose(part, order=(1, 2, 0)) for part in parts]
    result = graph.add(graph.input("x", 4, 4, 2), graph.concat(*turned, axis=0))
    with ml.compile(graph.module(result), weights=graph.weights, target="cpu") as program:
        program.save(tmp_path)
    compiled, _ = read_program(tmp_path)
    (recipe,) = (weight.recipe for weight in compiled.description.executable.weights)
    assert isinstance(recipe, Transform) and recipe.inputs[0].step == "transpose"
    np.testing.assert_equal(load_file(*tmp_path.glob("*.safetensors")), graph.weights)


Pair = namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    hidden: torch.Tensor = None


torch.export.register_dataclass(Scores, serialized_type_name="test_saved.Scores")


class Nested(nn.Module):
    def forward(self, pair, scores, /, batch, *rest, scale=2.0, sizes=(1, 2)):
        total = (pair.first - pair.second + batch["key"] + rest[0] * scores.logits) * scale
        return {"sum": total, 3: Pair([pair[1], 1.5], None)}, Scores(total + 1), total.max(0)


def test_the_calling_convention_is_kept(tmp_path):
    a, b, c, d, e = torch.randn(5, 2)
    args = Pair(a, b), Scores(e), {"key": c}, d
    with ml.compile(Nested(), args, target="cpu") as program:
        program.save(tmp_path)
    wanted = Nested()(*args)
    with ml.load(tmp_path) as loaded:
        items, scores, best = loaded(*args, scale=2.0)
        for kwargs in ({"scale": 2}, {"sizes": (1, 3)}):
            with pytest.raises(ml.Error, match="was compiled in as"):
                loaded(*args, **kwargs)
        with pytest.raises(ml.Error, match=r"but the call has \(pair.0, "):
            loaded((a, b), *args[1:])
    torch.testing.assert_close(items["sum"], wanted[0]["sum"])
    assert items[3].first[0].equal(b) and items[3].first[1:] == [1.5] and items[3].second is None
    torch.testing.assert_close([scores.logits, scores["logits"], scores[0]], [wanted[1].logits] * 3)
    torch.testing.assert_close((best.values, best.indices), tuple(wanted[2]))


SHIFT, FACTOR = torch.tensor([10.0, 20.0]), torch.tensor(3.0, dtype=torch.bfloat16)


class Unsteady:
    """Its text differs each time."""

    texts = map(str, itertools.count())

    def __repr__(self):
        return next(self.texts)


UNSTEADY = Unsteady()


class Defaulted(nn.Module):
    def forward(self, x=SHIFT, scale=(FACTOR, 2.0), shift=SHIFT, note=UNSTEADY):
        return x * scale[0] * scale[1] + shift


def test_an_input_may_be_left_to_its_default(tmp_path):
    model, x, scale = Defaulted(), torch.tensor([1.0, 2.0]), (FACTOR + 1, 2.0)
    with ml.compile(model, (x, scale), target="cpu") as program:
        program.save(tmp_path)
        with ml.load(tmp_path) as loaded:
            for args in ((), (x,), (x, scale)):
                torch.testing.assert_close([program(*args), loaded(*args)], [model(*args)] * 2)


def test_a_default_that_was_compiled_in_may_be_passed():
    model, x = Defaulted(), torch.tensor([1.0, 2.0])
    with ml.compile(model, (x,), target="cpu") as program:
        torch.testing.assert_close(program(x, shift=SHIFT, note=UNSTEADY), model(x))
        with pytest.raises(ml.Error, match='"shift" was compiled in'):
            program(x, shift=x)


def test_a_closed_program_says_why_it_cannot_be_saved(tmp_path):
    with scaling(3) as program:
        pass
    with pytest.raises(ml.Error, match="call `save` before `close`"):
        program.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_results_that_data_cannot_describe_are_refused_only_by_save(tmp_path):
    class Keyed(nn.Module):
        def forward(self, x):
            return {torch.float32: x + 1}

    with ml.compile(Keyed(), (X,), target="cpu") as program:
        np.testing.assert_array_equal(program(X)[torch.float32], X + 1)
        with pytest.raises(ml.Error, match="dicts with plain keys"):
            program.save(tmp_path / "saved")


def test_tuples_in_ir(tmp_path):
    one = "!relax.tensor<[3, 4], f32>"
    module = parse(f"""
        func.func @main(%p: tuple<{one}, {one}> {{relax.input = "a pair"}})
            -> ({one}, tuple<{one}>) {{
          %a = relax.tuple_get %p[0]
          %b = relax.tuple_get %p[1]
          %t = relax.tuple(%a)
          func.return %b, %t : {one}, tuple<{one}>
        }}""")
    with ml.compile(module, (Pair(X, X),), target="cpu") as program:
        np.testing.assert_equal(program(Pair(X, -X)), (-X, (X,)))
        program.save(tmp_path)
    with ml.load(tmp_path) as loaded:
        np.testing.assert_equal(loaded(**{"a pair": [X, -X]}), (-X, (X,)))
        np.testing.assert_equal(loaded(Pair(X, -X)), (-X, (X,)))
        with pytest.raises(ml.Error, match=r"takes \(a pair.0, a pair.1\)"):
            loaded(X)


@on_host
@pytest.mark.parametrize("name", ["../../up", '"""\nraise SystemExit\n', "__metadata__"])
def test_names_become_neither_paths_nor_code(tmp_path, target, name):
    with scaling(3, name, target=target) as program:
        program.save(folder := tmp_path / "a" / "b")
    assert {file.parent for file in tmp_path.rglob("*") if file.is_file()} == {folder}
    assert name not in next(folder.glob("kernels-*")).read_text()
    assert factor_in(folder) == 3


def test_saving_holds_about_one_tensor(tmp_path):
    graph = Graph()
    x = graph.input("x", 1, 256)
    for layer in range(16):
        x = graph.linear(x, graph.weight(f"w{layer}", 256, 256))
    options = {"mesh": TP2, "shard": {"w*": "S[1]"}, "weights": graph.weights, "target": "cpu"}
    with ml.compile(graph.module(x), **options) as program:
        tracemalloc.start()
        try:
            program.save(tmp_path)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 4 * graph.weights["w0"].nbytes


@pytest.mark.parametrize("part", ["manifest", "program", "module", "kernels", "weights"])
@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_a_damaged_file_is_named(saved, part, damage):
    (file,) = saved.glob(f"{part}*")
    data = bytearray(file.read_bytes())
    data[-10] ^= 1
    file.write_bytes(data if damage == "flipped" else data[: len(data) // 2])
    if damage == "missing":
        file.unlink()
    with pytest.raises(ml.Error, match=file.name):
        ml.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=7, files=None), "in format 7, .* up to format 2"),
        (lambda m: m.pop("format"), "manifest.json is damaged"),
        (lambda m: m["files"].update({"../secret": "0"}), "manifest.json is damaged"),
        (lambda m: m["files"].popitem(), "lists no weights.safetensors"),
    ],
)
def test_a_manifest_that_cannot_be_followed(saved, change, message):
    edit_manifest(saved, change)
    with pytest.raises(ml.Error, match=message):
        ml.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["kernels"][0].update(clusters=2), "newer Meshloom: .* kernelcode.clusters"),
        (lambda d: d["executable"]["steps"][0].update({"is": "send"}), "newer Meshloom: .* send"),
        (lambda d: d["executable"].pop("steps"), r"program-\w+.json is damaged"),
        (lambda d: d["executable"].update(arena_bytes=0.5), r"program-\w+.json is damaged"),
    ],
)
def test_a_description_that_cannot_be_followed(saved, change, message):
    edit_description(saved, change)
    with pytest.raises(ml.Error, match=message):
        ml.load(saved)


def test_optional_fields_may_be_absent(saved):
    def strip(description):
        for name in ("examples", "aliases", "decoder"):
            del description[name]
        del description["executable"]["gpu"], description["kernels"][0]["warps"]

    edit_description(saved, strip)
    assert factor_in(saved) == 2


@pytest.mark.parametrize("path", ["absent", ".", "", None])
def test_loading_what_is_no_saved_program(tmp_path, path):
    with pytest.raises(ml.Error, match=r"not a saved program|expected the path"):
        ml.load(tmp_path / path if path else path)


def test_saving_again_replaces_the_program_and_nothing_else(saved):
    before = contents(saved)
    (saved / "notes.txt").write_text("mine")
    with scaling(3) as program:
        program.save(saved)
    assert factor_in(saved) == 3
    assert (saved / "notes.txt").read_text() == "mine" and len(contents(saved)) == len(before) + 1


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": "mine"},
        {"main-0123456789abcdef.js": "mine"},
        {"manifest.json": '{"format": 1, "files": {}}'},
        {"manifest.json": '{"format": 2, "meshloom": "9"}'},
    ],
    ids=str,
)
def test_another_folder_is_never_overwritten(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with scaling(3) as program:
        with pytest.raises(ml.Error, match="left as it is"):
            program.save(tmp_path)
        with pytest.raises(ml.Error, match="it is a file"):
            program.save(tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("written", range(5))
def test_a_full_disk_leaves_the_earlier_copy(saved, monkeypatch, written):
    def fsync(descriptor):
        if os.fstat(descriptor).st_mode & 0o100000 and next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(saved)
    monkeypatch.setattr(os, "fsync", fsync)
    with scaling(3, "other") as program:
        for folder in (saved, saved.with_name("new")):
            room = iter(range(written))
            with pytest.raises(ml.Error, match="No space left"):
                program.save(folder)
    assert contents(saved) == before and not saved.with_name("new").exists()


KILLED = """
import os, sys
import meshloom as ml

program, replace = ml.load(sys.argv[1]), os.replace
assert not {"xdsl", "torch"} & sys.modules.keys()
os.replace = lambda a, b: os.kill(os.getpid(), 9) if "manifest" in str(b) else replace(a, b)
program.save(sys.argv[2])
"""


@pytest.mark.parametrize("is_new", [False, True])
def test_loading_imports_no_compiler_and_a_kill_leaves_the_earlier_copy(saved, is_new):
    other, target = saved.with_name("other"), saved.with_name("new") if is_new else saved
    with scaling(3, "other") as program:
        program.save(other)
        command = [sys.executable, "-P", "-c", KILLED, other, target]
        assert subprocess.run(command).returncode == -signal.SIGKILL
        assert is_new or factor_in(saved) == 2
        program.save(target)
    assert contents(target) == contents(other)


def test_saves_to_one_folder_at_once(tmp_path):
    programs = [scaling(factor) for factor in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda program: program.save(tmp_path), programs * 3))
    assert factor_in(tmp_path) in range(1, 5) and len(contents(tmp_path)) == 5


def test_a_closed_program_cannot_be_saved(tmp_path):
    with scaling(2) as program:
        pass
    with pytest.raises(ml.Error, match="closed"):
        program.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())
