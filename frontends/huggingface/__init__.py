"""The Hugging Face frontend: causal language models to relax, through the PyTorch frontend.

Names are imported on first use, so that a cached or saved model needs no exporter.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from meshloom.core.errors import ModelError

if find_spec("transformers") is None:
    raise ModelError("Hugging Face models need transformers: pip install 'meshloom[hf]'")

from meshloom.frontends.huggingface.checkpoint.hub import locate, locate_config
from meshloom.frontends.huggingface.preloading import preload
from meshloom.frontends.huggingface.text import Tokenizer

if TYPE_CHECKING:
    from meshloom.frontends.huggingface.audio import Features
    from meshloom.frontends.huggingface.decoder import import_decoder
    from meshloom.frontends.huggingface.model import CausalModel
    from meshloom.frontends.huggingface.plan import default_plan

__all__ = [
    "CausalModel",
    "Features",
    "Tokenizer",
    "default_plan",
    "import_decoder",
    "locate",
    "locate_config",
]

_LAZY = {
    "CausalModel": "model",
    "Features": "audio",
    "default_plan": "plan",
    "import_decoder": "decoder",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    preload()
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
