"""The arithmetic that a program's loops really do, counted from its scheduled kernels."""

import math

from meshloom.core.sizes import evaluate, leaves
from meshloom.core.targets import Target
from meshloom.dialects.relax.function import entry_function
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Block, statements
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.driver.pass_manager.runner import run_passes
from meshloom.passes.analysis.cost import arithmetic


def scheduled_operations(module, target, length=1024):
    """With each symbol at `length`. Every tile counts as the first, and no key as hidden."""

    def value(size):
        return evaluate(size, {n: length * (n.leaf.kind == "symbol") for n in leaves(size)})

    passes = pipeline(Target.named(target))
    run_passes(passes[: [each.name for each in passes].index("schedule-kernels") + 1], module)
    kernels, count = Kernels(module), 0
    calls = (op for op in entry_function(module).body.block.ops if isinstance(op, CallTIROp))
    for launch in (loop for call in calls for loop in kernels.of(call).body):
        if all(value(low) <= value(high) for low, high in launch.grid.conditions):
            for block, around in statements((launch,)):
                if isinstance(block, Block):
                    loops = (a for a in around + block.axes if ".count" not in str(a.var))
                    each = arithmetic(block.value) + bool(block.reduce)
                    count += each * math.prod(max(value(axis.extent), 0) for axis in loops)
    return count
