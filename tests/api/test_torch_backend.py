"""`torch.compile` with the back end "meshloom", against the same model run eagerly."""

import copy
import gc
from functools import partial
from unittest.mock import Mock

import families
import pytest
import torch
from own_backward import Mixed, reverse
from torch import nn
from torch._dynamo import graph_break
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

import meshloom as ml
from meshloom.frontends.composites import recurrence
from meshloom.runtime.arrays import to_numpy, to_torch
from meshloom.runtime.execute.worker import Worker
from meshloom.runtime.weights import watching
from meshloom.torch_backend import _Loaded, backend, programs

TP = ml.Mesh(tp=2)
close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error::UserWarning:meshloom")


def compiled(model, dynamic=None, **options):
    return torch.compile(
        model, backend=backend, dynamic=dynamic, options={"target": "cpu"} | options
    )


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def loads(monkeypatch):
    """One entry each time that a worker in this process is sent a weight."""
    seen, load = [], Worker.load
    monkeypatch.setattr(Worker, "load", lambda *args: seen.append(args[1]) or load(*args))
    return seen


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 8), nn.Linear(8, 4), nn.LayerNorm(4)
        self.register_buffer("scale", torch.rand(4))
        self.breaks = breaks

    def forward(self, x):
        y = self.down(self.up(x).relu()) * self.scale
        if self.breaks:
            graph_break()
        y += x
        return self.norm(y)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block(breaks=True) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_by_its_name_with_the_users_names_and_one_program_for_all_sizes():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4), nn.LayerNorm(4))
    shard = {"0.weight": "R, S[0]", "input": "S[0], R"}
    options = {"mesh": ml.Mesh(dp=2, tp=2), "shard": shard, "target": "cpu"}
    run = torch.compile(model, backend="meshloom", dynamic=True, options=options)
    for x in torch.randn(3, 4), torch.randn(7, 4), torch.randn(2, 4):
        close(run(x), model(x))
    (program,) = programs()
    assert program.report.placements["2.weight"] == "R, S[1]"
    assert program.report.placements["input"] == "S[0], R"


def test_layers_that_share_a_graph_keep_their_own_names_and_weights(loads):
    model, x = Stack(), torch.randn(3, 4)
    run = compiled(model, mesh=TP, shard={"layers.1.up.weight": "S[0]"})
    close(run(x), model(x))
    loads.clear()
    close(run(-x), model(-x))
    assert not loads and [len(each.report.collectives) for each in programs()] == [0, 0, 1, 0]
    del model, run
    gc.collect()
    assert not programs()


def test_all_graphs_share_their_processes():
    model, x = Block(breaks=True), torch.randn(3, 4)
    run = compiled(model, mesh=TP, shard={"*.weight": "S[0]"}, session="process")
    close(run(x), model(x))
    model.up.weight.data.neg_()
    close(run(x), model(x))
    first, second = programs()
    assert first.session.pids == second.session.pids and len(set(first.session.pids)) == 2
    torch.compiler.reset()
    assert first.session.is_closed


@torch.no_grad()
def test_every_way_to_change_a_weight_is_noticed_and_sends_only_that(loads):
    model, x = Block(), torch.randn(3, 4)
    shared, view = model.down.bias.detach().numpy(), torch.from_dlpack(model.norm.weight.detach())
    run = compiled(model, mesh=TP, shard={"up.weight": "S[0]"})
    run(x)
    changes = [
        lambda: model.up.weight.mul_(2),
        lambda: model.up.weight.data[7, 3].add_(1),
        lambda: setattr(model.up.weight, "data", torch.randn(8, 4)),
        lambda: setattr(model.down, "weight", nn.Parameter(torch.randn(4, 8))),
        lambda: model.load_state_dict(model.state_dict() | {"scale": torch.rand(4)}),
        lambda: shared.put(1, 5),
        view.zero_,
        lambda: model.up.bias.detach().numpy().put(1, 5),
    ]
    for change in changes:
        loads.clear()
        change()
        close(run(x), model(x))
        close(run(x), model(x))
        assert len(loads) == TP.size
    assert len(programs()) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8])
