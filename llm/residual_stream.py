"""On a GPU, a bf16 model keeps its residual stream and its norms' gains in bf16.

Those are the types in which transformers runs it. Mixed precision would hold them in f32, and a
GEMV would then pass them through shared memory, to match the layout of its 16-bit weights.
"""

from xdsl.dialects.builtin import ModuleOp

from meshloom.core.dtypes import DType
from meshloom.dialects.relax.function import entry_function, role_of
from meshloom.dialects.relax.marks import mark
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import kernel_name
from meshloom.driver.options import CodeOptions
from meshloom.frontends.huggingface import CausalModel


def narrow_residual_stream(module: ModuleOp, model: CausalModel, code: CodeOptions) -> None:
    """It leaves alone a recurrent model, and one whose precision the user has given rules for."""
    is_bf16 = model.precision is code.precision.dtype is DType.BF16
    is_plain = not (model.survey.states or code.precision.overrides)
    if not (code.target.generator == "triton" and is_bf16 and is_plain):
        return
    hidden = model.module.config.get_text_config(decoder=True).hidden_size
    for op in entry_function(module).body.block.ops:
        if not isinstance(op, TensorOp) or (stream := spec_of(op.result)).shape[2:] != (hidden,):
            continue
        others = [value for value in op.inputs if spec_of(value) != stream]
        are_gains = all(role_of(v) == "weight" and spec_of(v).shape == (hidden,) for v in others)
        is_residual = kernel_name(op) == "add" and not others
        is_scaled = kernel_name(op) in ("multiply", "rms_norm") and others and are_gains
        if stream.dtype is DType.F32 and (is_residual or is_scaled):
            mark(op, "always")
