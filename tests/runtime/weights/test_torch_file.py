"""Checkpoints that `torch.save` wrote."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

from meshloom.core.errors import ModelError
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.weights.checkpoint import Checkpoint
from meshloom.runtime.weights.loader import faults

W = torch.arange(60.0).reshape(6, 10)
STATE = {
    "plain": W,
    "tied": W,
    "transposed": W.T,
    "view": W[1:5:2, 3:],
    "expanded": torch.tensor([[1], [2]]).expand(2, 3),
    "parameter": torch.nn.Parameter(-W.bfloat16()),
    "mask": W > 20,
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
}


def zip_again(file, compression):
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in reversed(archive.namelist())}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("form", ["zip", "legacy", "zipped again", "compressed"])
def test_every_tensor_is_read_as_it_was_saved(tmp_path, form):
    file = tmp_path / "pytorch_model.bin"
    torch.save(STATE, file, _use_new_zipfile_serialization=form != "legacy")
    if form in ("zipped again", "compressed"):
        zip_again(file, zipfile.ZIP_DEFLATED if form == "compressed" else zipfile.ZIP_STORED)
    checkpoint = Checkpoint(tmp_path)
    assert set(checkpoint.names) == set(STATE)
    for name, tensor in STATE.items():
        np.testing.assert_array_equal(checkpoint[name].read(), to_numpy(tensor), strict=True)
    corners = checkpoint["transposed"].read([[range(1), range(9, 10)], [range(4, 6)]])
    assert corners.tolist() == [[40, 50], [49, 59]]


def test_a_piece_goes_to_a_worker_as_a_place_in_the_file(tmp_path):
    torch.save({"epoch": 3, "model": {"w": torch.ones(256, 256)}}, tmp_path / "last.pt")
    piece = Checkpoint(tmp_path / "last.pt")["model.w"].piece([[range(128)], [range(256)]])
    assert len(sent := pickle.dumps(piece)) < 1000 and b"torch" not in sent


def test_an_index_and_its_faults(tmp_path):
    for name in "abc":
        torch.save({name: W}, tmp_path / f"{name}.bin")
    odd = {"sparse": W.to_sparse(), "complex": W * 1j, "meta": W.to("meta")}
    torch.save(odd, tmp_path / "odd.bin")
    files = {name: f"{name}.bin" for name in "abcd"} | dict.fromkeys(odd, "odd.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "b.bin").write_bytes((tmp_path / "b.bin").read_bytes()[:-200])
    (tmp_path / "c.bin").write_text("version https://git-lfs.github.com/spec/v1")
    np.testing.assert_array_equal(Checkpoint(tmp_path)["a"].read(), W)
    assert [line[:45] for line in faults(dict.fromkeys(files, (6, 10)), Checkpoint(tmp_path))] == [
        '"b" cannot be read: b.bin is truncated or dam',
        '"c" cannot be read: c.bin is a Git LFS pointe',
        '"d" cannot be read: d.bin is missing',
        '"sparse" is not a plain, dense tensor',
        '"complex" has the element type torch.complex6',
        '"meta" was saved from the meta device, withou',
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [(torch.nn.Linear(2, 2), "refers to torch.nn.modules.linear.Linear"), ([W], "holds a list")],
)
def test_only_a_dict_of_tensors_is_unpickled(tmp_path, saved, message):
    torch.save(saved, tmp_path / "model.bin")
    with pytest.raises(ModelError, match=message):
        Checkpoint(tmp_path)
