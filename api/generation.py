"""`compile_generator`."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Literal

from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.driver.options import CompileOptions, Progress, silent
from meshloom.llm.generator import Generator
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.saved_model import open_model
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.session.options import SessionChoice


def compile_generator(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    adapter: str | PathLike[str] | None = None,
    trust_remote_code: bool = False,
    context: int | None = None,
    slots: int | None = None,
    cache_tokens: int | None = None,
    sampling: bool | None = None,
    scoring: bool = False,
    mesh: Mesh | None = None,
    shard: Literal["auto"] | None = None,
    precision: Precision | str | None = None,
    target: TargetName | None = None,
    session: SessionChoice = None,
    memory_limit: int | str | None = None,
    stages: Mapping[str, int] | None = None,
    tune: bool = False,
    progress: Progress | None = None,
    threads: int | None = None,
) -> Generator:
    """Compiles a language model with a KV cache, and loads it on the workers.

    model: a name on the Hugging Face Hub, a local folder, or a saved program.
    revision: a branch, tag or commit on the Hub.
    adapter: the name or folder of a LoRA adapter, which is merged into the weights.
    trust_remote_code: runs the Python code that comes with the checkpoint, with your rights.
    context: the tokens that a slot holds. The default is 4096, up to the model's limit.
    slots: how many sequences the cache holds at a time. The default is 1.
    cache_tokens: the tokens of the KV cache, which the slots share. The default fills them all.
    sampling: with False, a step draws no noise, and `stream` is only greedy.
    scoring: a step gives the logits of all its tokens, which makes `logprobs` fast.
    shard: "auto" has the compiler choose. The default is transformers' plan, if it has one.

    The rest are as in `compile`. A saved program has its own settings, and refuses others.
    """
    if not isinstance(model, str | PathLike):
        raise ModelError(
            f"expected a model's name or folder, not a {type(model).__name__}; "
            "write a model and its tokenizer to a folder with save_pretrained"
        )
    options = CompileOptions.from_keywords(locals())
    added = None if adapter is None else fspath(adapter)
    opened = open_model(fspath(model), progress or silent, revision, added, trust_remote_code)
    sampling = isinstance(opened, LanguageModel) if sampling is None else sampling
    step = StepOptions(context, slots, sampling, scoring, cache_tokens)
    return opened.compile(opened.as_usual(step), options)
