"""The real MiniLM, as an exporter wrote it in opset 11, against ONNX Runtime."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnx_models import assert_matches, operators

import meshloom as ml

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("onnx-minilm")]

LAYERS = 6
BY_NAME = {
    "*.attention.self.*.MatMul": "S[1]",
    "*.intermediate.dense.MatMul": "S[1]",
    "*.output.dense.MatMul": "S[0]",
}


@pytest.fixture(scope="module")
def path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def batch(rows, length):
    tokens = np.random.default_rng(0).integers(1000, 30000, (rows, length))
    mask = np.arange(length) < length - 2 * np.arange(rows)[:, None]
    return tokens, mask.astype(np.int64), np.zeros_like(tokens)


def test_its_norms_and_attention_are_fused(path):
    found = operators(ml.trace(path))
    assert (found.count("layer_norm"), found.count("attention")) == (2 * LAYERS + 1, LAYERS)
    assert not {"mean", "softmax", "concat"} & set(found)


@pytest.mark.parametrize("shard", [BY_NAME, "auto"], ids=["by name", "auto"])
def test_it_runs_sharded(path, shard):
    with ml.compile(path, batch(2, 9), mesh=ml.Mesh(tp=2), shard=shard, target="cpu") as program:
        assert_matches(program, path, *batch(3, 12), tolerance=1e-4)
        assert_matches(program, path, *batch(1, 5), tolerance=1e-4)
        kinds = [each.kind for each in program.report.collectives]
        if shard == "auto":
            assert max(program.report.weight_bytes) < 0.6 * 90e6
        else:
            assert kinds == ["all_reduce"] * 2 * LAYERS
        with pytest.raises(ml.Error, match="sequence_length = 513"):
            program(*batch(1, 513))
