"""ONNX models: their inputs, sizes, weights and files, and what is refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx_models import assert_matches, model, normal, operators, reference

import meshloom as ml
from meshloom.frontends.onnx import import_onnx
from meshloom.frontends.onnx.table import RULES, Rule
from meshloom.tools.meshloom import main

MLP = """mlp (float[batch, 6] x) => (float[batch, 6] y) {
    ["/fc1/MatMul"] a = MatMul (x, anonymous)
    ["/fc1/Add"] b = Add (a, bias)
    c = Relu (b)
    d = Gemm <transB = 1> (c, down)
    y = Mul (d, gain)
}"""
RESHAPE = "g (float[2, 6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape (x, shape) }"


@pytest.fixture
def mlp():
    weights = {"anonymous": normal(6, 10), "bias": normal(10), "down": normal(6, 10, seed=1)}
    return model(MLP, **weights, gain=np.float32(0.5))


def saved(proto, path, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.ModelProto.FromString(proto.SerializeToString()), path, **options)
    return path


def external(proto, path):
    return saved(proto, path, save_as_external_data=True, location="wéights.bin", size_threshold=0)


@pytest.mark.parametrize("target", ["cpu", "interpret"])
def test_a_model_runs_sharded_at_every_size_without_examples(mlp, target):
    before, shard = mlp.SerializeToString(), {"fc1.MatMul": "S[1]", "down": "S[1]"}
    with ml.compile(mlp, mesh=ml.Mesh(tp=3), shard=shard, target=target) as program:
        assert [each.kind for each in program.report.collectives] == ["all_reduce"]
        for batch in (1, 5):
            assert_matches(program, mlp, normal(batch, 6))
    assert mlp.SerializeToString() == before


def test_inputs_go_by_position_or_name_and_results_have_their_names():
    text = """g (float[n] "a:0", float[n] b) => (float[n] sum, float[n] same) {
        sum = Add ("a:0", b)
        same = Identity (b)
    }"""
    a, b = normal(3), normal(3, seed=1)
    with ml.compile(model(text), {"b": b}, target="cpu") as program:
        results = program(**{"b": b, "a:0": a})
        np.testing.assert_array_equal([results.sum, results[1]], [a + b, b])
        with pytest.raises(ml.Error, match=r"must have shape \[n\]"):
            program(a, b[:2])


def test_shape_arithmetic_leaves_no_op():
    text = """g (float[batch, seq, 12] x) => (float[batch, seq, 3, 4] y) {
        zero = Constant <value_ints = [0]> ()
        two = Constant <value_ints = [2]> ()
        rest = Constant <value_ints = [-1]> ()
        four = Constant <value_ints = [4]> ()
        shape = Shape (x)
        real = Cast <to = 1> (shape)
        front = Slice (real, zero, two)
        whole = Cast <to = 7> (front)
        width = Gather (shape, rest)
        heads = Div (width, four)
        wanted = Concat <axis = 0> (whole, heads, rest)
        y = Reshape (x, wanted)
    }"""
    assert operators(module := ml.trace(model(text))) == ["reshape"]
    assert "[batch, seq, 3, 4]" in str(module)


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(1, 2**63 - 1, 1), (0, 4, 1), (-3, -1, 2), (-1, -(2**63), -1), (5, 1, -2)],
)
def test_a_slice_of_a_symbolic_size_clamps_in_each_call(start, end, step):
    text = "g (float[n] x) => (float[?] y) { y = Slice (x, start, end, axis, step) }"
    proto = model(text, start=[start], end=[end], axis=[0], step=[step])
    with ml.compile(proto, (normal(7),), target="cpu") as program:
        for length in (1, 2, 7, 9):
            assert_matches(program, proto, normal(length))


def test_a_name_is_one_size_only_if_the_examples_agree():
    text = "g (float[n] a, float[n] b) => (float[?] y) { y = Concat <axis = 0> (a, b) }"
    with ml.compile(proto := model(text), (normal(2), normal(3)), target="cpu") as program:
        assert_matches(program, proto, normal(4), normal(1))


def test_dynamic_frees_a_size_unless_the_model_needs_it():
    relu, dynamic = model("g (float[1, 3] x) => (float[1, 3] y) { y = Relu (x) }"), {"x": {0: "b"}}
    with ml.compile(relu, dynamic=dynamic, target="cpu") as program:
        np.testing.assert_array_equal(program(normal(4, 3)), normal(4, 3).clip(0))
    flat = model("g (float[1, 3] x) => (float[3] y) { y = Reshape (x, shape) }", shape=[3])
    with pytest.raises(ml.Error, match="works only with b = 1"):
        ml.trace(flat, dynamic=dynamic)


def test_a_shape_that_is_an_input_is_fixed_even_in_a_saved_program(tmp_path):
    proto, x, shape = model(RESHAPE), normal(2, 6), np.array([3, 4])
    with pytest.raises(ml.Error, match='input "shape" at compile time; give an example'):
        ml.trace(proto)
    with ml.compile(proto, (x, shape), target="cpu") as program:
        program.save(tmp_path / "saved")
        with ml.load(tmp_path / "saved") as again:
            for each in (program, again):
                assert_matches(each, proto, x, shape)
                with pytest.raises(ml.Error, match=r"compiled in as \[3, 4\], so it cannot be \[4"):
                    each(x, np.array([4, 3]))


def test_a_shape_that_depends_on_data_is_refused():
    text = """g (int64[2, 2] mask) => (float[?] y) {
        count = ReduceSum <keepdims = 0> (mask)
        y = Range (zero, count, one)
    }"""
    with pytest.raises(ml.Error, match='Range: it needs the values of the input "mask"'):
        ml.trace(model(text, zero=0, one=1), (np.ones((2, 2), np.int64),))


def test_one_error_lists_every_op_that_is_refused():
    text = """g (float[2, 2] x, bool c) => (float[2, 2] y) {
        a = NonZero (x)
        b = local.Mystery (a)
        d = Pad <mode = "odd"> (x, pads)
        e = Relu <slope = 2.0> (x)
        y = If (c) <
            then_branch = t () => (float[2, 2] u) { u = Det (b) },
            else_branch = f () => (float[2, 2] v) { v = Identity (x) }
        >
    }"""
    with pytest.raises(ml.Error) as caught:
        ml.trace(model(text, pads=[0, 0, 0, 0]))
    for part in ("NonZero: it is not", "local.Mystery", '"odd"', '"slope"', "Det in If", 'at "a"'):
        assert part in str(caught.value)


def test_an_attribute_that_a_rule_would_drop_is_refused(monkeypatch):
    forgetful = Rule(lambda call, x: x, frozenset(), frozenset())
    monkeypatch.setitem(RULES, "Flatten", forgetful)
    text = "g (float[2, 2] x) => (float[?, ?] y) { y = Flatten <axis = 2> (x) }"
    with pytest.raises(ml.Error, match='its attribute "axis" is not supported'):
        ml.trace(model(text))


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("Add (x, whole)", 18, "its inputs mix f32 and i64"),
        ("Add (x, nothing)", 18, 'nothing before it defines "nothing"'),
        ("Add (x)", 18, "cannot have 1 inputs"),
        ("Add (x, x)", 6, "convert the model to an opset from 7"),
        ("Add (x, x)", 99, "opset 99 is newer"),
        ("Softmax <axis = 2> (x)", 18, "has no axis 2"),
        ("Reshape (x, whole)", 18, r"\[2, 3\] cannot become \[5\]"),
        ("DepthToSpace <blocksize = 2> (x)", 18, "malformed"),
        ('Einsum <equation = "ij->ik"> (x)', 18, "does not fit its inputs"),
        ("Cast <to = 12> (x)", 18, "uint32 is not supported"),
    ],
)
def test_a_bad_node_is_refused(node, opset, message):
    proto = model(f"g (float[2, 3] x) => (float[?] y) {{ y = {node} }}", opset, whole=[5])
    with pytest.raises(ml.Error, match=message):
        ml.trace(proto)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((normal(2, 5),), r"has the shape \[batch, 6\], but its example has \[2, 5\]"),
        ((np.zeros((2, 6)),), "is float32, but its example is float64"),
        ((normal(2, 6),) * 2, "there are 2 examples"),
        ({"y": normal(2, 6)}, 'there is no input "y"'),
    ],
)
def test_examples_that_do_not_fit_are_refused(mlp, inputs, message):
    with pytest.raises(ml.Error, match=message):
        ml.trace(mlp, inputs)


def test_weights_replace_initializers_but_not_constants(mlp):
    x, weights = normal(2, 6), {"down": np.zeros((6, 10), np.float32), "gain": np.float32(0.5)}
    with ml.compile(mlp, weights=weights, target="cpu") as program:
        assert not program(x).any()
    with pytest.raises(ml.Error, match='"gain" is compiled in'):
        ml.compile(mlp, weights={"gain": np.float32(2)}, target="cpu")


def test_external_data_stays_in_its_file_until_workers_read_it(mlp, tmp_path):
    path = external(mlp, tmp_path / "folder" / "model.onnx")
    assert {each.path.name for each in import_onnx(path).weights.values()} == {"wéights.bin"}
    with ml.compile(path, mesh=ml.Mesh(tp=2), shard={"anonymous": "S[1]"}, target="cpu") as program:
        assert_matches(program, mlp, normal(3, 6))


def test_external_data_is_found_through_a_caches_links(mlp, tmp_path):
    blobs, snapshot = external(mlp, tmp_path / "blobs" / "m.onnx").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert len(import_onnx(snapshot / "m.onnx").weights) == 3


def test_external_data_that_is_at_fault_is_refused(mlp, tmp_path):
    path = external(mlp, tmp_path / "folder" / "model.onnx")
    data, bare = path.with_name("wéights.bin"), onnx.load(path, load_external_data=False)
    with pytest.raises(ml.Error, match="give the model's path"):
        ml.trace(bare)
    (tmp_path / "outside.bin").write_bytes(data.read_bytes())
    bare.graph.initializer[0].external_data[0].value = "../outside.bin"
    path.with_name("escaping.onnx").write_bytes(bare.SerializeToString())
    with pytest.raises(ml.Error, match="outside the model's folder"):
        ml.trace(path.with_name("escaping.onnx"))
    data.write_bytes(data.read_bytes()[:300])
    with pytest.raises(ml.Error, match="truncated"):
        ml.trace(path)
    data.unlink()
    with pytest.raises(ml.Error, match="missing"):
        ml.trace(path)


@pytest.mark.parametrize(
    ("contents", "message"), [(b"", "has no graph"), (b"version https://git-lfs", "no ONNX model")]
)
def test_a_file_that_is_no_model_is_refused(tmp_path, contents, message):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(ml.Error, match=message):
        ml.trace(path)


def test_the_commands_take_a_file(mlp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(mlp, tmp_path / "mlp.onnx"), np.save("x.npy", x := normal(4, 6))
    flags = ["--mesh", "tp=2", "--shard", "auto", "--target", "cpu"]
    assert not main(["compile", "mlp.onnx", "-o", "saved", *flags])
    assert not main(["run", "saved", "--input", "x=x.npy", "-o", "y.npz"])
    np.testing.assert_allclose(np.load("y.npz")["output"], reference(mlp, x), atol=1e-5)
    assert not main(["verify", "mlp.onnx", *flags])


def test_the_commands_fix_a_shape_from_an_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(model(RESHAPE), tmp_path / "m.onnx")
    np.save("x.npy", x := normal(2, 6)), np.save("shape.npy", np.array([4, -1]))
    assert not main(
        ["compile", "m.onnx", "-o", "m", "--example", "shape=shape.npy", "--target", "cpu"]
    )
    assert not main(["run", "m", "--input", "x=x.npy", "-o", "y.npz"])
    np.testing.assert_array_equal(np.load("y.npz")["output"], x.reshape(4, 3))


def test_a_model_compiles_and_runs_without_torch(mlp, tmp_path):
    code = (
        "import sys, numpy, meshloom; program = meshloom.compile(sys.argv[1], target='cpu'); "
        "program(numpy.ones((2, 6), 'f4')); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", code, saved(mlp, tmp_path / "m.onnx")], check=True)


def test_a_sharded_log_softmax_keeps_the_digits_of_a_probability_near_one():
    proto = model("g (float[4] x) => (float[4] y) { y = LogSoftmax(x) }")
    with ml.compile(proto, mesh=ml.Mesh(tp=2), shard={"x": "S[0]"}, target="cpu") as program:
        found = program(np.float32([-30, 0, -30, -30]))
    np.testing.assert_allclose(found, [-30, -3 * np.exp(-30), -30, -30], rtol=1e-5)


class Filled(torch.nn.Module):
    def forward(self, x, at):
        return x.index_fill(1, at, 7.0), x.index_copy(1, at, x[:, :2] * 2)


@pytest.mark.filterwarnings("ignore")
def test_a_shape_that_is_made_by_a_scatter(tmp_path):
    inputs = torch.randn(2, 5), torch.tensor([3, 1])
    torch.onnx.export(Filled(), inputs, path := tmp_path / "model.onnx", dynamo=False)
    with ml.compile(path) as program:
        torch.testing.assert_close(program(*inputs), Filled()(*inputs))
