"""The default placement of a causal model's weights, from transformers' tensor-parallel plan."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from meshloom.core.mesh import Mesh
from meshloom.frontends.huggingface.model import CausalModel
from meshloom.frontends.huggingface.stand_ins.experts import is_experts
from meshloom.frontends.huggingface.stand_ins.own_experts import takes_copies
from meshloom.frontends.tensor_parallel import parallel_axis

# The dimension of a linear layer's weight that a style cuts, by the first word of its name.
_DIMENSIONS = {"colwise": 0, "rowwise": 1}


def default_plan(model: CausalModel, mesh: Mesh, automatic: bool = False) -> dict[str, str]:
    """Shards attention, MLP, experts and vocabulary. Biases and the cache follow by propagation.

    The compiler chooses instead if that is asked for, or if transformers has no plan.
    """
    if (axis := parallel_axis(mesh)) is None:
        return {}
    module: Any = model.module
    if automatic or not module.config.get_text_config().base_model_tp_plan:
        # A step's results, which are whole, are the next one's inputs.
        return {"*": "auto", "tokens": "R", "positions": "R"}
    vocabulary = module.get_input_embeddings(), module.get_output_embeddings()
    dimensions, head_widths = {}, {each.width for each in model.survey.sequences.values()}
    for path, layer in module.named_modules():
        styles = (style for glob, style in module.tp_plan.items() if fnmatchcase(path, glob))
        dimension = _DIMENSIONS.get(next(styles, "").partition("_")[0])
        if layer in vocabulary:
            dimensions[f"{path}.weight"] = 0
        elif isinstance(layer, nn.Linear) and dimension is not None:
            # A single head cannot be cut, so every worker computes it.
            if layer.weight.shape[dimension] in head_widths:
                continue
            dimensions[f"{path}.weight"] = dimension
        elif is_experts(layer):
            # Each worker has a part of every expert, so the routing cannot leave one idle.
            up, widths = "gate_up_proj" if layer.has_gate else "up_proj", (1, 2)
            pairs = zip(
                (up, "down_proj"), widths[::-1] if layer.is_transposed else widths, strict=True
            )
            dimensions |= {f"{path}.{name}": dimension for name, dimension in pairs}
        elif takes_copies(layer):
            dimensions |= {f"{path}.gate_up_proj": 2, f"{path}.down_proj": 1}
    return {
        model.stored.names[name]: ", ".join(
            f"S[{dimension}]" if each == axis else "R" for each in mesh.of_stage.axes
        )
        for name, dimension in dimensions.items()
        if name in model.survey.used
    }
