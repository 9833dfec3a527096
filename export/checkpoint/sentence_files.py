"""Reads the files that sentence-transformers saves beside a model. A setting that we would not follow is refused."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from ...runtime.bundle.manifest import Activation, PoolingMode, Similarity
from ...runtime.errors import EngineboxError
from .files import MODULES_FILE, SENTENCE_FILE, TRANSFORMER_FILES, matching, read_text

Settings = TypeVar("Settings")

_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
_POOLED = Literal["sentence_embedding"]


class Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Its class, which releases have moved from one package to another."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class ModelSettings(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class TransformerSettings(msgspec.Struct, forbid_unknown_fields=True):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    modality_config: dict[str, dict[str, Any]] = {}
    module_output_name: Literal["token_embeddings", "scores"] | None = None
    unpad_inputs: bool | None = None


class TokenizerLimits(msgspec.Struct):
    """From tokenizer_config.json, where newer releases keep the length limit."""

    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"


class PoolingSettings(msgspec.Struct):
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True
    # Older releases have a switch for each mode.
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> tuple[PoolingMode, ...]:
        if self.pooling_mode:
            return (self.pooling_mode,) if isinstance(self.pooling_mode, str) else tuple(self.pooling_mode)
        switches: dict[PoolingMode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        return tuple(mode for mode, is_on in switches.items() if is_on) or ("mean",)


class NormalizeSettings(msgspec.Struct):
    module_input_name: _POOLED = "sentence_embedding"
    module_output_name: _POOLED | None = None


class DenseSettings(NormalizeSettings, kw_only=True):
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def read_modules(folder: Path) -> list[Module]:
    return _read_if_present(folder / MODULES_FILE, list[Module])


def read_model_settings(folder: Path) -> ModelSettings:
    return _read_if_present(folder / SENTENCE_FILE, ModelSettings)


def read_tokenizer_limits(folder: Path) -> TokenizerLimits:
    return _read_if_present(folder / "tokenizer_config.json", TokenizerLimits)


def read_transformer_settings(folder: Path) -> TransformerSettings:
    files = matching(folder, [TRANSFORMER_FILES])
    settings = _read(files[0], TransformerSettings) if files else TransformerSettings()
    for modality, source in settings.modality_config.items():
        if modality != "text" or source.get("method_output_name") not in ("last_hidden_state", "logits"):
            raise EngineboxError(
                f"{files[0]} has {modality}: {source} in its modality_config. Only plain text that is pooled "
                "from last_hidden_state is supported, so use another model."
            )
    return settings


def read_module(folder: Path, module: Module, kind: type[Settings]) -> Settings:
    if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
        raise EngineboxError(
            f"{folder / MODULES_FILE} lists {module.path!r}, which is no folder inside the checkpoint. Mend it."
        )
    read = _read_if_present if kind is NormalizeSettings else _read
    return read(folder / module.path / "config.json", kind)


def activation_named(name: str, where: Path) -> Activation:
    activation = _ACTIVATIONS.get(name.rpartition(".")[2]) if name.startswith("torch.") else None
    if activation is None:
        raise EngineboxError(
            f"{where} has the activation {name}, which is not supported. These are: {', '.join(_ACTIVATIONS)}."
        )
    return activation


def _read_if_present(file: Path, kind: type[Settings]) -> Settings:
    return _read(file, kind) if file.is_file() else kind()


def _read(file: Path, kind: type[Settings]) -> Settings:
    try:
        return msgspec.json.decode(read_text(file), type=kind)
    except msgspec.ValidationError as error:
        raise EngineboxError(
            f"{file} has a setting that is not supported: {error}. Mend it, or use another model."
        ) from None
    except msgspec.DecodeError as error:
        raise EngineboxError(f"Cannot read {file}: {error}. Mend it, or download it again.") from None
