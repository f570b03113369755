"""The rules that import ATen ops, one module for each family. Importing it fills the table."""

from meshloom.frontends.pytorch.aten import (  # noqa: F401
    activations,
    arithmetic,
    contractions,
    creation,
    gradients,
    indexing,
    logic,
    losses,
    norms,
    padding,
    pooling,
    random,
    reductions,
    sampling,
    scattering,
    shapes,
    sorting,
    strides,
)
