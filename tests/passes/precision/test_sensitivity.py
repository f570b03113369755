"""Which weights quantisation spares, and that the report says so."""

import pytest
import torch
from torch import nn

import meshloom as ml
from meshloom.core.executable import reads

IDS = torch.arange(6)


def language_model(outlier):
    torch.manual_seed(0)
    table, inner, last = nn.Embedding(96, 64), nn.LayerNorm(64), nn.LayerNorm(64)
    model = nn.Sequential(table, inner, nn.Linear(64, 64), last, nn.Linear(64, 96, bias=False))
    model.requires_grad_(False)
    inner.weight[3] = 50
    last.weight[5] = outlier
    return model.eval()


def held(model, format):
    precision = ml.Precision("f32", weights=format)
    with ml.compile(model, (IDS,), target="numpy", precision=precision) as program:
        recipes = (w.recipe for w in program.session.executable.weights)
        found = [r for recipe in recipes for r in reads(recipe) if r.quantized]
        return {r.quantized.source: r.quantized.format for r in found}, program.report


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_an_output_layer_behind_outliers_stays_floats(format):
    formats, report = held(language_model(outlier=15), format)
    assert formats == {"0.weight": format, "2.weight": format}
    assert list(report.left_as_floats) == ["4.weight"]
    assert "outlier" in report.left_as_floats["4.weight"]


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_any_other_output_layer_is_int8(format):
    formats, report = held(language_model(outlier=2), format)
    assert formats == {"0.weight": format, "2.weight": format, "4.weight": "int8"}
    assert report.left_as_floats == {}
