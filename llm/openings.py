"""The tokens with which an encoder-decoder's answer opens, by its generation config."""

from collections.abc import Mapping
from typing import Any

from meshloom.core.errors import ModelError

DETECTED = -1
"""Stands second in an opening, for the language that the model finds most likely."""


def opening(config: Mapping[str, Any]) -> list[int]:
    start = config.get("decoder_start_token_id", config.get("bos_token_id"))
    if type(start) is not int:
        raise ModelError("the model's generation config has no decoder_start_token_id")
    if config.get("return_timestamps"):
        raise ModelError("the model's generation config has return_timestamps: not supported")
    if "no_timestamps_token_id" not in config:
        return [start]
    language, task = config.get("language"), config.get("task")
    forced = dict(config.get("forced_decoder_ids") or ()) if language is task is None else {}
    tokens = [start, *(forced[place] for place in sorted(forced))]
    if language is not None:
        tokens.append(_language(config.get("lang_to_id", {}), language))
    elif "lang_to_id" in config and tokens[1:2] in ([], [None]):
        tokens[1:2] = [DETECTED]
    if (language or task) and "task_to_id" in config:
        tokens.append(config["task_to_id"][task or "transcribe"])
    tokens += [config["no_timestamps_token_id"]] * (tokens[-1] != config["no_timestamps_token_id"])
    return [token for token in tokens if token is not None]


def _language(ids: Mapping[str, int], name: str) -> int:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(name := name.lower(), name)
    if (found := ids.get(name, ids.get(f"<|{code}|>"))) is None:
        raise ModelError(f'the model\'s generation config has the unknown language "{name}"')
    return found