def test_the_digest_that_a_gpu_takes_sees_each_kind_of_change(dtype):
    weight = (torch.randn(101, 50) * 20).to(dtype)
    last = weight.clone()
    last[-1, -1] += 1
    digests = [watching.digest(x).tolist() for x in (weight, -weight, weight.flip(0), last)]
    assert len(set(map(tuple, digests))) == 4
    assert watching.digest(weight.t().contiguous().t()).tolist() == digests[0]


def test_frozen_weights_may_still_be_replaced(monkeypatch):
    monkeypatch.delattr(watching, "xxh3_128_intdigest")
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    run = compiled(model, frozen=True)
    run(x)
    model[0].bias = nn.Parameter(torch.ones(4))
    close(run(x), model(x))


def test_a_call_works_in_any_grad_mode_and_compiles_no_backward_pass_unasked():
    model, x = Block(), torch.randn(3, 4)
    close(y := compiled(model)(x), model(x))
    assert len(programs()) == 1
    with pytest.raises(ml.Error, match="no gradient of a gradient"):
        torch.autograd.grad(y.mul_(2).sum(), model.up.weight, create_graph=True)
    with torch.inference_mode():
        close(compiled(model)(x + 1), model(x + 1))


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.norm = Block(breaks=True), nn.BatchNorm1d(4)
        self.unused = nn.Parameter(torch.ones(4))

    def forward(self, x):
        y = self.norm(self.block(x))
        with torch.no_grad():
            scale = y.abs().mean()
        return (y * x / scale).square().mean(), y + self.unused


