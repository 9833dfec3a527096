"""Emits the decoder's graph from a spec and its weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...runtime.backends.step import IMAGE_ROWS_NAME
from ..checkpoint.weights import Norm, Weights
from ..model.spec import Attention, DecoderSpec, Experts, GatedDeltaNet, Layer, Mlp, Sublayer
from .attention import AttentionEmitter
from .delta_net import DeltaNetEmitter
from .emitter import Emitter
from .experts import ExpertsEmitter
from .layer_embeddings import LayerEmbeddingsEmitter
from .mlp import MlpEmitter
from .ranks import RankLinks
from .target import Target

_EMITTERS: dict[type[Sublayer], type[Emitter[Any]]] = {
    Attention: AttentionEmitter,
    Experts: ExpertsEmitter,
    GatedDeltaNet: DeltaNetEmitter,
    Mlp: MlpEmitter,
}

_INPUT_SHAPES = {
    "token_ids": ["tokens"],
    "positions": ["tokens"],
    "slots": ["tokens"],
    "query_starts": ["sequences_and_end"],
    "context_lens": ["sequences"],
    "block_tables": ["sequences", "table_width"],
    "logit_rows": ["rows"],
}


class DecoderGraph:
    """Writes the embedding, the LM head, and the norms and residuals between the layers' sublayers."""

    def __init__(
        self, spec: DecoderSpec, weights: Weights, target: Target, takes_images: bool = False
    ) -> None:
        self._takes_images = takes_images
        self._spec = spec
        self._weights = weights
        self._names = weights.names
        self._target = target
        self._writer = target.writer
        self._op = target.writer.op
        self._links = RankLinks(spec.rank, target)
        self._shares_lm_head = target.divides_lm_head and spec.has_lm_head and spec.rank.count > 1
        self._emitters = {kind: emitter(weights, target) for kind, emitter in _EMITTERS.items()}
        self._layer_embeddings = spec.layer_embeddings and LayerEmbeddingsEmitter(
            spec.layer_embeddings, len(spec.layers), weights, target
        )

    def emit(self) -> Iterator[None]:
        """Pauses after the embedding, each layer and the LM head, so that ranks can be written side by side."""
        for name, shape in _INPUT_SHAPES.items():
            self._writer.input(name, np.int32, shape)
        x, layer_inputs = self._first_inputs()
        yield
        for index, layer in enumerate(self._spec.layers):
            x = self._layer(layer, index, x)
            if self._layer_embeddings:
                layer_inputs = self._needed_rows(index, layer_inputs)
                x = self._layer_embeddings.emit(index, x, layer_inputs)
            if self._spec.layer_scalars:
                scalar = self._weights.layer_vector(index, self._names.layer_scalar, 1)
                x = self._op("Mul", x, self._target.scalar(scalar.item()))
            yield
        if self._spec.rank.index == 0 or self._shares_lm_head:
            self._logits(x)
        else:
            self._links.end(x)
        yield

    def _first_inputs(self) -> tuple[str, str]:
        """[tokens, hidden], and the inputs of the layers' own embeddings if there are any."""
        hidden_size, embeddings = self._spec.hidden_size, self._layer_embeddings
        if not embeddings:
            return self._links.broadcast(self._embed, hidden_size), ""
        if self._spec.rank.count == 1:
            x = self._embed()
            return x, embeddings.inputs(x)

        def joined() -> str:
            x = self._embed()
            return self._op("Concat", x, embeddings.inputs(x), axis=1)

        width = hidden_size + embeddings.width
        both = self._links.broadcast(joined, width)
        return self._writer.columns(both, 0, hidden_size), self._writer.columns(both, hidden_size, width)

    def _embed(self) -> str:
        spec, weights, target = self._spec, self._weights, self._target
        x = (
            self._text_or_images()
            if self._takes_images
            else target.embedding("token_ids", weights.embedding())
        )
        if spec.embedding_scale:
            x = self._op("Mul", x, target.scalar(spec.embedding_scale))
        if spec.embedding_size:
            x = target.linear(x, weights.project_in())
        if spec.learned_positions:
            x = self._op("Add", x, target.embedding("positions", weights.position_embedding()))
        if spec.embedding_norm:
            x = target.normalise(x, weights.norm(self._names.embedding_norm))
        return x

    def _text_or_images(self) -> str:
        """Embeds the tokens. A negative id, -1 - k, stands for row k of the vision tower's output instead."""
        writer, op, target = self._writer, self._op, self._target
        zero = writer.constant([0], np.int32)
        rows = writer.input(IMAGE_ROWS_NAME, np.float32, ["picture_row_count", self._spec.hidden_size])
        indices = op("Max", op("Sub", writer.constant([-1], np.int32), "token_ids"), zero)
        images = target.from_float32(op("Gather", rows, indices, axis=0))
        text = target.embedding(op("Max", "token_ids", zero), self._weights.embedding())
        return op("Where", writer.reshape(op("Less", "token_ids", zero), -1, 1), images, text)

    def _layer(self, layer: Layer, index: int, x: str) -> str:
        names, norm = self._names, self._weights.norm
        if self._spec.wiring == "parallel" and self._spec.rank.count > 1:
            # One all-reduce does for both sublayers.
            mixed = self._partial(layer.mixer, index, x, norm(names.attention_norm, index), None)
            x, mixed = self._needed_rows(index, x), self._needed_rows(index, mixed)
            both = self._partial(layer.feed_forward, index, x, norm(names.mlp_norm, index), mixed)
            return self._links.total(both, x)
        if self._spec.wiring == "parallel":
            mixed = self._sublayer(layer.mixer, index, x, norm(names.attention_norm, index), x)
            x, mixed = self._needed_rows(index, x), self._needed_rows(index, mixed)
            return self._sublayer(layer.feed_forward, index, x, norm(names.mlp_norm, index), mixed)
        x = self._wired(layer.mixer, index, x, names.attention_norm, names.after_attention_norm)
        x = self._needed_rows(index, x)
        return self._wired(layer.feed_forward, index, x, names.mlp_norm, names.after_mlp_norm)

    def _needed_rows(self, index: int, x: str) -> str:
        """After the last mixer that keeps anything, no token affects another, so only those with logits go on."""
        if index != self._spec.last_caching_layer:
            return x
        if self._target.adapters:
            self._target.adapters.keep_logit_rows()
        return self._op("Gather", x, "logit_rows", axis=0)

    def _wired(self, sublayer: Sublayer, index: int, x: str, norm_name: str, after_norm_name: str) -> str:
        """A sublayer with its norms and its residual, placed as `DecoderSpec.wiring` says."""
        norm = self._weights.norm(norm_name, index)
        if self._spec.wiring == "post":
            return self._target.normalise(self._sublayer(sublayer, index, x, None, x), norm)
        if self._spec.wiring == "sandwich":
            after = self._weights.norm(after_norm_name, index)
            result = self._sublayer(sublayer, index, x, norm, None)
            return self._op("Add", x, self._target.normalise(result, after))
        return self._sublayer(sublayer, index, x, norm, x)

    def _sublayer(
        self, sublayer: Sublayer, index: int, x: str, norm: Norm | None, residual: str | None
    ) -> str:
        if self._spec.rank.count == 1 or sublayer.sums_over_ranks:
            return self._partial(sublayer, index, x, norm, residual)
        return self._links.total(self._partial(sublayer, index, x, norm, None), residual)

    def _partial(
        self, sublayer: Sublayer, index: int, x: str, norm: Norm | None, residual: str | None
    ) -> str:
        """This rank's term of the sublayer's output."""
        return self._emitters[type(sublayer)].emit(sublayer, index, x, norm, residual)

    def _logits(self, x: str) -> str:
        spec, target = self._spec, self._target
        norm = self._weights.norm(self._names.final_norm) if spec.final_norm else None
        if spec.embedding_size:
            x, norm = target.linear(x, self._weights.project_out(), norm), None
        if not spec.has_lm_head:
            return target.to_float32(target.normalise(x, norm) if norm else x)
        head, product = self._weights.lm_head(), partial(target.linear, x, norm=norm)
        logits = target.to_float32(
            self._links.gathered(head, product) if self._shares_lm_head else product(head)
        )
        if spec.logit_scale != 1:
            logits = self._op("Mul", logits, self._writer.constant(spec.logit_scale, np.float32))
        if spec.logit_soft_cap:
            cap = self._writer.constant(spec.logit_soft_cap, np.float32)
            logits = self._op("Mul", self._op("Tanh", self._op("Div", logits, cap)), cap)
        return logits
