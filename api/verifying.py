"""`verify`: comparing a compiled program with the model that it came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.driver.graph_compilation import GraphCompilation
from meshloom.driver.importing import Dynamic, import_model
from meshloom.driver.options import CompileOptions, Progress, Shard, silent
from meshloom.driver.reference.calls import flat_calls
from meshloom.frontends.formats import is_model_file
from meshloom.inspection.verify.verdict import Verdict
from meshloom.inspection.verify.verification import Verification
from meshloom.llm.verification import verify_language_model
from meshloom.runtime.session.options import SessionChoice


def _names_language_model(model: object) -> bool:
    if not isinstance(model, str | PathLike):
        return False
    return not is_model_file(Path(model))


def verify(
    model: Any,
    inputs: Any = None,
    *,
    mesh: Mesh | None = None,
    shard: Shard | None = None,
    precision: Precision | str | None = None,
    dynamic: Dynamic | None = None,
    target: TargetName | None = None,
    session: SessionChoice = None,
    weights: Any = None,
    progress: Progress | None = None,
    tune: bool = False,
    memory_limit: int | str | None = None,
    stages: Mapping[str, int] | None = None,
    microbatches: int | None = None,
    tolerance: float | None = None,
    calls: Sequence[Any] | None = None,
    reference: Any = None,
    seed: int = 0,
    logits: bool = False,
    max_kl: float | None = None,
    devices: Sequence[int] | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    revision: str | None = None,
    adapter: str | PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Verdict:
    """Compares what `compile` would make of these arguments with the model in its own framework.

    model: also a Hugging Face name or folder, whose `inputs` are a text or token ids.
    tolerance: the relative error that a result may have. The default follows the precision.
    calls: the inputs of each call to make, in order. The default is `inputs` twice, and then
        at other dynamic sizes.
    reference: another model to compare with, such as one without hand-written kernels.
    seed: for inputs that are not given, and for the weights of IR.
    logits: judge the first result's predictions too, as those of one named "logits" always are.
    max_kl: the mean KL divergence that logits may have. The default follows the precision.
    revision, adapter, trust_remote_code: for a language model, as in `compile_generator`.
    """
    options = CompileOptions.from_keywords(locals())
    verification = Verification(tolerance, seed, max_kl, logits)
    added = None if adapter is None else fspath(adapter)
    checkpoint: dict[str, Any] = {"revision": revision, "adapter": added}
    checkpoint["trust_remote_code"] = trust_remote_code
    if _names_language_model(model):
        others = {"dynamic": dynamic, "weights": weights, "microbatches": microbatches}
        for name, value in (others | {"calls": calls, "reference": reference}).items():
            if value is not None:
                raise ModelError(f"{name}: a language model given by its name takes none")
        return verify_language_model(
            verification, str(model), inputs, options, progress or silent, **checkpoint
        )
    for name in (name for name, value in checkpoint.items() if value):
        raise ModelError(f"{name}: only a language model that is given by its name takes it")
    compilation = GraphCompilation(
        model, options, progress, inputs=inputs, dynamic=dynamic, weights=weights
    )
    imported = compilation.imported
    other = None if reference is None else import_model(reference, inputs, dynamic)
    given = None if calls is None else flat_calls(imported, calls, "calls")
    examples = partial(verification.examples, imported)
    return verification.of_graph(
        compilation, lambda real: given or [examples(real)], other, resizes=not given
    )
