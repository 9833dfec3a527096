"""The ranks' graphs together give what the whole model does."""

import json

import numpy as np
import onnx
import pytest
import torch

from enginebox.export import export
from enginebox.export.checkpoint.config import read_config
from enginebox.export.checkpoint.weights import Weights
from enginebox.export.model.columns import take_columns
from enginebox.export.model.matrix import Matrix, Scaling
from enginebox.export.model.ranks import IndivisibleError, Rank, Share
from enginebox.export.model.spec import FeedForward
from enginebox.export.quantization.rounding import Quantizer
from enginebox.runtime import LLM, EngineboxError
from enginebox.runtime.bundle.bundle import GRAPH, WEIGHTS, Bundle

from support.checkpoints import GEMMA4_EXPERTS, edit_json, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph
from support.quantised import QUANTISED
from support.variants import VARIANTS


@pytest.mark.parametrize(
    ("variant", "ranks"),
    [
        ("llama-biased-tied", 6),  # more ranks than KV heads
        ("phi3", 2),  # fused matrices
        ("gpt_neox", 3),  # QKV by head, and parallel wiring
        ("opt-350m", 2),  # norms after the residual, and a projected embedding
        ("gemma3_text", 2),  # norms of the sublayers' outputs, and of each head
        ("mpt", 3),  # ALiBi
    ],
)
def test_the_ranks_graphs_match_transformers(tmp_path, variant, ranks):
    model_type, changes = VARIANTS[variant]
    model = save_checkpoint(tmp_path, model_type, torch.float16, with_tokenizer=False, **changes)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", dtype="float16", tensor_parallel_size=ranks)
    assert graph_divergence(graph, model, length=10) < 5e-5


@pytest.mark.parametrize(
    ("model_type", "changes"), [("gpt_neox", {}), ("gemma4_text", {}), ("gemma4_text", GEMMA4_EXPERTS)]
)
def test_each_all_reduce_depends_on_all_before_it(tmp_path, model_type, changes):
    """Otherwise two ranks' runtimes could put them in different orders, and sum unrelated terms."""
    save_checkpoint(tmp_path, model_type, **changes)
    bundle = Bundle.read(export(tmp_path, tmp_path / "bundle", target="cpu", tensor_parallel_size=2))
    counts = []
    for rank in range(2):
        sums_before, count = {}, 0
        for node in onnx.load(bundle.for_rank(rank).file(GRAPH), load_external_data=False).graph.node:
            before = max((sums_before.get(name, 0) for name in node.input if name), default=0)
            if node.op_type == "AllReduce":
                assert before == count
                before = count = count + 1
            sums_before.update(dict.fromkeys(node.output, before))
        counts.append(count)
    assert counts[0] == counts[1] > 2


def test_act_order_stays_packed_and_exact(tmp_path, caplog):
    model = QUANTISED["gptq-v2-act-order"](tmp_path)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", tensor_parallel_size=2)
    assert graph_divergence(graph, model, length=10) < 2e-4
    assert "Widened" not in caplog.text


@pytest.mark.parametrize(
    ("size", "group_size", "expected"),
    [
        (8192, 1, [4096, 4096]),
        (11008, 128, [2816, 2816, 2688, 2688]),
        (29568, 1, [4928] * 6),
        (1000, 1, [352, 352, 296]),
        (256, 128, [64] * 4),
        (5, 1, [2, 2, 1]),
    ],
)
def test_widths_are_divided_between_groups(size, group_size, expected):
    count = len(expected)
    shares = [Rank(index, count, group_size).width(size, "width") for index in range(count)]
    assert [share.size for share in shares] == expected
    assert np.array_equal(np.concatenate([share.indices for share in shares]), np.arange(size))


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("start", "stop"), [(64, 192), (80, 160), (72, 100), (20, 200), (192, 256)])
def test_columns_keep_their_weights(act_order, start, stop):
    random = np.random.default_rng(0)
    order = random.permutation(256).astype(np.int32) if act_order else None
    zeros = random.integers(-9, 9, (3, 4), np.int8)
    scaling = Scaling(random.random((3, 4), np.float32), 64, zeros, input_order=order)
    whole = Matrix("whole", random.integers(-99, 99, (3, 256), np.int8), None, scaling)

    part = take_columns(whole, np.arange(start, stop))
    inputs = np.eye(stop - start, dtype=np.float32)
    if part.sources is not None:
        inputs = np.pad(inputs, [(0, 0), (1, 0)])[:, part.sources]
    products = part.widened("float32").values @ inputs.T
    assert np.array_equal(products, whole.widened("float32").values[:, start:stop])
    assert part.scaling.group_size % 16 == 0 or part.scaling.group_size == part.inputs


@pytest.mark.parametrize("code", ["int4", "int8"])
@pytest.mark.parametrize("columns", [Share(128, 64, 128), Share(128, 48, 96)])
def test_quantize_gives_the_same_weights_for_any_size(tiny_llama, code, columns):
    quantizer, config = Quantizer(code, 32, "float16", False), read_config(tiny_llama.checkpoint)
    matrix = Matrix("matrix", np.random.default_rng(0).normal(size=(4, 128)).astype(np.float32))
    part = Weights(None, config.spec, config.names, None, quantizer).share_of(matrix, Share.of(4), columns)
    expected = quantizer.layer(matrix).widened("float32").values[:, columns.indices]
    assert np.array_equal(part.widened("float32").values, expected)


def test_a_bundle_has_files_for_each_rank_and_none_that_pass_for_a_whole_model(tiny_llama, tmp_path):
    bundle = Bundle.open(export(tiny_llama.checkpoint, tmp_path / "bundle", tensor_parallel_size=2))
    assert not {GRAPH, WEIGHTS} & bundle.manifest.files.keys()
    assert (bundle.manifest.geometry.num_heads, bundle.manifest.geometry.num_kv_heads) == (3, 1)
    first, second = bundle.for_rank(0), bundle.for_rank(1)
    assert b"embed_tokens" in first.file(GRAPH).read_bytes()
    assert b"embed_tokens" not in second.file(GRAPH).read_bytes()
    assert second.record(WEIGHTS).size < first.record(WEIGHTS).size
    with pytest.raises(EngineboxError, match=r"size 4 cannot be applied.*size 2\. Drop it, or"):
        LLM(bundle.path, tensor_parallel_size=4)
    edit_json(bundle.path / "manifest.json", tensor_parallel_size=3)
    with pytest.raises(EngineboxError, match="damaged: it has no rank 2"):
        Bundle.read(bundle.path)


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (5, r"its 12 attention heads .* 5 ranks\. These sizes do: 1, 2, 4, 12\."),
        (6, r"its 4 KV heads .* 6 ranks"),
        (10**12, "These sizes do"),
        (0, "1 or more, not 0"),
        ("2", "whole number"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_any_weight_is_read(tmp_path, size, words):
    config = {"model_type": "llama", "hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(EngineboxError, match=words):
        export(tmp_path, tmp_path / "bundle", tensor_parallel_size=size)


def test_a_sublayer_that_cannot_be_divided_is_named():
    class Novel(FeedForward):
        def matrix_shapes(self, hidden_size, names):
            return []

    with pytest.raises(IndivisibleError, match="Novel layers"):
        Novel().shard(Rank(0, 2))
