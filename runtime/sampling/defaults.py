"""A server's own sampling defaults, which take the place of the checkpoint's."""

from __future__ import annotations

from typing import Any, Mapping

from ..errors import RequestError
from .params import SamplingParams

NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
GENERATION_KEYS = (*NEUTRAL_SAMPLING, "do_sample", "max_new_tokens", "eos_token_id")
"""Those of a generation_config.json that a server can take."""


def sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The values that `config` has for GENERATION_KEYS, checked. `do_sample` becomes a temperature."""
    values = {key: config[key] for key in GENERATION_KEYS if config.get(key) is not None}
    if values.pop("do_sample", None) is False:
        values["temperature"] = 0.0
    sampling = {key: value for key, value in values.items() if key in NEUTRAL_SAMPLING}
    SamplingParams(max_tokens=values.get("max_new_tokens"), **sampling)
    if not isinstance(values.get("eos_token_id", []), list):
        values["eos_token_id"] = [values["eos_token_id"]]
    if not all(isinstance(token, int) for token in values.get("eos_token_id", ())):
        raise RequestError("eos_token_id must be a token id, or a list of them.", "eos_token_id")
    return values
