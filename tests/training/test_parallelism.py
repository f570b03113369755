"""What a step holds and sends, for each kind of placement and under a memory limit."""

from collections import Counter

import pytest
import torch
from torch import nn
from trained import WithLoss, adamw, assert_same_bits, follow

import meshloom as ml

BY_BATCH = {"x": "S[0]", "y": "S[0]"}
WIDTH, LAYERS = 384, 4
MATRIX = 4 * WIDTH * WIDTH


def deep(width=WIDTH, device="cpu"):
    torch.manual_seed(0)
    layers = [(nn.Linear(width, width, device=device), nn.GELU()) for _ in range(LAYERS)]
    return WithLoss(*(each for pair in layers for each in pair))


def data(rows, width=WIDTH):
    return [(torch.randn(rows, width), torch.randn(rows, width)) for _ in range(2)]


def report_of(rows, width=WIDTH, **options):
    model = deep(width, "meta")
    batch, optimizer = data(rows, width)[0], adamw(model)
    return ml.compile_training(model, batch, optimizer=optimizer, target="numpy", **options).report


def large(report):
    return Counter(each.kind for each in report.collectives if each.bytes >= MATRIX // 8)


def test_gradients_cross_in_a_few_buckets():
    with ml.PassContext(config={"merge-collectives.bucket_bytes": int(2.5 * MATRIX)}):
        report = follow(deep(), data(5), mesh=ml.Mesh(dp=2), shard=BY_BATCH, target="cpu")
    assert [each.kind for each in report.collectives] == ["all_reduce"] * 2


@pytest.mark.parametrize(("precision", "itemsize"), [(None, 4), ("bf16", 2)])
def test_fully_sharded_parameters_are_whole_one_layer_at_a_time(precision, itemsize):
    report = report_of(8, mesh=ml.Mesh(dp=4), shard={"*": "S[0]"}, precision=precision)
    assert report.state_bytes == [3 * LAYERS * (MATRIX + 4 * WIDTH) // 4] * 4
    # The first layer's backward pass needs no weight, and the last one's follows at once.
    assert large(report) == {"all_gather": 2 * LAYERS - 2, "reduce_scatter": LAYERS}
    gathers = (each.bytes for each in report.collectives if each.kind == "all_gather")
    assert max(gathers) == itemsize * WIDTH * WIDTH // 4
    assert report.arena_bytes[0] < (LAYERS / 4 + 2) * MATRIX


def test_fully_sharded_with_tensor_parallelism():
    shard = {"x": "S[0], R", "y": "S[0], R", "net.[04].weight": "S[1], S[0]"}
    shard |= {"net.[26].weight": "S[0], S[1]"}
    report = follow(deep(), data(5), mesh=ml.Mesh(dp=2, tp=2), shard=shard, microbatches=2)
    assert max(report.state_bytes) < 1.1 * 3 * LAYERS * MATRIX / 4


def test_the_planner_fits_the_whole_step():
    """Replicated, the parameters and moments alone would take 6 matrices."""
    model, limit = WithLoss(*deep().net[:3]), 4 * MATRIX
    report = follow(model, data(8), mesh=ml.Mesh(tp=3), memory_limit=limit)
    assert max(map(sum, zip(report.state_bytes, report.arena_bytes, strict=True))) <= limit


def test_microbatches_shrink_the_arena_and_add_no_collective():
    options = {"mesh": ml.Mesh(dp=2), "shard": BY_BATCH}
    whole, parts = (report_of(9000, 32, microbatches=count, **options) for count in (1, 3))
    assert parts.arena_bytes[0] < 0.5 * whole.arena_bytes[0]
    assert len(parts.collectives) == len(whole.collectives) == 1


def test_equal_microbatches_are_compiled_once():
    class Ops(ml.Instrument):
        def after_pass(self, step, module):
            counts[-1].append(len(list(module.walk())))

    counts = []
    for count in 2, 64:
        counts.append([])
        with ml.PassContext(instruments=[Ops()]):
            report = report_of(256, 8, microbatches=count, mesh=ml.Mesh(dp=2), shard=BY_BATCH)
        assert [each.kind for each in report.collectives] == ["all_reduce"]
    assert counts[0] and max(counts[1]) <= 1.1 * max(counts[0])


def test_recomputing_under_a_limit_keeps_every_bit(monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")
    model, (batch, _), reports, states, limit = deep(64), data(512, 64), [], [], None
    model.net.insert(3, nn.Dropout(0.2))
    for _ in range(2):
        options = {"optimizer": adamw(model), "memory_limit": limit, "target": "numpy"}
        with ml.compile_training(model, batch, **options) as trainer:
            trainer.step(*batch)
            reports.append(report := trainer.report)
            states.append(trainer.state_dict())
        limit = limit or report.state_bytes[0] + int(0.7 * report.arena_bytes[0])
    assert report.state_bytes[0] + report.arena_bytes[0] <= limit
    assert reports[0].launches < report.launches < 1.5 * reports[0].launches
    assert_same_bits(*states)


def test_a_limit_that_no_recomputation_meets_is_refused():
    model, (batch, _) = WithLoss(nn.Linear(8, 8, bias=False)), data(512, 8)
    options = {"optimizer": adamw(model), "shard": {}, "target": "numpy"}
    with pytest.raises(ml.Error, match="over the memory limit"):
        ml.compile_training(model, batch, memory_limit=3 * 4 * 8 * 8 + 64, **options)


def test_a_limit_below_the_gradients_does_not_repeat_the_backward_pass_for_each():
    class Calls(ml.Instrument):
        def after_pass(self, step, module):
            if step.name == "recompute":
                counts.append(sum(op.name == "relax.call_tir" for op in module.walk()))

    counts, model = [], WithLoss(*(nn.Linear(256, 256, bias=False) for _ in range(48)))
    (batch, _), options = data(64, 256), {"optimizer": adamw(model), "shard": {}, "target": "cpu"}
    limit = (3 * 48 + 1) * 4 * 256 * 256
    with ml.PassContext(instruments=[Calls()]), pytest.raises(ml.Error, match="over the memory"):
        ml.compile_training(model, batch, memory_limit=limit, **options)
    assert max(counts) < 5 * min(counts), counts


def test_explain_and_profile_show_the_step_and_change_nothing():
    model, (batch, _) = deep(8), data(4, 8)
    options = {"mesh": ml.Mesh(dp=2), "shard": {"*": "S[0]"}, "target": "numpy"}
    with ml.compile_training(model, batch, optimizer=adamw(model), **options) as trainer:
        explanation = trainer.explain()
        assert "reduce_scatter" in str(explanation) and not explanation.as_dict()["notes"]
        assert "update_parameter" in str(trainer.profile(*batch))
        assert_same_bits(trainer.state_dict(), model.state_dict())
