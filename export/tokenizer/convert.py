"""Turns any tokenizer into one tokenizer.json and a chat template, which is all that serving knows."""

from __future__ import annotations

import json
from pathlib import Path

from tokenizers import Tokenizer, normalizers

from ...runtime.bundle.bundle import CHAT_TEMPLATE, TOKENIZER
from ...runtime.bundle.manifest import Vocabulary
from ...runtime.errors import EngineboxError
from ...runtime.text.token_bytes import TokenSpelling
from ..checkpoint.config import ModelConfig
from .files import load_encoder_tokenizer, load_tokenizer
from .mistral_chat import mistral_template
from .settings import TokenizerSettings


def export_tokenizer(source: Path, config: ModelConfig, bundle: Path) -> tuple[Vocabulary, int | None]:
    """Returns the manifest's entry and the tokenizer's own EOS id."""
    try:
        backend, named, template = _assemble(source, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineboxError(
            f"tokenizer_config.json or the chat template in {source} is malformed ({error}). "
            "Mend it, or name another tokenizer with --tokenizer."
        ) from None

    TokenSpelling.of(backend)  # refuse now what serving could not decode
    (bundle / TOKENIZER).write_bytes(_quick_to_load(backend).encode())
    if template:
        (bundle / CHAT_TEMPLATE).write_bytes(template.encode())

    ids = backend.get_vocab(with_added_tokens=True)
    vocabulary = Vocabulary(
        token_count=min(max(ids.values()) + 1, config.spec.vocab_size),
        longest_token_chars=max(map(len, ids)),
        special_tokens=named,
    )
    return vocabulary, ids.get(named.get("eos_token"))


def _quick_to_load(backend: Tokenizer) -> str:
    """The library loads merges a quarter faster as "a b", its older spelling, than as pairs."""
    document = json.loads(backend.to_str())
    pairs = document["model"].get("merges", [])
    lines = [" ".join(pair) for pair in pairs]
    # It splits such a line at every space, and takes one that starts with #version for a comment.
    if lines and all(line.count(" ") == 1 and not line.startswith("#version") for line in lines):
        document["model"]["merges"] = lines
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _assemble(source: Path, config: ModelConfig) -> tuple[Tokenizer, dict[str, str], str | None]:
    settings = TokenizerSettings(source)
    if config.spec.is_encoder:
        loaded = load_encoder_tokenizer(source, config.transformers_config)
    else:
        loaded = load_tokenizer(source, settings, config.model_type)
    backend = loaded.backend
    # Settings left over from training would cut or pad prompts, or encode them at random.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    if config.pooling and config.pooling.lower_case:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        )

    settings.add_tokens_to(backend)
    named = settings.named_tokens(loaded.named_tokens or _named_by_model(backend, config))
    if not loaded.frames_prompts:
        settings.frame_prompts(backend, named)
    template = settings.chat_template()
    if template is None and loaded.mistral_version:
        template = mistral_template(loaded.mistral_version)
    return backend, named, template


def _named_by_model(backend: Tokenizer, config: ModelConfig) -> dict[str, str]:
    """Older tokenizers, GPT-2's among them, leave BOS and EOS to the model's config."""
    text_config = config.transformers_config.get_text_config()
    added = backend.get_added_tokens_decoder()
    ids = {name: getattr(text_config, f"{name}_id", None) for name in ("bos_token", "eos_token")}
    return {
        name: added[index].content for name, index in ids.items() if isinstance(index, int) and index in added
    }
