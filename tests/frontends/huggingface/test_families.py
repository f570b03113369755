"""The common Hugging Face families go into `compile` unchanged, and the compiler divides them."""

import families
import pytest
import torch
from torch import nn
from transformers import Cache

import meshloom as ml

TEXT = {0: "batch", 1: "seq"}
DYNAMIC = {
    "mixtral": {"input_ids": TEXT, "attention_mask": TEXT},
    "bert": {"input_ids": TEXT, "attention_mask": TEXT},
}


def assert_same(program, model, inputs):
    with torch.no_grad():
        ours, theirs = program(*inputs), model(*inputs)
    assert type(ours) is type(theirs)
    theirs = {name: value for name, value in theirs.items() if not isinstance(value, Cache)}
    torch.testing.assert_close(dict(ours), theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_two_workers_give_transformers_results_and_hold_half_the_weights(family):
    model, inputs, dynamic = families.build(family), families.inputs(family), DYNAMIC.get(family)
    options = {"mesh": ml.Mesh(tp=2), "shard": "auto", "dynamic": dynamic, "target": "cpu"}
    with ml.compile(model, inputs, **options) as program:
        for sizes in [(2, 7), (1, 1), (1, 2), (3, 11)] if dynamic else [(2, 7)]:
            assert_same(program, model, families.inputs(family, *sizes, seed=2))
    assert max(program.report.weight_bytes) < 0.56 * 4 * model.num_parameters()
    experts = [where for name, where in program.report.placements.items() if ".experts." in name]
    assert [where[0] for where in experts] == ["S"] * 2 * (family == "mixtral")
    assert model.config.to_dict() == families.build(family).config.to_dict()
    assert not any("forward" in vars(each) or each._forward_hooks for each in model.modules())


class Continuing(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = families.build("llama")

    def forward(self, tokens):
        cache = self.model(tokens[:, :-1]).past_key_values
        return self.model(tokens[:, -1:], past_key_values=cache)


def test_a_model_may_read_the_cache_that_it_does_not_return():
    model, inputs = Continuing(), families.inputs("llama")[:1]
    with ml.compile(model, inputs, target="cpu") as program:
        assert_same(program, model, inputs)
