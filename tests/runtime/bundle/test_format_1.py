"""CPU bundles of format 1, written without the exporter. Stored bundles depend on these never changing.

The bundle that is written here has every layout of weights that is multiplied as integers. Those of
support/format_1/ have the other formats, every kind of attention, and a vision tower.
"""

import hashlib
import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import tokenizers
from onnx import helper, numpy_helper

from enginebox.runtime import LLM, SamplingParams

from support.command import serving
from support.format_1 import bundles, checks

SIZE = 32  # of the vocabulary, the hidden state and a panel
HEAD_DIM = 16
PAIRED = np.arange(32).reshape(2, 16).T.ravel()
INPUTS = {"token_ids": 1, "positions": 1, "slots": 1, "query_starts": 1, "context_lens": 1, "block_tables": 2}
MANIFEST = {
    "format_version": 1,
    "target": "cpu",
    "dtype": "float32",
    "quantization": None,
    "source": {"name": "tiny", "revision": None, "model_type": "llama"},
    "geometry": {"num_layers": 1, "num_heads": 2, "num_kv_heads": 1, "head_dim": HEAD_DIM}
    | {"vocab_size": SIZE, "max_positions": 64, "short_length": None},
    "vocabulary": {"token_count": SIZE, "longest_token_chars": 1, "special_tokens": {}},
    "generation": {
        "eos_token_ids": [],
        "temperature": 0,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
    },
    "vision": None,
    "engine": None,
    "tools": {},
}


