"""The rules that judge the value of one of vLLM's flags. A rule refuses a value by raising `Refused`."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any, Callable

from ...runtime.options import MAX_IMAGES, MAX_SPECULATIVE_TOKENS

_PROMPT_LOOKUP = ("ngram", "ngram_gpu", "[ngram]")
# Words by which vLLM knows a model for a head that needs the main model's hidden states.
_DRAFT_HEADS = ("eagle", "medusa", "mtp", "speculator", "accelerator", "dflash")
_DRAFT_EXPORT_KEYS = ("revision", "quantization")
_INEXACT_SPECULATION = ("synthetic", "fly")
_INEXACT_ATTENTION = ("use_non_causal", "use_prefill_query_quantization")


class Refused(Exception):
    """Its message is the reason, in whole sentences."""


@dataclass(frozen=True)
class Verdict:
    settings: dict[str, Any] = field(default_factory=dict)
    """Those of our own that do what the flag asks for."""
    note: str = ""
    """What the log says after the flag's name."""
    level: int = logging.INFO


Rule = Callable[[Any], Verdict]

_NOT_NEEDED = Verdict(note="is not needed with this value.")


def _ignored(reason: str, level: int = logging.INFO) -> Verdict:
    return Verdict(note=f"has no effect. {reason}", level=level)


def accepted(reason: str) -> Rule:
    return lambda _: _ignored(reason)


def warned(reason: str) -> Rule:
    return lambda value: _ignored(reason, logging.WARNING) if value else _NOT_NEEDED


def refused(reason: str) -> Rule:
    """A switch that is off asks for nothing, and nor does an empty object."""
    return _accepted_if(lambda value: not value, reason)


def only(values: str, reason: str) -> Rule:
    harmless = values.split()
    return _accepted_if(lambda value: value in harmless or value == harmless, reason)


def at_most(limit: int, reason: str) -> Rule:
    return _accepted_if(lambda value: value in map(str, range(limit + 1)), reason, _ignored(reason))


def _accepted_if(is_harmless: Callable[[Any], bool], reason: str, verdict: Verdict = _NOT_NEEDED) -> Rule:
    def rule(value: Any) -> Verdict:
        if not is_harmless(value):
            raise Refused(reason)
        return verdict

    return rule


def renamed(setting: str) -> Rule:
    return lambda value: Verdict({setting: value})


def request_log(is_on: bool) -> Verdict:
    return Verdict({"disable_log_requests": not is_on})


def log_format(config: dict[str, Any]) -> Verdict:
    shortfalls = [f"Its {key} has no effect." for key in config if key != "formatter"]
    return _in_part({"log_format": config.get("formatter")}, shortfalls)


def conversion(kind: str) -> Verdict:
    if kind == "embed":
        return Verdict({"task": "embed"})
    return only("auto none", "A model does what its checkpoint says, and none classifies.")(kind)


def media_limits(limits: dict[str, Any]) -> Verdict:
    counts = {
        kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in limits.items()
    }
    images = counts.pop("image", None)
    shortfalls = [f"A request with {kind} is refused." for kind, count in counts.items() if count]
    if isinstance(images, int) and images > MAX_IMAGES:
        images = MAX_IMAGES
        shortfalls.append(f"A request can have {MAX_IMAGES} images at most.")
    return _in_part({"max_images": images}, shortfalls)


def media_reading(by_kind: dict[str, Any]) -> Verdict:
    if by_kind.get("image"):
        raise Refused("How images are read cannot be changed.")
    return _ignored("A request with video or audio is refused.", logging.WARNING)


def attention(config: dict[str, Any]) -> Verdict:
    if asked := [key for key in _INEXACT_ATTENTION if config.get(key)]:
        raise Refused(f"enginebox lacks {' and '.join(asked)}.")
    return _ignored("enginebox has its own attention kernels.")


def reasoning_and_grammars(config: dict[str, Any]) -> Verdict:
    if asked := [
        key for key, value in config.items() if value and key not in ("backend", "reasoning_parser")
    ]:
        raise Refused(f"enginebox lacks {' and '.join(asked)}.")
    if config.get("reasoning_parser"):
        return Verdict({"reasoning_parser": config["reasoning_parser"]})
    return _ignored("llguidance enforces every grammar.")


def speculation(config: dict[str, Any]) -> Verdict:
    if config.get("rejection_sample_method") in _INEXACT_SPECULATION:
        raise Refused("A guessed token is kept only if the model would have drawn it.")
    model, tokens = config.get("model"), config.get("num_speculative_tokens")
    method = config.get("method") or _method_for(model)
    if method not in (*_PROMPT_LOOKUP, "draft_model"):
        return _ignored(
            f"enginebox cannot speculate with {method or 'no method'}, so decoding may be slower. It has the "
            "methods draft_model and ngram.",
            logging.WARNING,
        )
    if not isinstance(tokens, int) or tokens < 1:
        raise Refused(f"{method} needs num_speculative_tokens, a whole number above 0.")
    settings: dict[str, Any] = {"speculative_tokens": min(tokens, MAX_SPECULATIVE_TOKENS)}
    is_cut = tokens > MAX_SPECULATIVE_TOKENS
    shortfalls = [f"A step guesses {MAX_SPECULATIVE_TOKENS} tokens at most."] if is_cut else []
    if method == "draft_model":
        if not (model and isinstance(model, str)):
            raise Refused("draft_model needs a model: a hub name, a checkpoint folder or a bundle.")
        settings["speculative_model"] = model
        shortfalls += [
            f"Its {key} has no effect: pass that to `enginebox export`, and name the bundle as the model."
            for key in _DRAFT_EXPORT_KEYS
            if config.get(key)
        ]
    return _in_part(settings, shortfalls)


def _method_for(model: Any) -> str | None:
    if not model or model in _PROMPT_LOOKUP:
        return model or None
    name = str(model).lower().rstrip("/").rpartition("/")[2]
    return next((word for word in _DRAFT_HEADS if word in name), "draft_model")


def _in_part(settings: dict[str, Any], shortfalls: list[str]) -> Verdict:
    settings = {name: value for name, value in settings.items() if value is not None}
    if shortfalls:
        return Verdict(settings, f"is honoured only in part. {' '.join(shortfalls)}", logging.WARNING)
    return Verdict(settings) if settings else _NOT_NEEDED
