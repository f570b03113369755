"""A PyTorch MLP on two workers, in bf16, from the placement of one weight."""

import torch

import meshloom as ml

model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
x = torch.randn(8, 64)

with ml.compile(model, (x,), mesh=ml.Mesh(tp=2), shard={"0.weight": "S[0]"}, precision="bf16") as p:
    torch.testing.assert_close(p(x), model(x), atol=0.02, rtol=0)
    print(p.report.placements["2.weight"])  # S[1]
    print([c.kind for c in p.report.collectives])  # ['all_reduce']
