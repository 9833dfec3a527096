"""Where a family's checkpoints keep each weight, and how they store it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """The modules of a layer's `Experts`. Of several choices, the first that the checkpoint holds is used."""

    router: tuple[str, ...] = ("mlp.gate",)
    separate: tuple[tuple[str, str, str], ...] = (
        ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"),
    )
    """Gate, up and down of experts that are stored one by one, with {} for the expert's number."""
    fused: tuple[tuple[str, str], ...] = (("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)
    """Gate with up, and down, as tensors of [experts, outputs, inputs]. Their biases' names end in `_bias`.
    The last choice is the one that transformers holds in memory."""
    transposed: bool = False
    """Fused floats are [experts, inputs, outputs]."""
    interleaved: bool = False
    """In a fused tensor the outputs of gate and up take turns."""

    shared_input: tuple[str, ...] = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj")
    shared_output: str = "mlp.shared_expert.down_proj"
    shared_gate: str = "mlp.shared_expert_gate"

    # Tensors of the router's module.
    correction_bias: str = "mlp.gate.e_score_correction_bias"
    expert_scales: str = "router.per_expert_scale"
    router_scale: str = "router.scale"
    """With `own_norms`: the weight of the router's norm, times the root of the hidden size."""

    # The other norms of `own_norms`.
    routed_norm: str = "pre_feedforward_layernorm_2"
    after_routed_norm: str = "post_feedforward_layernorm_2"
    after_shared_norm: str = "post_feedforward_layernorm_1"


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingNames:
    table: str = "embed_tokens_per_layer"
    """A row holds a token's embeddings for all the layers."""
    projection: str = "per_layer_model_projection"
    projection_norm: str = "per_layer_projection_norm"

    # In each layer.
    gate: str = "per_layer_input_gate"
    output: str = "per_layer_projection"
    after_norm: str = "post_per_layer_input_norm"


@dataclass(frozen=True, kw_only=True)
class DeltaNetNames:
    """The modules and tensors of a layer's `GatedDeltaNet`."""

    inputs: tuple[str, ...] = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")
    """Queries with keys and values, and the output gate."""
    gates: tuple[str, ...] = ("linear_attn.in_proj_b", "linear_attn.in_proj_a")
    """The write strength and the time step."""
    by_key_head: bool = False
    """`inputs` and `gates` are one module each, which runs through all that key head 0 serves, then head 1."""
    convolution: str = "linear_attn.conv1d"
    log_rates: str = "linear_attn.A_log"
    step_bias: str = "linear_attn.dt_bias"
    norm: str = "linear_attn.norm"
    output: str = "linear_attn.out_proj"


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """The name of each module in a family's checkpoints, without `.weight` or `.bias`, and how it is stored."""

    embedding: str
    final_norm: str
    lm_head: tuple[str, ...] = ("lm_head",)
    """The names that it may have. The first that the checkpoint holds is used."""
    position_embedding: str = ""
    token_type_embedding: str = ""
    embedding_norm: str = ""
    project_in: str = ""
    project_out: str = ""
    classifier: tuple[str, str] | None = None
    """A reranker's two layers, which have tanh between them and read the first token."""

    layer: str
    """The prefix of the names below, with {} for the layer's number."""
    attention_norm: str
    qkv: tuple[str, ...]
    """The query, key and value projections, or the one module that fuses them."""
    attention_output: str
    mlp_norm: str
    mlp_input: tuple[str, ...]
    """Gate and up, as two modules or fused in that order; or up alone."""
    mlp_output: str
    query_norm: str = ""
    key_norm: str = ""
    attention_sinks: str = ""
    """A tensor's whole name, since it is no module."""
    after_attention_norm: str = ""
    after_mlp_norm: str = ""
    layer_scalar: str = ""
    """A tensor's whole name."""
    experts: ExpertNames = ExpertNames()
    layer_embeddings: LayerEmbeddingNames = LayerEmbeddingNames()
    delta_net: DeltaNetNames = DeltaNetNames()

    transposed: bool = False
    """The layers' matrices are stored as [inputs, outputs], as GPT-2's are."""
    qkv_by_head: bool = False
    """A fused matrix runs q, k, v of head 0, then of head 1, and so on."""
    interleaved_rotary: bool = False
    """Rotary pairs are neighbouring rows, not a head's two halves."""
    norm_offset: float = 0.0
    """Added to every norm's weight. Gemma stores them with 1 subtracted."""
    unused_position_rows: int = 0
    """Rows at the start of the position table that no position looks up. OPT has two."""
    in_adapters: tuple[tuple[str, str], ...] = ()
    """The modules of a layer that transformers, and so a LoRA adapter, knows by another name, each with that name."""
    ignored: str = r".*rotary_emb\.inv_freq"
    """A pattern for tensors that cannot change the output, such as buffers that old versions saved."""
    vision: str = ""
    """A pattern for the tensors that only images or sound pass through."""

    @property
    def unrounded(self) -> tuple[str, ...]:
        """The modules that --quantize leaves alone. They are tiny, and a small error in one has a large effect."""
        return (*self.experts.router, self.experts.shared_gate, *self.delta_net.gates)
