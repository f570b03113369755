"""Importing a Hugging Face causal language model from its config alone, to explain it."""

from dataclasses import replace
from pathlib import Path

from meshloom.core.errors import ModelError
from meshloom.driver.options import CodeOptions, CompileOptions, Progress
from meshloom.frontends import huggingface
from meshloom.frontends.huggingface.checkpoint.hub import read_json
from meshloom.frontends.imported import Imported
from meshloom.llm.language_model import SAVED_CONTEXT, LanguageModel, check_context
from meshloom.llm.placements import place_step
from meshloom.llm.residual_stream import narrow_residual_stream
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.weights.schemes.decoding import scheme_of


def import_config(
    name: str,
    context: int | None,
    options: CompileOptions,
    progress: Progress,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[Imported, CodeOptions]:
    """The step that `generate` would run. The precision defaults to the one in the config."""
    code = options.code()
    progress("importing", 0, 1)
    folder = huggingface.locate_config(name, progress, revision, trust_remote_code)
    if scheme_of(read_json(folder / "config.json")):
        return _import_quantized(folder, context, options, progress, trust_remote_code)
    model = huggingface.CausalModel.read(folder, None, trusts_code=trust_remote_code)
    context = context or min(SAVED_CONTEXT, model.max_tokens or SAVED_CONTEXT)
    check_context(context, model.max_tokens)
    dtype = code.precision.dtype or model.precision
    precision = code.precision.changed(dtype=dtype)
    decoder = huggingface.import_decoder(model, context, dtype)
    progress("importing", 1, 1)
    placed = place_step(model, decoder, options, context)
    code = replace(code, precision=precision)
    narrow_residual_stream(placed.module, model, code)
    return placed, code


def _import_quantized(
    folder: Path, context: int | None, options: CompileOptions, progress: Progress, trusts: bool
) -> tuple[Imported, CodeOptions]:
    """The config does not say which layers are packed, or how. Nothing more is downloaded."""
    if not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise ModelError(
            "the model is quantised, and only its checkpoint tells its size; "
            "download it first, as with `hf download`"
        )
    model = LanguageModel(str(folder), progress, trust_remote_code=trusts)
    compilation = model.compilation(StepOptions(context), options)
    return compilation.imported, compilation.decided()
