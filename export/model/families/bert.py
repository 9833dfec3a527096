"""BERT, RoBERTa and XLM-R: encoders, in which every token sees every other."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..names import WeightNames
from ..spec import EncoderPositions, Layer, Mlp
from .common import Model, activation, require
from .gpt import gpt_attention, gpt_like

_NAMES = WeightNames(
    embedding="embeddings.word_embeddings",
    position_embedding="embeddings.position_embeddings",
    token_type_embedding="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    final_norm="",
    layer="encoder.layer.{}",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_input=("intermediate.dense",),
    mlp_output="output.dense",
    mlp_norm="output.LayerNorm",
    classifier=("pooler.dense", "classifier"),
    # Heads from pretraining, which no embedding passes through.
    ignored=r"(pooler|cls|lm_head)\..*|embeddings\.(position|token_type)_ids",
)


def bert(config: Any) -> Model:
    return _encoder(config, _NAMES, padding_id=None)


def roberta(config: Any) -> Model:
    """Its positions are counted from the one after the padding token's id."""
    names = replace(
        _NAMES,
        classifier=("classifier.dense", "classifier.out_proj"),
        unused_position_rows=config.pad_token_id + 1,
    )
    return _encoder(config, names, config.pad_token_id)


def _encoder(config: Any, names: WeightNames, padding_id: int | None) -> Model:
    require(config, "position_embedding_type", "absolute")
    require(config, "is_decoder", False)
    require(config, "add_cross_attention", False)
    mlp = Mlp(
        size=config.intermediate_size, activation=activation(config, "hidden_act"), gated=False, bias=True
    )
    spec = gpt_like(
        config,
        max_positions=config.max_position_embeddings - names.unused_position_rows,
        layers=(Layer(gpt_attention(config, bidirectional=True), mlp),) * config.num_hidden_layers,
        norm_epsilon=config.layer_norm_eps,
        wiring="post",
        learned_positions=True,
        encoder_positions=EncoderPositions(
            config.max_position_embeddings, config.type_vocab_size, padding_id
        ),
        embedding_norm=True,
        final_norm=False,
    )
    return spec, names
