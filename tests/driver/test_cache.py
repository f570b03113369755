"""The disk cache of compiled programs."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import Graph
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr

import meshloom as ml
from meshloom.core.targets import Target
from meshloom.driver import cache
from meshloom.runtime.cache_folder import cache_root
from meshloom.runtime.targets import devices

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(factor=1, constant=1.0, place="here", **options):
    """Whether any pass ran, once the result is known to be right."""
    graph, stages = Graph(), set()
    x = graph.input("x", 2, 4)
    scale = graph.constant(shape=(), dtype=x.dtype, values=(constant,))
    result = graph.multiply(graph.linear(x, graph.weight("w", 4, 4)), scale)
    result.ssa.owner.location = NameLoc(StringAttr(place), NoneAttr())
    with ml.compile(
        graph.module(result),
        weights={"w": np.eye(4, dtype=np.float32) * factor},
        progress=lambda stage, *_: stages.add(stage),
        **{"target": "cpu"} | options,
    ) as program:
        np.testing.assert_array_equal(program(X), X * factor * np.float32(constant))
    return "compiling" in stages


def entries(root):
    return sorted((root / "programs").iterdir())


def test_a_program_is_compiled_once_and_takes_its_weights_afresh(root):
    assert [compiles(factor) for factor in (1, 2, 3)] == [True, False, False]
    assert not list(root.rglob("*.safetensors"))
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


def test_every_argument_is_in_the_key():
    sharded = {"mesh": ml.Mesh(tp=2), "shard": {"w": "S[0]"}}
    cases = [
        {},
        {"constant": 1 + 2**-23},
        {"place": "there"},
        {"precision": "bf16"},
        sharded,
        sharded | {"mesh": ml.Mesh(tp=3)},
        sharded | {"shard": {"w": "S[1]"}},
    ]
    assert all(compiles(**case) for case in cases)
    assert not any(compiles(**case) for case in cases)


def test_the_target_and_the_card_are_in_the_key(monkeypatch):
    assert compiles() and compiles(target="interpret") and not compiles(target="interpret")
    monkeypatch.setattr(devices, "target_here", lambda name, gpus: Target.named(name, "sm_86"))
    assert compiles(target="interpret")


def test_the_libraries_versions_are_in_the_key(monkeypatch):
    assert compiles()
    real = cache.metadata.version
    monkeypatch.setattr(cache.metadata, "version", lambda n: "9" if n == "xdsl" else real(n))
    assert compiles()


def test_meshlooms_source_is_in_the_key(tmp_path, monkeypatch):
    (source := tmp_path / "extra").mkdir()
    (source / "__init__.py").write_text("a = 1")
    monkeypatch.setattr(ml, "__path__", [*ml.__path__, str(tmp_path)])
    monkeypatch.setattr(cache, "_PACKAGES", (*cache._PACKAGES, ".extra"))
    monkeypatch.setattr(cache, "_SOURCE", cache._source())
    assert compiles() and not compiles()
    (source / "__init__.py").write_text("a = 2")
    # This process still runs the old source, so it may not speak for the new.
    assert compiles(constant=2.0) and compiles(constant=2.0)
    monkeypatch.setattr(cache, "_SOURCE", cache._source())
    assert compiles()


@pytest.mark.parametrize("part", ["manifest", "program", "kernels", "module"])
def test_a_damaged_entry_is_made_again(root, part):
    compiles()
    (file,) = entries(root)[0].glob(f"{part}*")
    file.write_bytes(file.read_bytes()[:-20])
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_is_a_warning(root, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.warns(UserWarning, match="cannot use the cache .* No space left"):
        assert compiles()
    assert not entries(root)


def test_a_folder_that_cannot_be_made_is_a_warning(root):
    root.write_text("a file")
    with pytest.warns(UserWarning, match="cannot use the cache"):
        assert compiles()


def test_a_folder_that_others_can_write_is_not_read(root):
    compiles()
    root.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert compiles()


def test_writers_at_once(root):
    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(compiles, range(8))))
    assert len(entries(root)) == 1 and not compiles()


def test_the_entry_that_was_used_longest_ago_makes_room(root, monkeypatch):
    compiles(constant=2.0)
    (first,) = entries(root)
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * sum(f.stat().st_size for f in first.iterdir()))
    compiles(constant=3.0)
    for entry in entries(root):
        os.utime(entry, (1, 1) if entry == first else (2, 2))
    assert [compiles(constant=each) for each in (2.0, 4.0, 2.0, 3.0)] == [False, True, False, True]
    assert len(entries(root)) == 2


def test_where_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", "off")
    assert compiles() and compiles() and not list(tmp_path.iterdir())
    monkeypatch.delenv("MESHLOOM_CACHE_DIR")
    assert cache_root() == tmp_path / "meshloom"
