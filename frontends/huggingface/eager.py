"""Running a language model in transformers, as the reference for its compiled step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from meshloom.frontends.huggingface.checkpoint.hub import Files
from meshloom.frontends.huggingface.model import auto_class, plain_kernels, read_config


@dataclass(frozen=True)
class Transformers:
    """Each call's logits are those after the first `ends[call]` of the `tokens`.

    The model is loaded by transformers itself, in f32, and sees them all at once, with no cache.
    An encoder-decoder's tokens are those of its answer to `source`.
    """

    files: Files
    tokens: Sequence[int]
    ends: Sequence[int]
    source: Any = None

    name = "transformers"

    def results(
        self, weights: Mapping[str, Any], calls: Sequence[Sequence[Any]]
    ) -> list[list[Any]]:
        bars: Any = transformers.logging
        was_shown = bars.is_progress_bar_enabled()
        bars.disable_progress_bar()
        try:
            folder, trusts = self.files.folder, self.files.trusts_code
            builder = auto_class(read_config(folder, trusts), trusts)
            model = builder.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=trusts, **plain_kernels(folder)
            )
            # With PEFT installed, an adapter in the model's own folder is loaded already.
            if self.files.adapter and not getattr(model, "peft_config", None):
                model.load_adapter(str(self.files.adapter.parent))
        finally:
            if was_shown:
                bars.enable_progress_bar()
        # By this switch, compressed-tensors leaves the activations as floats, as the step does.
        for layer in (each for each in model.modules() if hasattr(each, "quantization_scheme")):
            layer.quantization_enabled = False
        inputs = {"input_ids": torch.tensor([self.tokens])}
        if self.source is not None:
            given = torch.tensor(self.source)[None]
            inputs = {model.main_input_name: given, "decoder_input_ids": inputs["input_ids"]}
        with torch.no_grad():
            logits = model.eval()(**inputs, use_cache=False).logits
        return [[logits[:, end - 1].clone()] for end in self.ends]
