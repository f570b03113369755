"""A mixture of experts multiplies each token by its own experts, for any routing."""

import pytest
import torch
from targets import TRITON

import meshloom as ml
from meshloom.frontends.huggingface.stand_ins.experts import routed

EXPERTS, CHOSEN, WIDTH = 6, 2, 32


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(EXPERTS, 48, WIDTH) / 6)
        self.down = torch.nn.Parameter(torch.randn(EXPERTS, WIDTH, 48) / 6)

    def forward(self, x, chosen):
        return routed(routed(x[:, None], self.up.mT, chosen).relu(), self.down.mT, chosen)


def routings(tokens):
    yield torch.rand(tokens, EXPERTS).topk(CHOSEN).indices
    yield torch.tensor([[EXPERTS - 1, 0]]).repeat(tokens, 1)


@pytest.mark.parametrize("target", ["cpu", "numpy", *TRITON])
@pytest.mark.slow_on_mock
def test_no_token_is_dropped(target):
    torch.manual_seed(0)
    model, x = Experts().eval(), torch.randn(131, WIDTH)
    dynamic = {"x": {0: "tokens"}, "chosen": {0: "tokens"}}
    with ml.compile(model, (x, next(routings(131))), target=target, dynamic=dynamic) as program:
        for tokens in (2, 4, 131) if target == "cpu" else (131,):
            for chosen in routings(tokens):
                with torch.no_grad():
                    wanted = model(x[:tokens], chosen)
                    torch.testing.assert_close(program(x[:tokens], chosen), wanted)


def test_work_follows_the_experts_that_are_chosen():
    model, x = Experts().eval(), torch.randn(4096, WIDTH)
    with ml.compile(model, (x, chosen := next(routings(4096))), target="cpu") as program:
        flops = sum(step.operations for step in program.profile(x, chosen).steps)
    assert 1 <= flops / (2 * 4096 * CHOSEN * 2 * 48 * WIDTH) < 1.1


@pytest.mark.parametrize("placement", ["S[0]", "S[1]"], ids=["by expert", "within experts"])
def test_sharded(placement):
    model, x = Experts().eval(), torch.randn(70, WIDTH)
    chosen, shard = next(routings(70)), {"up": placement}
    with ml.compile(model, (x, chosen), mesh=ml.Mesh(tp=2), shard=shard, target="cpu") as program:
        assert program.report.placements["up"] == placement
        with torch.no_grad():
            torch.testing.assert_close(program(x, chosen), model(x, chosen))


def test_an_expert_that_does_not_exist_is_refused():
    model, x = Experts().eval(), torch.randn(70, WIDTH)
    with ml.compile(model, (x, chosen := next(routings(70))), target="cpu") as program:
        chosen[-1, 0] = EXPERTS
        with pytest.raises(ml.Error, match="6"):
            program(x, chosen)
