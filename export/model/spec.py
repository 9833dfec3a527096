"""Describes a model for the graph builder, which never sees a family's name.

A decoder is a stack of layers. Each layer names two sublayers: a mixer, through which tokens see earlier tokens,
and a feed-forward, which works on each token alone. A new kind of either is a subclass here, with an emitter in
`export/graph/`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from ...runtime.bundle.manifest import FULL_CACHE, RECURRENT_CACHE, SHARED_CACHE, WINDOW_CACHE, CacheSpec
from .names import WeightNames
from .ranks import IndivisibleError, Rank, Share

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "layer"]


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """Radians per position. Frequency i turns a head's elements i and i + len(frequencies)."""
    gain: float = 1.0
    """Multiplies the cosines and sines. YaRN and LongRoPE call it the attention factor."""
    long_frequencies: tuple[float, ...] | None = None
    """LongRoPE: used for all of a sequence once it has more than `short_length` tokens."""
    short_length: int | None = None


@dataclass(frozen=True)
class QueryScaling:
    """A query is multiplied by factors[position // period], to keep attention sharp far into a sequence."""

    period: int
    factors: tuple[float, ...]


class MatrixShape(NamedTuple):
    module: str
    """Its name within the layer. Where it stands for several modules, the first one's."""
    outputs: int
    inputs: int
    copies: int = 1


class Sublayer(ABC):
    """Half of a layer, without the norms and the residual around it."""

    @abstractmethod
    def matrix_shapes(self, hidden_size: int, names: WeightNames) -> list[MatrixShape]:
        """Its matrices, from which the size of the weights is forecast."""

    def shard(self, rank: Rank) -> Self:
        """The part of it that one rank computes. The outputs of all the ranks' parts add up to its own.

        The result has the rank's own sizes, and a `Share` for each axis that was divided, by which its weights
        are read.
        """
        raise IndivisibleError(f"its {type(self).__name__} layers cannot be divided among ranks")

    @property
    def sums_over_ranks(self) -> bool:
        """Whether a rank's part has all-reduces of its own, such as before a norm, and so gives the whole output."""
        return False


class Mixer(Sublayer):
    """The sublayer that carries information from one token to another."""

    @abstractmethod
    def cache_spec(self) -> CacheSpec:
        """What it must remember between steps. The manifest records this, and the backends size the pool by it."""


