"""The Hugging Face frontend: causal language models to relax, through the PyTorch frontend."""

from importlib.util import find_spec

from meshloom.core.errors import ModelError

if find_spec("transformers") is None:
    raise ModelError("Hugging Face models need transformers: pip install 'meshloom[hf]'")

from meshloom.frontends.huggingface.decoder import import_decoder
from meshloom.frontends.huggingface.hub import locate
from meshloom.frontends.huggingface.model import CausalModel
from meshloom.frontends.huggingface.plan import default_plan
from meshloom.frontends.huggingface.text import Tokenizer

__all__ = ["CausalModel", "Tokenizer", "default_plan", "import_decoder", "locate"]
