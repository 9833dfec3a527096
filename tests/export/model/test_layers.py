"""Each layer is exported from its own mixer and feed-forward, whatever the other layers have."""

import copy
from dataclasses import replace

import pytest

from enginebox.export import export
from enginebox.export.checkpoint.config import read_config
from enginebox.export.checkpoint.sizes import geometry_of, weight_bytes
from enginebox.export.model.families import FAMILIES, llama
from enginebox.export.model.spec import Layer, Mlp
from enginebox.export.options import ExportOptions
from enginebox.runtime import LLM

from support.checkpoints import random_ids, randomised, tiny_model, tiny_tokenizer
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_generates_as


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    """A Llama whose second layer has biases, and a wider MLP with another activation. It is saved in tmp_path."""
    model = tiny_model()
    config = copy.deepcopy(model.config)
    config.update({"intermediate_size": 136, "hidden_act": "relu", "mlp_bias": True, "attention_bias": True})
    model.model.layers[1] = type(model.model.layers[1])(config, layer_idx=1)
    randomised(model).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)

    def family(config):
        spec, names = llama.llama(config)
        first = spec.layers[0]
        attention = replace(first.mixer, qkv_bias=True, output_bias=True)
        second = Layer(attention, Mlp(size=136, activation="relu", gated=True, bias=True))
        return replace(spec, layers=(first, second)), names

    monkeypatch.setitem(FAMILIES, "llama", family)
    return model


def test_layers_that_differ_equal_transformers_on_both_targets(tmp_path, uneven):
    with LLM(export(tmp_path, tmp_path / "bundle"), threads=1) as llm:
        assert_generates_as(llm, uneven, [random_ids(30)])
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "graph"), uneven) < 1e-4


def test_the_forecast_counts_each_layer_as_it_is(tmp_path, uneven):
    config = read_config(tmp_path)
    matrices = sum(parameter.numel() for parameter in uneven.parameters() if parameter.ndim == 2)
    assert weight_bytes(config, "float32", ExportOptions()) == 4 * matrices
    assert geometry_of(config.spec).mlp_size == 136