class FeedForward(Sublayer):
    """The sublayer that transforms each token alone."""

    size: int

    @property
    def active_size(self) -> int:
        """The width of a token's hidden activations, from which an engine's working memory is forecast."""
        return self.size


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    """Multiplies the scores before the softmax."""
    rotary: Rotary | None = None
    alibi_slopes: tuple[float, ...] | None = None
    window: int | None = None
    """How many tokens a query sees, itself included. None means all of them."""
    bidirectional: bool = False
    """A query sees later tokens too, as in an encoder. This excludes a window and ALiBi."""
    soft_cap: float | None = None
    """Scores become soft_cap * tanh(score / soft_cap)."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """Each head of the queries and keys is normalised before it is rotated."""
    value_norm: bool = False
    """With `qk_norm`: each head of the values is normalised too, with no weight."""
    values_from_keys: bool = False
    """The key projection gives the values too."""
    kv_source: int | None = None
    """It projects only queries, and reads the keys and values that this earlier layer has cached.

    Such layers come after all the others, and are given only the tokens that need logits.
    """
    qkv_clip: float | None = None
    """Queries, keys and values are clamped to plus or minus this."""
    query_scaling: QueryScaling | None = None
    sinks: bool = False
    """Each head has a learned score that joins its softmax, but has no value."""
    output_gate: bool = False
    """The result is multiplied by the sigmoid of a gate. The query projection holds each head's after its query."""
    head_share: Share | None = None
    kv_head_share: Share | None = None
    """In a rank's part, which of the checkpoint's heads these are."""

    @property
    def heads(self) -> Share:
        return self.head_share or Share.of(self.num_heads)

    @property
    def kv_heads(self) -> Share:
        return self.kv_head_share or Share.of(self.num_kv_heads)

    def shard(self, rank: Rank) -> Self:
        heads = rank.heads(self.num_heads, "attention heads")
        kv_heads = rank.shared_heads(self.num_kv_heads, "KV heads")
        return replace(
            self,
            num_heads=heads.size,
            num_kv_heads=kv_heads.size,
            head_share=heads,
            kv_head_share=kv_heads,
            alibi_slopes=self.alibi_slopes[heads.start : heads.stop] if self.alibi_slopes else None,
        )

    @property
    def qkv_sizes(self) -> tuple[int, ...]:
        """The widths of the queries, and of the keys and values if it has its own."""
        queries, kv_size = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return (queries, kv_size, kv_size) if self.kv_source is None else (queries,)

    @property
    def projection_sizes(self) -> tuple[int, ...]:
        """The outputs of the query, key and value projections that it has, as they are stored."""
        queries, *others = self.qkv_sizes
        return queries * (2 if self.output_gate else 1), *(others[:1] if self.values_from_keys else others)

    def matrix_shapes(self, hidden_size: int, names: WeightNames) -> list[MatrixShape]:
        return [
            MatrixShape(names.qkv[0], sum(self.projection_sizes), hidden_size),
            MatrixShape(names.attention_output, hidden_size, self.qkv_sizes[0]),
        ]

    def cache_spec(self) -> CacheSpec:
        if self.kv_source is not None:
            return CacheSpec(SHARED_CACHE, source=self.kv_source)
        if self.window:
            return CacheSpec(WINDOW_CACHE, self.num_kv_heads, self.head_dim, self.window)
        return CacheSpec(FULL_CACHE, self.num_kv_heads, self.head_dim)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Mixer):
    """A recurrent layer. Each value head keeps a [key, value] matrix, which every token decays and corrects."""

    key_heads: int
    """Of the queries and of the keys. Each serves a group of value heads."""
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The length of the causal convolution that queries, keys and values pass through."""
    epsilon: float
    """Of the norm on each head's result."""
    key_head_share: Share | None = None
    value_head_share: Share | None = None
    """In a rank's part, which of the checkpoint's heads these are."""

    @property
    def heads(self) -> Share:
        return self.value_head_share or Share.of(self.value_heads)

    @property
    def shared_heads(self) -> Share:
        return self.key_head_share or Share.of(self.key_heads)

    def shard(self, rank: Rank) -> Self:
        values = rank.heads(self.value_heads, "recurrent value heads")
        keys = rank.shared_heads(self.key_heads, "recurrent key heads")
        return replace(
            self, key_heads=keys.size, value_heads=values.size, key_head_share=keys, value_head_share=values
        )

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        """The matrices, in the CPU's strips of up to 32 columns, and the convolution's tail. Whole cache lines."""
        matrices = self.value_heads * self.key_dim * (self.value_dim + -self.value_dim % 32)
        size = matrices + (self.taps - 1) * self.channels
        return size + -size % 16

    def matrix_shapes(self, hidden_size: int, names: WeightNames) -> list[MatrixShape]:
        values, modules = self.value_heads * self.value_dim, names.delta_net
        return [
            MatrixShape(modules.inputs[0], self.channels + values, hidden_size),
            MatrixShape(modules.gates[0], 2 * self.value_heads, hidden_size),
            MatrixShape(modules.output, hidden_size, values),
        ]

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(RECURRENT_CACHE, state_size=self.state_size)


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    size: int
    activation: Activation
    gated: bool
    """Whether it computes down(activation(gate(x)) * up(x)), and not down(activation(up(x)))."""
    bias: bool = False
    share: Share | None = None
    """In a rank's part, which of the checkpoint's hidden values these are."""

    def shard(self, rank: Rank) -> Self:
        share = rank.width(self.size, "MLP width")
        return replace(self, size=share.size, share=share)

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """The outputs of the gate, if there is one, and of the up projection."""
        return (self.size, self.size) if self.gated else (self.size,)

    def matrix_shapes(self, hidden_size: int, names: WeightNames) -> list[MatrixShape]:
        return [
            MatrixShape(names.mlp_input[0], sum(self.input_sizes), hidden_size),
            MatrixShape(names.mlp_output, hidden_size, self.size),
        ]


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a token's logits, one for each expert, choose its experts and the gains of their outputs."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True
    """The chosen experts' scores are divided by their sum. With softmax, that is a softmax after the top-k."""
    bias: bool = False
    """Added to the logits."""
    correction_bias: bool = False
    """Added to the scores for the choice, but not for the gains."""
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only from this many groups: those whose best two scores have the highest sum."""
    scale: float = 1.0
    """Multiplies every gain."""
    expert_scales: bool = False
    """Each expert has a learned factor for its gain."""


@dataclass(frozen=True)
class SwigluClamp:
    """gpt-oss's gating: g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1), where g = min(gate, limit)."""

    limit: float
    alpha: float


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """A mixture of gated MLPs, of which a router chooses a few for each token."""

    count: int
    size: int
    """Of each expert."""
    activation: Activation
    routing: Routing
    clamp: SwigluClamp | None = None
    """Takes the place of activation(gate) * up."""
    bias: bool = False
    shared: Mlp | None = None
    """An expert that every token passes through. Its output is added to the others'."""
    shared_gate: bool = False
    """The shared expert's output is multiplied by the sigmoid of a projection of the input."""
    own_norms: bool = False
    """As in Gemma 4, the layer's norm serves only the shared expert. The router and the routed experts each have
    their own, and the shared and the routed outputs are each normalised before they are added."""
    share: Share | None = None
    """In a rank's part, which of each expert's hidden values these are. Every rank has the whole router."""

    def shard(self, rank: Rank) -> Self:
        share = rank.width(self.size, "experts' width")
        shared = self.shared.shard(rank) if self.shared else None
        return replace(self, size=share.size, share=share, shared=shared)

    @property
    def sums_over_ranks(self) -> bool:
        return self.own_norms and self.share is not None

    @property
    def active_size(self) -> int:
        return self.routing.top_k * self.size + (self.shared.size if self.shared else 0)

    def matrix_shapes(self, hidden_size: int, names: WeightNames) -> list[MatrixShape]:
        modules = names.experts
        gate, _, down = modules.separate[0]
        shapes = [
            MatrixShape(modules.router[0], self.count, hidden_size),
            MatrixShape(gate.format(0), 2 * self.size, hidden_size, self.count),
            MatrixShape(down.format(0), hidden_size, self.size, self.count),
        ]
        if self.shared:
            shared_names = replace(names, mlp_input=modules.shared_input, mlp_output=modules.shared_output)
            shapes += self.shared.matrix_shapes(hidden_size, shared_names)
        return shapes


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each layer has a small embedding of its own for each token, and adds it to the residual through a gate."""

    size: int
    vocab_size: int
    activation: Activation


@dataclass(frozen=True)
class EncoderPositions:
    """An encoder adds an embedding of each token's type to that of its position."""

    stored_rows: int
    token_types: int
    padding_id: int | None
    """Set where this token has the position of the same number, wherever it stands."""


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[Layer, ...]

    norm: NormKind
    norm_epsilon: float
    norm_bias: bool = False
    wiring: Literal["pre", "post", "parallel", "sandwich"] = "pre"
    """Where the norms and the residual go around a sublayer f.

    pre: x + f(norm(x)). post: norm(x + f(x)). sandwich: x + norm(f(norm(x))).
    parallel: as pre, but both sublayers read the layer's input.
    """

    tied_head: bool
    """The LM head is the embedding table."""
    has_lm_head: bool = True
    """Without one the graph gives the tokens' final states, which serving pools."""
    whole_inputs: bool = False
    """One step must hold all of a sequence."""
    learned_positions: bool = False
    encoder_positions: EncoderPositions | None = None
    embedding_size: int | None = None
    """Set where embeddings are projected to and from the hidden size."""
    embedding_scale: float | None = None
    embedding_norm: bool = False
    layer_embeddings: LayerEmbeddings | None = None
    layer_scalars: bool = False
    """Each layer's result, residual included, is multiplied by a learned number."""
    final_norm: bool = True
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    overflows_float16: bool = False
    """Its activations are known to outgrow float16, so on a GPU it is exported in bfloat16 by default."""
    rank: Rank = Rank()
    """Whose part of the model this is. Only rank 0 has the embedding and the LM head."""

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that are attention, in the order of their layers."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def last_caching_layer(self) -> int:
        kinds = [layer.mixer.cache_spec().kind for layer in self.layers]
        return max(index for index, kind in enumerate(kinds) if kind != SHARED_CACHE)

    @property
    def is_encoder(self) -> bool:
        return any(attention.bidirectional for attention in self.attentions)

    @property
    def state_size(self) -> int:
        """Of a token's final state."""
        return self.embedding_size or self.hidden_size

    @property
    def output_size(self) -> int:
        return self.vocab_size if self.has_lm_head else self.state_size
