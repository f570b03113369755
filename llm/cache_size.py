"""How many tokens of KV cache the memory at hand has room for."""

import math
from collections import Counter

from meshloom.core.dtypes import DType
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.driver.options import CompileOptions
from meshloom.llm.pretrained import Pretrained
from meshloom.runtime.session.capacity import capacity
from meshloom.runtime.targets import devices

_SHARE = 0.5
"""Of what the weights leave. The rest is for activations, and for other programs."""


def tokens_at_hand(model: Pretrained, options: CompileOptions, context: int, slots: int) -> int:
    """On the fullest device, beside what each of `slots` sequences holds outside the pages.

    It goes by the devices' whole memory, so that the same command finds its compilation again.
    """
    outline, mesh = model.outline, options.mesh or Mesh()
    precision = Precision.of(options.precision)
    itemsize = (precision.dtype or model.dtype).itemsize
    weights = model.nbytes(1 if precision.weights else itemsize) / mesh.size
    per_token, per_slot = 0.0, outline.state_elements * DType.F32.itemsize / mesh.stage_count

    def token_bytes(heads: int, width: int) -> float:
        return math.ceil(heads / mesh.of_stage.size) * width * itemsize / mesh.stage_count

    for heads, width, window in outline.sequences:
        if (held := outline.form.capacity(window, context)) < context:
            per_slot += token_bytes(heads, width) * held
        else:
            per_token += token_bytes(heads, width)
    for heads, length, width in outline.crossed:
        per_slot += token_bytes(heads, width) * (length if outline.form.source else context)
    spare = (_worker_memory(options, mesh) - weights) * _SHARE - slots * per_slot
    return max(int(spare / per_token), 0) if per_token else slots * context


def _worker_memory(options: CompileOptions, mesh: Mesh) -> int:
    devices.require(target := devices.parse_target(options.target))
    sharing = Counter(devices.place_workers(mesh, target, options.session_options).values())
    limits = [] if options.memory_limit is None else [parse_limit(options.memory_limit)]
    return min([*limits, *(capacity(gpu) // workers for gpu, workers in sharing.items())])
