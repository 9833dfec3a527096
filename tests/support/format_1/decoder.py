"""model.onnx, for tiny models that between them use every attribute and optional input of our operators."""

import dataclasses

import numpy as np

from .graph import Norm, onnx_type
from .weights import Weight, array_of, plain

STEP_INPUTS = {
    "token_ids": ["tokens"],
    "positions": ["tokens"],
    "slots": ["tokens"],
    "query_starts": ["sequences_and_end"],
    "context_lens": ["sequences"],
    "block_tables": ["sequences", "table_width"],
    "logit_rows": ["rows"],
}


@dataclasses.dataclass(frozen=True)
class Family:
    """Where transformers keeps a family's modules, by default as for Llama. Several make one fused layer."""

    body: str = "model"
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    attention_norm: str = "input_layernorm"
    qkv: tuple = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_input: tuple = ("mlp.gate_proj", "mlp.up_proj")
    mlp_output: str = "mlp.down_proj"
    activation: str = "silu"
    gated: bool = True


FAMILIES = {
    "llama": Family(),
    "mistral": Family(body="model.language_model"),  # as the decoder of Mistral 3
    "phi3": Family(qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",)),
    "gemma2": Family(mlp_norm="pre_feedforward_layernorm", activation="gelu_tanh"),
    "opt": Family(
        body="model.decoder",
        final_norm="final_layer_norm",
        attention_norm="self_attn_layer_norm",
        attention_output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_input=("fc1",),
        mlp_output="fc2",
        activation="relu",
        gated=False,
    ),
    "mpt": Family(
        body="transformer",
        embedding="wte",
        layers="blocks",
        final_norm="norm_f",
        attention_norm="norm_1",
        qkv=("attn.Wqkv",),
        attention_output="attn.out_proj",
        mlp_norm="norm_2",
        mlp_input=("ffn.up_proj",),
        mlp_output="ffn.down_proj",
        activation="gelu",
        gated=False,
    ),
}


def norm_of(module):
    weight, name = array_of(module.weight), type(module).__name__
    if name == "LayerNorm":
        return Norm("layer", module.eps, weight, array_of(module.bias))
    if name == "Gemma2RMSNorm":
        return Norm("rms", module.eps, weight + 1)
    return Norm("rms", module.variance_epsilon, weight)


def geometry_of(config):
    heads = config.num_attention_heads
    is_longrope = "long_factor" in (getattr(config, "rope_parameters", None) or {})
    return {
        "num_layers": config.num_hidden_layers,
        "num_heads": heads,
        "num_kv_heads": getattr(config, "num_key_value_heads", heads),
        "head_dim": getattr(config, "head_dim", config.hidden_size // heads),
        "vocab_size": config.vocab_size,
        "max_positions": getattr(config, "max_seq_len", None) or config.max_position_embeddings,
        "short_length": config.original_max_position_embeddings if is_longrope else None,
    }


class Decoder:
    def __init__(self, graph, model, weight_of):
        """weight_of(*modules) gives the Weight of one of the layers' projections."""
        self._graph, self._model, self._weight_of = graph, model, weight_of
        self._config = model.config.get_text_config()
        self._type = self._config.model_type
        self._family = FAMILIES[self._type]
        self._body = model.get_submodule(self._family.body)

    def write(self, takes_images):
        graph, family = self._graph, self._family
        for name, shape in STEP_INPUTS.items():
            graph.input(name, np.int32, *shape)
        x = self._embed(takes_images)
        position_terms, attributes = self._positions()
        layers = self._body.get_submodule(family.layers)
        for index, layer in enumerate(layers):
            x = self._attention(x, layer, position_terms, attributes | self._attributes(index))
            if layer is layers[-1]:
                x = graph.op("Gather", x, "logit_rows", axis=0)
            x = self._mlp(x, layer)

        final_norm = norm_of(self._body.get_submodule(family.final_norm))
        logits = graph.to_float32(graph.linear(x, plain(self._model.lm_head), final_norm))
        if self._type == "gemma2":
            cap = graph.constant(self._config.final_logit_softcapping, np.float32)
            graph.op("Mul", graph.op("Tanh", graph.op("Div", logits, cap)), cap)
        graph.save("logits", self._config.vocab_size)

    def _embed(self, takes_images):
        graph, op, hidden_size = self._graph, self._graph.op, self._config.hidden_size
        table = plain(self._body.get_submodule(self._family.embedding))
        if takes_images:  # the id -1 - k stands for row k of picture_rows
            rows = graph.input("picture_rows", np.float32, "picture_row_count", hidden_size)
            zero, minus_one = graph.constant([0], np.int32), graph.constant([-1], np.int32)
            images = op("Gather", rows, op("Max", op("Sub", minus_one, "token_ids"), zero), axis=0)
            text = graph.embedding(op("Max", "token_ids", zero), table)
            is_image = graph.reshape(op("Less", "token_ids", zero), -1, 1)
            return op("Where", is_image, graph.from_float32(images), text)
        x = graph.embedding("token_ids", table)
        if self._type == "gemma2":
            return op("Mul", x, graph.constant(hidden_size**0.5, graph.dtype))
        if self._type == "opt":
            learned = array_of(self._body.embed_positions.weight)[2:]  # OPT counts from 2
            return op("Add", x, graph.embedding("positions", Weight(learned)))
        return x

    def _positions(self):
        """PagedAttention's input of rotary angles or ALiBi slopes, if any, and the attributes that describe it."""
        graph, op = self._graph, self._graph.op
        attributes = {"rotary_dim": 0, "rotary_gain": 1.0, "alibi": 0}
        if self._type == "opt":
            return None, attributes
        if self._type == "mpt":
            heads = self._config.n_heads  # a power of two
            slopes = 2.0 ** (-8 * np.arange(1, heads + 1) / heads)
            return graph.constant(slopes, np.float32), attributes | {"alibi": 1}

        rotary, parameters = self._body.rotary_emb, self._config.rope_parameters
        short = array_of(rotary.original_inv_freq)
        positions = graph.reshape(op("Cast", "positions", to=onnx_type(np.float32)), -1, 1)
        frequencies = graph.constant([short], np.float32)
        if "long_factor" in parameters:  # a sequence longer than `short_length` has its positions negated
            long = graph.constant(
                [short * parameters["short_factor"] / parameters["long_factor"]], np.float32
            )
            frequencies = op("Where", op("Less", positions, graph.constant(0, np.float32)), long, frequencies)
            positions = op("Abs", positions)
        attributes |= {"rotary_dim": 2 * len(short), "rotary_gain": float(rotary.attention_scaling)}
        return op("Mul", positions, frequencies), attributes

    def _attributes(self, index):
        config, geometry = self._config, geometry_of(self._config)
        attributes = {name: geometry[name] for name in ("num_heads", "num_kv_heads", "head_dim")}
        attributes |= {"layer": index, "window": 0, "scale": geometry["head_dim"] ** -0.5, "soft_cap": 0.0}
        if self._type == "gemma2":
            attributes["window"] = config.sliding_window if index % 2 == 0 else 0
            attributes["scale"] = config.query_pre_attn_scalar**-0.5
            attributes["soft_cap"] = config.attn_logit_softcapping
        return attributes

    def _attention(self, x, layer, position_terms, attributes):
        graph, family = self._graph, self._family
        norm = norm_of(layer.get_submodule(family.attention_norm))
        qkv = graph.linear(x, self._weight(layer, *family.qkv), norm)
        indices = "slots", "query_starts", "context_lens", "block_tables"
        attended = graph.paged_attention(qkv, *indices, position_terms, **attributes)
        output = self._weight(layer, family.attention_output)
        if self._type == "gemma2":
            return self._add_normalised(x, graph.linear(attended, output), layer.post_attention_layernorm)
        return graph.linear(attended, output, residual=x)

    def _mlp(self, x, layer):
        graph, family = self._graph, self._family
        norm = norm_of(layer.get_submodule(family.mlp_norm))
        hidden = graph.linear(
            x, self._weight(layer, *family.mlp_input), norm, family.activation, family.gated
        )
        output = self._weight(layer, family.mlp_output)
        if self._type == "gemma2":
            return self._add_normalised(x, graph.linear(hidden, output), layer.post_feedforward_layernorm)
        return graph.linear(hidden, output, residual=x)

    def _add_normalised(self, x, y, norm):
        return self._graph.op("Add", x, self._graph.normalise(y, norm_of(norm)))

    def _weight(self, layer, *names):
        return self._weight_of(*map(layer.get_submodule, names))