class Writer:
    """Each way of storing a [outputs, inputs] matrix returns the matrix, its operands and their attributes."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes, self.tensors = [], []

    def tensor(self, values):
        self.tensors.append(numpy_helper.from_array(np.ascontiguousarray(values), f"t{len(self.tensors)}"))
        return self.tensors[-1].name

    def node(self, kind, inputs, domain="enginebox", **attributes):
        self.nodes.append(
            helper.make_node(kind, inputs, [f"n{len(self.nodes)}"], domain=domain, **attributes)
        )
        return self.nodes[-1].output[0]

    def linear(self, x, stored, norm=False, residual="", gated=False):
        weight, operands, encoding = stored
        norm_weight = self.tensor(np.ones(SIZE, np.float32)) if norm else ""
        options = {
            "norm": "rms" if norm else "none",
            "epsilon": 1e-5,
            "activation": "silu" if gated else "none",
        }
        inputs = [x, *operands, "", "", norm_weight, "", residual]
        return self.node(
            "Linear", inputs, width=len(weight) >> gated, gated=int(gated), **options, **encoding
        )

    def plain(self, outputs, inputs, dtype):
        weight = self.random.normal(0, 0.3, (outputs, inputs)).astype(dtype)
        panels = weight.reshape(-1, 32, inputs).swapaxes(1, 2)
        stored = self.tensor(panels[..., PAIRED] if dtype == ml_dtypes.bfloat16 else panels)
        return weight.astype(float), [stored, "", ""], {"code": "none", "group_size": 0, "global_scale": 1.0}

    def twelve_bits(self):
        bytes_, shifts, signs = (self.random.integers(0, end, (SIZE, 32)) for end in (256, 7, 2))
        scales = 2.0 ** self.random.integers(0, 3, (1, 1, 32))
        packed = np.zeros((SIZE // 16, 12, 64), np.uint8)  # [chunk, unit, byte]
        for (k, j), nibble in np.ndenumerate(signs << 3 | shifts):
            pair, place = k % 16 // 2, j % 16 * 4 + k % 2 * 2 + j // 16
            packed[k // 16, pair, place] = bytes_[k, j]
            packed[k // 16, 8 + pair // 2, place] |= np.uint8(nibble << pair % 2 * 4)
        planes = packed.reshape(-1, 3, 256).swapaxes(0, 1).reshape(3, 1, SIZE, 16)
        weight = (-1) ** signs * (bytes_ << shifts) * scales[0] * 2.0**-14
        operands = [self.tensor(planes), self.tensor(scales.astype(np.float16)), ""]
        return weight.T, operands, {"code": "bf12-pairs", "group_size": 128, "global_scale": 2.0**-14}

    def sixteen_bits(self):
        codes = self.random.integers(-8000, 8000, (SIZE, 32), np.int16)  # [inputs, outputs]
        packed = np.ascontiguousarray(codes.reshape(-1, 2, 32).swapaxes(1, 2)).view(np.uint8)
        scales = np.full((1, 1, 32), 0.5, np.float32)
        operands = [self.tensor(packed.reshape(1, 1, SIZE, 64)), self.tensor(scales), ""]
        return (
            codes.T * 2.0**-14,
            operands,
            {"code": "int16-pairs", "group_size": 128, "global_scale": 2.0**-13},
        )

    def quads(self):
        codes = self.random.integers(0, 16, (SIZE, 32), np.uint8)  # [inputs, outputs], with 8 added
        words = (codes[:, :16] | codes[:, 16:] << 4).reshape(-1, 4, 16).swapaxes(1, 2)
        packed = words.reshape(2, 2, 128).swapaxes(0, 1).reshape(2, 1, SIZE, 8)
        operands = [self.tensor(packed), self.tensor(np.full((1, 1, 32), 0.125, np.float16)), ""]
        return (codes.T - 8.0) / 16, operands, {"code": "int4-quads", "group_size": 32, "global_scale": 0.5}

    def integers(self, bits, in_pairs):
        codes = self.random.integers(-8, 8, (SIZE, 32), np.int8)  # [inputs, outputs]
        scales = self.random.uniform(0.05, 0.1, (2, 32)).astype(np.float16)
        zeros = self.random.integers(-2, 2, (2, 32), np.int8)
        raw = codes.view(np.uint8)
        packed = raw if bits == 8 else raw[:, :16] & 15 | raw[:, 16:] << 4
        if in_pairs:
            packed = np.zeros_like(packed)
            for (k, j), code in np.ndenumerate(codes + np.int16(1 << bits - 1)):
                unit, pair = divmod(k // 2, 8 // bits)
                bit = unit * 512 + j % 16 * 32 + k % 2 * 16 + (2 * pair + j // 16) * bits
                packed.flat[bit // 8] |= code << bit % 8
            packed = packed.reshape(2, -1, 128).swapaxes(0, 1).reshape(-1, 1, SIZE, 8)
        weight = (codes - zeros.repeat(16, 0)) * scales.repeat(16, 0).astype(float) * 0.5
        operands = [
            self.tensor(each) for each in (packed if in_pairs else packed[None], scales[None], zeros[None])
        ]
        return (
            weight.T,
            operands,
            {"code": f"int{bits}" + "-pairs" * in_pairs, "group_size": 16, "global_scale": 0.5},
        )


def write_bundle(folder, in_pairs, in_quads):
    writer = Writer()
    table, qkv, out = (
        writer.twelve_bits(),
        writer.plain(64, SIZE, ml_dtypes.bfloat16),
        writer.quads() if in_quads else writer.integers(4, in_pairs),
    )
    up, down, head = (
        writer.integers(8, in_pairs),
        writer.plain(SIZE, 16, np.float16),
        writer.sixteen_bits() if in_pairs else writer.plain(SIZE, SIZE, np.float32),
    )
    x = writer.node("Embedding", ["token_ids", *table[1]], **table[2])
    attended = writer.node(
        "PagedAttention",
        [
            writer.linear(x, qkv, norm=True),
            *list(INPUTS)[2:],
            writer.tensor(np.float32([0.5, 0.25])),
            "kv_pool",
        ],
        layer=0,
        num_heads=2,
        num_kv_heads=1,
        head_dim=HEAD_DIM,
        rotary_dim=0,
        alibi=1,
        window=0,
        scale=0.25,
        rotary_gain=1.0,
        soft_cap=0.0,
    )
    x = writer.linear(attended, out, residual=x)
    x = writer.linear(writer.linear(x, up, norm=True, gated=True), down, residual=x)
    writer.linear(writer.node("Gather", [x, "logit_rows"], domain=""), head)
    writer.nodes[-1].output[0] = "logits"

    declare = helper.make_tensor_value_info
    inputs = [
        declare(name, onnx.TensorProto.INT32, [None] * rank)
        for name, rank in (INPUTS | {"logit_rows": 1}).items()
    ]
    inputs.append(declare("kv_pool", onnx.TensorProto.UINT8, [None] * 4))
    graph = helper.make_graph(
        writer.nodes,
        "model",
        inputs,
        [declare("logits", onnx.TensorProto.FLOAT, [None, SIZE])],
        writer.tensors,
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("enginebox", 1)], ir_version=10
    )
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.weights")
    vocabulary = {chr(ord("A") + index): index for index in range(SIZE)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    files = {
        file.name: {"size": file.stat().st_size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
        for file in folder.iterdir()
    }
    (folder / "manifest.json").write_text(json.dumps(MANIFEST | {"files": files}))
    return [stored[0] for stored in (table, qkv, out, up, down, head)]


def dense_logprobs(ids, table, qkv, out, up, down, head):
    def normalised(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def log_softmax(scores):
        return scores - np.log(np.exp(scores).sum(-1, keepdims=True))

    x = table[ids]
    *queries, keys, values = np.split(normalised(x) @ qkv.T, 4, axis=1)
    distances = np.subtract.outer(range(len(ids)), range(len(ids)))
    heads = [
        np.exp(log_softmax(np.where(distances < 0, -np.inf, query @ keys.T * 0.25 - slope * distances)))
        @ values
        for query, slope in zip(queries, (0.5, 0.25), strict=True)
    ]
    x = x + np.concatenate(heads, axis=1) @ out.T
    gate, gated = np.split(normalised(x) @ up.T, 2, axis=1)
    return log_softmax((x + (gate / (1 + np.exp(-gate)) * gated) @ down.T) @ head.T)


@pytest.mark.parametrize("in_pairs, in_quads, tolerance", [(0, 0, 1e-4), (1, 0, 2e-3), (1, 1, 0.2)])
def test_a_bundle_of_format_1_opens_and_means_what_it_did(tmp_path, in_pairs, in_quads, tolerance):
    matrices = write_bundle(tmp_path, in_pairs, in_quads)
    with LLM(tmp_path, threads=1) as llm:
        (result,) = llm.generate("THEQUICKBROWNFOXJUMPS", SamplingParams(max_tokens=4, echo=True, logprobs=0))
    ids = result.prompt_token_ids + result.choices[0].token_ids
    expected = dense_logprobs(ids, *matrices)[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(
        [entry.logprob for entry in result.choices[0].logprobs[1:]], expected, atol=tolerance
    )


@pytest.mark.parametrize("name", bundles.TEXT_MODELS)
def test_a_stored_bundle_still_equals_transformers(tmp_path, name):
    model = bundles.write_bundle(tmp_path, name)
    with LLM(tmp_path, threads=1) as llm:
        checks.assert_completes_as(llm, model, tolerance=5e-5)


def test_a_stored_vision_tower_still_equals_transformers(tmp_path):
    model = bundles.write_bundle(tmp_path, "vision")
    with serving(tmp_path, "--threads", 1) as server:
        checks.assert_sees_as(server, model, tolerance=5e-5)