def test_an_ordinary_training_loop():
    theirs = copy.deepcopy(ours := Trained())
    shard = {"block.up.weight": "S[0]", "block.down.weight": "S[1]"}
    run = compiled(ours, dynamic=True, mesh=TP, shard=shard)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (ours, theirs)]
    for rows in 5, 7, 6:
        x, gradients = torch.randn(rows, 4), []
        for model, optimizer in zip((run, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            model(given := x.clone().requires_grad_())[0].backward()
            optimizer.step()
            gradients.append(given.grad)
        close(*gradients)
        close(ours.state_dict(), theirs.state_dict())
    assert ours.unused.grad is None
    assert len(programs()) == 2 * 3, "each graph has a forward and a backward program for all sizes"


def test_the_backward_pass_has_the_dropout_mask_of_its_own_call():
    run, x = compiled(nn.Sequential(nn.Dropout())), torch.ones(200, requires_grad=True)
    for _ in range(2):
        results = [run(x), run(x)]
        assert not torch.equal(*results) and 60 < results[0].count_nonzero() < 140
        for y in results:
            close(torch.autograd.grad(y.sum(), x)[0], y)


def test_gradients_pass_through_views_and_writes():
    def function(x, total):
        y = x.sin()
        total.mul_(y[0])
        return y.t(), y.detach(), y[1], x[:1].expand(3, -1) * 2

    def gradients(function, x):
        results = function(x, total := x[0] * 3)
        loss = sum((n + 1) * each.square().sum() for n, each in enumerate((*results, total)))
        return torch.autograd.grad(loss, x)

    x = torch.randn(2, 4, requires_grad=True)
    close(gradients(compiled(function), x), gradients(function, x))


def test_a_backward_that_the_model_writes_itself_gives_the_gradient():
    model, norm, x = Mixed(), nn.LayerNorm(10), torch.randn(5, 10, requires_grad=True)

    def loss(x, factor):
        return reverse(checkpoint(lambda x: model(norm(x)), x, use_reentrant=False), factor).sum()

    def gradients(loss):
        return torch.autograd.grad(loss(x, 0.7), [x, *model.parameters()], allow_unused=True)

    close(gradients(compiled(loss, dynamic=True, target="numpy")), gradients(loss))


def stopped(x):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate


def in_a_scan(function):
    def step(state, item):
        return (function(state) + item).tanh(), state.sin()

    return lambda x: scan(step, x[0].clone(), x)[1]


@pytest.mark.parametrize("function", [stopped, lambda x: reverse(x, 0.5).sin()])
def test_an_input_s_gradient_can_be_stopped_or_replaced_also_in_a_scan(function):
    x, scanning = torch.randn(3, 4, requires_grad=True), in_a_scan(function)

    def loss(x):
        return (function(x) * x.data + scanning(x)).sum()

    close(*(torch.autograd.grad(each(x), x) for each in (compiled(loss, target="numpy"), loss)))


def test_a_step_is_one_forward_and_one_backward_and_activations_stay_sharded(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 4), nn.Tanh())
    run = compiled(model, mesh=TP, shard={"0.weight": "S[0]", "output": "R"})
    run(torch.randn(3, 4)).sum().backward()
    forward, backward = programs()
    assert [each.kind for each in forward.report.collectives] == ["all_reduce"]
    assert backward.report.placements["saved.0"] == "S[1]"
    assert not any("tanh" in each.name.split(".") for each in backward.report.kernels)
    runs, run_program = [], _Loaded.run
    monkeypatch.setattr(_Loaded, "run", lambda *x: runs.append(x[0].program) or run_program(*x))
    inputs = torch.randn(2, 3, 4)
    ours, theirs = ([each(x) for x in inputs] for each in (run, model))
    for position in 1, 0, 0:
        losses = (each[position].square().sum() for each in (ours, theirs))
        close(*(torch.autograd.grad(y, [*model.parameters()], retain_graph=True) for y in losses))
    assert runs == [forward] * 2 + [backward] * 3


def test_other_results_may_get_the_cotangents_in_each_backward_pass():
    theirs = copy.deepcopy(ours := Trained())
    ours.block.breaks, x = False, torch.randn(5, 4)
    for model in compiled(ours), theirs:
        model(x)[0].backward()
        loss, y = model(x * 2)
        y.square().sum().backward(retain_graph=True)
        loss.backward()
    close(*([p.grad for p in each.parameters()] for each in (ours, theirs)))
    close(ours.state_dict(), theirs.state_dict())


def test_a_weight_may_not_change_before_the_backward_pass_even_unseen_by_autograd():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Sigmoid()), torch.randn(4, 3)
    run = compiled(model, target="numpy")
    # The first call saves no activations, and the second does.
    for _ in range(2):
        loss = run(x).sum()
        model[0].bias.data.add_(1)
        with pytest.raises(ml.Error, match=r'"0\.bias" has changed between the forward pass and'):
            loss.backward()
        assert model[0].weight.grad is None
    close(*(torch.autograd.grad(each(x).sum(), model[0].weight) for each in (run, model)))


def views_and_writes(x, log):
    row, both = x[1], (x * 2).t()
    first, second = both.chunk(2)
    log.add_(x.sum())
    return row, both, first, second, both.shape[1] * 2


def test_results_share_memory_as_in_pytorch_and_writes_reach_the_arguments():
    def outcome(function, x, log):
        row, both, first, *others = function(x, log)
        row.zero_()
        first.relu_()
        return x, log, both, both.stride(), others

    run = compiled(views_and_writes, dynamic=True)
    for rows in 3, 5:
        given = torch.randn(rows + 1, 4)[1:], torch.ones(())
        close(outcome(run, *copy.deepcopy(given)), outcome(views_and_writes, *given))
    with pytest.raises(ml.Error, match="shares memory"):
        run(x := torch.ones(3, 4), x[0, 0])


def test_a_buffer_that_the_model_updates_stays_the_models():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4))

        def forward(self, x):
            return self.total.add_(x) * 2

    run = compiled(model := Total())
    assert [run(torch.ones(4))[0].item() for _ in range(2)] == [4, 6]
    assert model.total.tolist() == [3] * 4


