"""vision.onnx, for Mistral 3: from one image's patches to its rows for the decoder."""

import numpy as np

from .decoder import norm_of
from .weights import Weight, array_of, plain


def write_vision(graph, model):
    tower, config = model.model.vision_tower, model.config.vision_config
    kernel = array_of(tower.patch_conv.weight).reshape(config.hidden_size, -1)
    patches = graph.input("patches", np.float32, "patches", kernel.shape[1])
    x = graph.normalise(graph.linear(graph.from_float32(patches), Weight(kernel)), norm_of(tower.ln_pre))
    angles = _angles(graph, config)
    cosines, sines = graph.op("Cos", angles), graph.op("Sin", angles)
    for layer in tower.transformer.layers:
        x = _attention(graph, config, layer, x, cosines, sines)
        mlp = layer.feed_forward
        hidden = graph.linear(
            x, plain(mlp.gate_proj, mlp.up_proj), norm_of(layer.ffn_norm), "silu", gated=True
        )
        x = graph.linear(hidden, plain(mlp.down_proj), residual=x)
    graph.to_float32(_project(graph, model, x))
    graph.save("picture_rows", model.config.text_config.hidden_size)


def _angles(graph, config):
    """A patch's place is its line and its column. They take turns at the frequencies."""
    places = graph.reshape(graph.input("patch_places", np.float32, "patches", 2), -1, 2, 1)
    frequencies = config.rope_parameters["rope_theta"] ** -(
        np.arange(0, config.head_dim, 2) / config.head_dim
    )
    by_axis = graph.constant([[frequencies[0::2], frequencies[1::2]]], np.float32)
    return graph.reshape(graph.op("Mul", places, by_axis), -1, 1, len(frequencies))


def _attention(graph, config, layer, x, cosines, sines):
    op, attention = graph.op, layer.attention
    width, heads, head_dim = config.hidden_size, config.num_attention_heads, config.head_dim

    def rotated(rows):
        by_head = graph.reshape(graph.to_float32(rows), -1, heads, head_dim)
        first = graph.columns(by_head, 0, head_dim // 2, axis=2)
        second = graph.columns(by_head, head_dim // 2, head_dim, axis=2)
        new_first = op("Sub", op("Mul", first, cosines), op("Mul", second, sines))
        new_second = op("Add", op("Mul", second, cosines), op("Mul", first, sines))
        return graph.from_float32(graph.reshape(op("Concat", new_first, new_second, axis=2), -1, width))

    weight = plain(attention.q_proj, attention.k_proj, attention.v_proj)
    qkv = graph.linear(x, weight, norm_of(layer.attention_norm))
    queries, keys, values = (graph.columns(qkv, part * width, (part + 1) * width) for part in range(3))
    attended = graph.full_attention(rotated(queries), rotated(keys), values, heads, head_dim)
    return graph.linear(attended, plain(attention.o_proj), residual=x)


def _project(graph, model, x):
    """The patches that merge into one token arrive side by side."""
    projector, width = model.model.multi_modal_projector, model.config.vision_config.hidden_size
    merged = model.config.spatial_merge_size**2
    by_token = graph.reshape(graph.normalise(x, norm_of(projector.norm)), -1, merged, width)
    x = graph.reshape(graph.op("Transpose", by_token, perm=[0, 2, 1]), -1, width * merged)
    x = graph.linear(x, plain(projector.patch_merger.merging_layer))
    x = graph.linear(x, plain(projector.linear_1), activation="gelu")
    return graph.linear(x, plain(projector.linear_2))
