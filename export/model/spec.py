"""All that the graph builder needs to know of a model. It never sees a family's name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "layer"]


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """Radians per position. Frequency i turns a head's elements i and i + len(frequencies)."""
    gain: float = 1.0
    long_frequencies: tuple[float, ...] | None = None
    """LongRoPE: used for all of a sequence once it has more than `short_length` tokens."""
    short_length: int | None = None


@dataclass(frozen=True)
class Layer:
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    """How many tokens a query sees, itself included."""
    soft_cap: float | None = None


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    layers: tuple[Layer, ...]

    norm: NormKind
    norm_epsilon: float
    activation: Activation
    gated: bool
    wiring: Literal["pre", "post", "parallel", "sandwich"] = "pre"
    tied_head: bool

    learned_positions: bool = False
    alibi_slopes: tuple[float, ...] | None = None

    norm_bias: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    embedding_size: int | None = None
    """Set where embeddings are projected to and from the hidden size."""
    embedding_scale: float | None = None
    embedding_norm: bool = False
    final_norm: bool = True
    qk_norm: bool = False
    qkv_clip: float | None = None
    logit_soft_cap: float | None = None
    overflows_float16: bool = False

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        kv_size = self.num_kv_heads * self.head_dim
        return self.num_heads * self.head_dim, kv_size, kv_size


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Where a family keeps each module, without `.weight` or `.bias`, and its quirks of storage."""

    embedding: str
    final_norm: str
    lm_head: tuple[str, ...] = ("lm_head",)
    """Alternative spellings."""
    position_embedding: str = ""
    embedding_norm: str = ""
    project_in: str = ""
    project_out: str = ""

    layer: str
    """The prefix of the names below, with {} for the layer's number."""
    attention_norm: str
    qkv: tuple[str, ...]
    """Three modules, or one that is fused."""
    attention_output: str
    mlp_norm: str
    mlp_input: tuple[str, ...]
    """Gate and up, as two modules or fused in that order; or up alone."""
    mlp_output: str
    query_norm: str = ""
    key_norm: str = ""
    after_attention_norm: str = ""
    after_mlp_norm: str = ""

    transposed: bool = False
    """Layers' matrices are [inputs, outputs]."""
    qkv_by_head: bool = False
    """A fused matrix runs q, k, v of head 0, then of head 1, and so on."""
    interleaved_rotary: bool = False
    """Rotary pairs are neighbouring rows, not a head's two halves."""
    norm_offset: float = 0.0
    unused_position_rows: int = 0
    ignored: str = r".*rotary_emb\.inv_freq"
    """A pattern for tensors that cannot change the output, such as buffers that old versions saved."""
    vision: str = ""
    """A pattern for the tensors that only images pass through."""