def test_numbers_that_change_between_calls():
    def function(x, count, factor):
        return (x + count) * factor + torch.arange(x.shape[0]), count + 1, factor * 2

    run, x = compiled(function, dynamic=True), torch.randn(5)
    for count, factor, loaded in (2, 0.5, 1), (9, 0.5, 1), (3, 1.5, 2), (-4, 1.5, 3):
        close(run(x, count, factor), function(x, count, factor))
        assert len(programs()) == loaded


def test_a_count_of_zero_leaves_the_sizes_dynamic():
    run = compiled(lambda x, last: x[slice(-last, None)] * 2, dynamic=True, target="numpy")
    for rows in 4, 6:
        close(run(x := torch.randn(rows), 0), x * 2)
    assert len(programs()) == 1


def test_precision_with_a_rule_for_a_module_in_another_graph():
    model, x = Stack(), torch.randn(3, 4)
    precision = ml.Precision("bf16", overrides={"layers.1.up": "never"})
    close(compiled(model, precision=precision)(x), model(x), atol=0.1, rtol=0)
    first, _, second, _ = (each.report.weight_bytes[0] for each in programs())
    assert second - first == 2 * (4 * 8 + 8)


def test_a_function_of_a_model_on_the_triton_target():
    model, x = nn.Linear(4, 4, dtype=torch.bfloat16), torch.randn(2, 4, dtype=torch.bfloat16)
    run = compiled(lambda x: model(x).relu(), mesh=TP, shard={"weight": "S[0]"}, target="interpret")
    close(run(x), model(x).relu(), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": {"layers.*.up.wieght": "S[0]"}}, r'did you mean "layers.\*.up.weight"'),
        ({"shards": {}}, 'no option "shards"'),
        ({"mesh": 2}, "mesh: expected"),
        ({"target": "tpu"}, 'no target "tpu"'),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises(ml.Error, match=message):
        compiled(Stack(), **{"mesh": TP} | options)(torch.randn(3, 4))


def test_an_unsupported_op_is_refused_with_its_line():
    def function(x):
        return torch.fft.fft(x).real

    with pytest.raises(ml.Error, match=r"test_torch_backend.py:\d+: return torch.fft"):
        compiled(function)(torch.ones(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_cross_without_a_copy(dtype):
    tensor = torch.ones(4, 6, dtype=dtype).t()[1:]
    assert to_torch(to_numpy(tensor)).data_ptr() == tensor.data_ptr()
    assert tensor.untyped_storage().resizable()


def test_a_refusal_in_pytorchs_own_layers_names_the_module_and_no_line_of_ours():
    with torch.no_grad(), pytest.raises(ml.Error, match=r'training mode.*\n +in "1"$'):
        compiled(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))(torch.ones(2, 4))


@pytest.mark.filterwarnings("error:a graph is compiled for each size")
def test_transformers_generates_through_a_compiled_forward():
    model, (tokens, _) = families.build("qwen2"), families.inputs("qwen2", 1, 4)
    generate = partial(model.generate, tokens, max_new_tokens=6, do_sample=False)
    wanted, name = generate(), "model.layers.0.mlp.up_proj.weight"
    model.forward = compiled(model.forward, mesh=TP, shard={name: "S[0]"})
    assert torch.equal(generate(), wanted)
    assert [each.report.placements[name] for each in programs()] == ["S[0]"] * 3


def test_a_scan_and_a_loop_that_dynamo_does_not_enter_are_recurrences(monkeypatch):
    @torch.compiler.allow_in_graph
    def looping(a):
        state = torch.zeros_like(a[0])
        for t in range(a.shape[0]):
            state = (a[t] * state).cos()
        return state

    def scanning(a):
        return scan(lambda state, x: ((x * state).cos(), x * 1), torch.zeros_like(a[0]), a)[0]

    monkeypatch.setattr(recurrence, "recur", recur := Mock(wraps=recurrence.recur))
    one, other = compiled(lambda a: looping(a)), compiled(scanning, dynamic=True)
    for function, length in ((one, 40), (other, 5), (other, 9)):
        close(function(a := torch.rand(length, 4)), looping(a))
    assert recur.call_count == len(programs()) == 2
