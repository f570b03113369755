"""The optimisation levels. They are apart from the passes, so that naming one imports none."""

MAX_LEVEL = 3

LEVELS = {
    "to-mixed-precision": 0,
    "canonicalize": 1,
    "fold-constants": 1,
    "cse": 1,
    "dce": 1,
    "lift-weight-transforms": 1,
    "alias-views": 1,
    "plan-memory": 1,
    "group-matmuls": 1,
    "recompute": 1,
    "fuse-kernels": 2,
    "choose-layouts": 2,
    "compact-buffers": 2,
    "merge-collectives": 3,
    "join-updates": 3,
    "join-launches": 3,
    "chain-launches": 3,
}
"""The lowest level at which each optional pass runs. Meshloom's other passes always run."""
