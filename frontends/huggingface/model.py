"""A language model from transformers, built without its weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import initialization
from transformers.models.auto import modeling_auto

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.quantization import DIVISOR
from meshloom.frontends.failures import reported
from meshloom.frontends.huggingface.audio import Features
from meshloom.frontends.huggingface.checkpoint.hub import read_json
from meshloom.frontends.huggingface.checkpoint.names import Match, match
from meshloom.frontends.huggingface.stand_ins import rotary
from meshloom.frontends.huggingface.survey import Survey, survey

_NARROW = {torch.float16: DType.F16, torch.bfloat16: DType.BF16}
_POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_GENERATING = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES.values(),
}


@dataclass(frozen=True)
class CausalModel:
    module: transformers.PreTrainedModel
    """On the meta device, in f32."""

    computed: dict[str, torch.Tensor]
    """The values of the buffers that no checkpoint holds."""

    stored: Match
    survey: Survey

    generation: dict[str, Any]
    """The settings of its generation config that are not the defaults."""

    precision: DType
    """The 16-bit type that the config names, or else f32."""

    @staticmethod
    def read(
        folder: Path,
        stored: Collection[str] | None,
        untied: Collection[str] = (),
        trusts_code: bool = False,
        divisors: Mapping[str, tuple[int, ...]] | None = None,
    ) -> CausalModel:
        """`stored` are the names of the checkpoint's tensors. Without one, they are the model's.

        The weights in `untied` are shared with no other layer, whatever the config says.
        `divisors` are the shapes of the checkpoint's tensors that divide a module's result.
        """
        config = read_config(folder, trusts_code)
        builder, precision = auto_class(config, trusts_code), _NARROW.get(config.dtype, DType.F32)
        with (
            reported(f"cannot build the {config.model_type} model"),
            register_module_parameter_registration_hook(_without_values),  # type: ignore[arg-type]
            initialization.no_init_weights(),
        ):
            module = builder.from_config(config, dtype=torch.float32, trust_remote_code=trusts_code)
        module.tie_weights()
        for name, shape in (divisors or {}).items():
            _add_divisor(module, name.removesuffix(f".{DIVISOR}"), shape)
        found = match(module, stored, untied)
        computed = {n: value for n, value in module.named_buffers() if n not in found.names}
        _to_meta(module.eval(), found.names)
        generation = _generation(folder, module.generation_config)
        source = _source(module, folder) if config.is_encoder_decoder else None
        surveyed = survey(module, computed, source)
        return CausalModel(module, computed, found, surveyed, generation, precision)

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """What the checkpoint must hold."""
        state, names = self.module.state_dict(), self.stored.names
        return {names[n]: tuple(state[n].shape) for n in names if n in self.survey.used}

    @property
    def max_tokens(self) -> int | None:
        """The longest sequence for which the model was made, if its config says."""
        config = self.module.config.get_text_config(decoder=True)
        trained = next(filter(None, (getattr(config, key, None) for key in _POSITIONS)), 0)
        return rotary.reach(self.module, trained) if trained > 0 else None

    @property
    def transposed(self) -> list[str]:
        """The weights of the layers that multiply by them as `[in, out]`."""
        kinds = nn.Embedding, transformers.pytorch_utils.Conv1D
        return [
            f"{path}.{name}"
            for path, layer in self.module.named_modules()
            if isinstance(layer, kinds) or getattr(layer, "is_transposed", False)
            for name, _ in layer.named_parameters(recurse=False)
            if not name.endswith("bias")
        ]


def _without_values(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    """Only parameters move to the meta device, so that the constructors still compute buffers."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def _add_divisor(model: Any, path: str, shape: tuple[int, ...]) -> None:
    """A checkpoint of the base model alone lacks its prefix."""
    modules = dict(model.named_modules())
    module = modules.get(path, modules.get(f"{model.base_model_prefix}.{path}"))
    if module is None:
        raise ModelError(f'the checkpoint scales the result of "{path}", which the model lacks')
    module.register_parameter(DIVISOR, nn.Parameter(torch.empty(shape, device="meta"), False))
    module.register_forward_hook(lambda own, _, result: result / getattr(own, DIVISOR))


def _to_meta(model: nn.Module, names: Mapping[str, str]) -> None:
    """Two layers share a parameter only if they have the same weight in `names`."""
    model.to("meta")
    made: dict[str, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        owner, _, own = name.rpartition(".")
        fresh = made.setdefault(names.get(name, name), nn.Parameter(parameter.detach(), False))
        setattr(model.get_submodule(owner), own, fresh)


def read_config(folder: Path, trusts_code: bool) -> Any:
    given = read_json(folder / "config.json")
    is_known = given.get("model_type") in transformers.CONFIG_MAPPING
    if given.get("auto_map") and not (is_known or trusts_code):
        raise ModelError(
            f'transformers has no "{given.get("model_type")}" model, and the code that comes with '
            "a checkpoint runs only if you ask; read it, and then pass "
            "--trust-remote-code, or trust_remote_code=True"
        )
    with reported(f"cannot read {folder / 'config.json'}"):
        return transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trusts_code, **plain_kernels(folder)
        )


def plain_kernels(folder: Path) -> dict[str, Any]:
    """Overrides the kernels that a config names, which transformers would download and run."""
    is_eager = read_json(folder / "config.json").get("attn_implementation") == "eager"
    return {"attn_implementation": "eager" if is_eager else None, "experts_implementation": None}


def auto_class(config: Any, trusts_code: bool) -> Any:
    """The class that builds what was saved, or the text model inside it."""
    kinds: Any = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        kinds = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSpeechSeq2Seq
    own = getattr(config, "auto_map", None) if trusts_code else None
    for kind in (kind for kind in kinds if kind.__name__ in (own or ())):
        return kind
    builder = next((kind for kind in kinds if type(config) in kind._model_mapping), None)
    saved = config.architectures or [config.model_type]
    # Checkpoints also name classes that transformers has since renamed, or never had.
    is_other = _GENERATING.isdisjoint(saved) and saved[0] in dir(transformers)
    if builder is None or (is_other and config.architectures):
        raise ModelError(f"{saved[0]} is not a causal language model, so it cannot generate text")
    return builder


def _source(model: Any, folder: Path) -> tuple[int, ...]:
    if model.main_input_name == "input_ids":
        return ()
    if model.main_input_name != "input_features":
        raise ModelError(f"an encoder that takes {model.main_input_name} is not supported")
    return Features(folder).of([0.0]).shape


def _generation(folder: Path, default: Any) -> dict[str, Any]:
    """Older checkpoints have these settings in `config.json`, and the model's config drops them."""
    kind: Any = transformers.GenerationConfig
    if (file := folder / "generation_config.json").is_file():
        read, known = kind.from_dict, {}
    else:
        file, read, known = folder / "config.json", kind.from_model_config, default.to_diff_dict()
    with reported(f"cannot read {file}"):
        return {**known, **read(read_json(file)).to_diff_dict()}
