"""Prompts for filling in the middle of a text, in the forms that code models were trained on."""

from __future__ import annotations

import re
from dataclasses import replace

from ..errors import RequestError
from ..text.tokenizer import Tokenizer
from .request import CompletionRequest

_MAX_SUFFIX_CHARS = 1 << 23
_FORMS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma, Granite 4
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder, Granite 3
    "<fim-prefix>{prefix}<fim-suffix>{suffix}<fim-middle>",  # SantaCoder
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    "<\uff5cfim▁begin\uff5c>{prefix}<\uff5cfim▁hole\uff5c>{suffix}<\uff5cfim▁end\uff5c>",  # DeepSeek
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
)
# These end a middle, though a checkpoint seldom lists them as EOS.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


def filling_the_middle(request: CompletionRequest, tokenizer: Tokenizer) -> CompletionRequest:
    """The plain request whose completions are what stands between each prompt and the suffix."""
    form, ends = _form_and_ends(tokenizer)
    params = request.params
    if params.echo or not all(isinstance(prompt, str) for prompt in request.prompts):
        raise RequestError("suffix cannot be used with echo, or with a prompt of token ids.", "suffix")
    if not params.ignore_eos:
        params = replace(params, stop_token_ids=[*params.stop_token_ids, *ends])
    if len(request.suffix) * len(request.prompts) > _MAX_SUFFIX_CHARS:
        raise RequestError(
            f"suffix, repeated for each prompt, comes to over {_MAX_SUFFIX_CHARS} characters. Send less.",
            "suffix",
        )
    prompts = [form.format(prefix=prompt, suffix=request.suffix) for prompt in request.prompts]
    return replace(request, prompts=prompts, params=params, suffix="")


def _form_and_ends(tokenizer: Tokenizer) -> tuple[str, list[int]]:
    for form in _FORMS:
        markers = [marker for marker in re.split(r"\{\w+\}", form) if marker]
        if all(tokenizer.single_token_id(marker) is not None for marker in markers):
            ids = map(tokenizer.single_token_id, (*markers, *_ENDS))
            return form, [token for token in ids if token is not None]
    raise RequestError(
        "suffix needs a model with fill-in-the-middle tokens, such as <|fim_prefix|>, and this one has none that "
        "enginebox knows. Leave it out.",
        "suffix",
    )
