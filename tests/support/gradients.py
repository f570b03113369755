"""Compiled gradients against autograd's, and against differences of a reference."""

import numpy as np
import torch
from torch import nn

import meshloom as ml
from meshloom.driver.gradients import backward_model
from meshloom.frontends.ir import import_ir
from meshloom.frontends.pytorch import import_torch


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *x):
        results = self.function(*x)
        return list(results) if isinstance(results, list | tuple) else [results]


def leaf(*shape, values=None, dtype=torch.float64):
    made = torch.randn(shape, dtype=dtype) if values is None else torch.tensor(values, dtype=dtype)
    return made.requires_grad_()


def compile_gradients(model, inputs, dynamic=None, **options):
    """A program for the gradients of all that needs one, its arguments, and the names of its
    results with autograd's values.
    """
    model = model if isinstance(model, nn.Module) else Function(model)
    imported = import_torch(model, inputs, dynamic, training=True)
    results = torch.utils._pytree.tree_leaves(model(*inputs))
    cotangents = {n: torch.randn_like(y) for n, y in enumerate(results) if y.requires_grad}
    named = {**dict(zip(imported.convention.inputs, inputs, strict=False))}
    named |= {imported.aliases.get(name, name): p for name, p in model.named_parameters()}
    named = {name: x for name, x in named.items() if x.requires_grad}
    outputs = [results[n] for n in cotangents]
    found = torch.autograd.grad(
        outputs, list(named.values()), list(cotangents.values()), allow_unused=True
    )
    given = [*(x.detach() for x in inputs), torch.tensor(0)]
    backward, names = backward_model(imported, given, cotangents, list(named))
    wanted = dict(zip(named, found, strict=True))
    assert not any(g.any() for name, g in wanted.items() if g is not None and name not in names)
    program = ml.compile(backward, **{"target": "cpu"} | options)
    return program, [*given, *cotangents.values()], {name: wanted[name] for name in names}


def check_gradients(model, *inputs, tolerance=1e-10, **options):
    """Gives the program's report."""
    program, arguments, wanted = compile_gradients(model, inputs, **options)
    with program:
        results = program(*arguments)
    results = results if isinstance(results, tuple) else [results]
    for (name, theirs), ours in zip(wanted.items(), results, strict=True):
        theirs = torch.zeros_like(ours) if theirs is None else theirs
        scale = max([1, *theirs[theirs.isfinite()].abs().tolist()])
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda text, name=name: f"the gradient of {name}: {text}",
        )
    return program.report


def module_gradients(module, inputs, cotangents, wrt, weights=None, **options):
    """Those of a relax module's results, by the names of its arguments."""
    imported = import_ir(module, None)
    backward, names = backward_model(imported, inputs, dict(enumerate(cotangents)), wrt)
    with ml.compile(backward, weights=weights, **{"target": "cpu"} | options) as program:
        results = program(*inputs, *cotangents)
    return dict(zip(names, results if isinstance(results, tuple) else [results], strict=True))


def assert_slope(gradients, reference, values, cotangents, seed, tolerance=1e-3):
    """Along a random direction, the gradients agree with a central difference of `reference`,
    which takes arrays by name, and computes in f64.
    """
    random, step = np.random.default_rng(seed), 1e-6
    directions = {name: random.standard_normal(np.shape(x)) for name, x in values.items()}

    def loss(distance):
        moved = {name: x + distance * directions[name] for name, x in values.items()}
        return sum((y * g).sum() for y, g in zip(reference(moved), cotangents, strict=True))

    terms = np.concatenate([np.ravel(g * directions[name]) for name, g in gradients.items()])
    slope = (loss(step) - loss(-step)) / (2 * step)
    assert abs(terms.sum() - slope) <= tolerance * (np.linalg.norm(terms) + 0.1)
