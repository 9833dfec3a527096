"""Evaluates a TensorRT bundle's graph in NumPy, for one sequence, with no TensorRT and no GPU.

It goes node by node, and through each matrix a band of rows at a time, so memory does not grow with the model.
Only a plugin is handed a whole matrix, still packed.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ...runtime.backends.step import ADAPTER_IDS_NAME, IMAGE_ROWS_NAME, INPUT_NAMES, STATE_SLOTS_NAME, Step
from ...runtime.bundle.bundle import experts_beside
from ...runtime.util.progress import progress_bar
from ...trt_plugins.expert_weights import read_index
from ..tensors import Array
from .lazy_weights import DerivedWeight, LazyWeight, StoredWeight
from .near_ties import top_three_ways
from .reference_operators import OPERATORS, AllReduce, Experts
from .stored_experts import stored_mixture


def evaluate(graph: Path, step: Step, other_ranks: Sequence[Path] = ()) -> Array:
    """The logits, with every node's result rounded to its type. `step` must hold one sequence, whole."""
    (logits,) = _evaluate([graph, *other_ranks], step, in_float32=[False])
    return logits


def evaluate_both_ways(graph: Path, step: Step, other_ranks: Sequence[Path] = ()) -> tuple[Array, Array]:
    """What `evaluate` gives, and the logits with float32 in place of 16-bit types. The weights are read once."""
    rounded, unrounded = _evaluate([graph, *other_ranks], step, in_float32=[False, True])
    return rounded, unrounded


def evaluate_three_ways(graph: Path, step: Step, other_ranks: Sequence[Path] = ()) -> list[Array]:
    """For a model with experts: both ways with the same routing, and in float32 with each near tie reversed."""
    return _evaluate([graph, *other_ranks], step, in_float32=[False, True, True])


class _Run:
    """One evaluation's values, by name."""

    def __init__(self, in_float32: bool) -> None:
        self.values: dict[str, Any] = {"": None}
        self.shared: dict[int, Any] = {}
        """The keys and values of the layers that later layers read."""
        self._in_float32 = in_float32

    def inputs(self, operation: OpRun) -> list[Any]:
        return [self.values[name] for name in operation.input]

    def apply(self, operation: OpRun, inputs: list[Any]) -> tuple[Array, ...]:
        arrays = [each.whole() if isinstance(each, LazyWeight) else each for each in inputs]
        if operation.op_type == "PagedAttention":
            arrays[0] = self._with_shared(operation, arrays[0])
        if not self._in_float32:
            return operation.run(*arrays)
        arrays = [each.astype(np.float32) if _is_16_bit(each) else each for each in arrays]
        results = operation.run(*arrays)
        if operation.op_type == "Cast" and _is_16_bit(results[0]):
            return (arrays[0].astype(np.float32),)
        return results

    def _with_shared(self, attention: Any, qkv: Array) -> Array:
        """A layer that reads another's cache brings only queries. The two rotate alike."""
        if attention.layer not in self.shared:
            return qkv
        queries = attention.num_heads * attention.head_dim
        if qkv.shape[1] > queries:
            self.shared[attention.layer] = qkv[:, queries:]
        return np.concatenate([qkv[:, :queries], self.shared[attention.layer]], axis=1)


class _Rank:
    """One rank's graph, and its values in each run."""

    def __init__(self, graph: Path, step: Step, in_float32: list[bool]) -> None:
        model = onnx.load(graph, load_external_data=False)
        given = _inputs(model, step) | _initializers(model, graph.parent)
        del model.graph.initializer[:]  # or ONNX's evaluator would load them all
        self.operations = ReferenceEvaluator(model, new_ops=OPERATORS).rt_nodes_
        self._experts_file = experts_beside(graph)
        self.output_name = model.graph.output[0].name
        self.runs = [_Run(each) for each in in_float32]
        readers = Counter(each.layer for each in self.operations if each.op_type == "PagedAttention")
        for run in self.runs:
            run.values |= given
            run.shared = {layer: None for layer, count in readers.items() if count > 1}

    def proceed(self, after_node: Callable[[], object]) -> Iterator[str]:
        """Evaluates the nodes. After each all-reduce it pauses, for the value of that name to be summed."""
        operations, runs = self.operations, self.runs
        last_reader = {name: operation for operation in operations for name in operation.input if name}
        for operation in operations:
            for run, results in zip(runs, _results(operation, runs, self._experts_file), strict=True):
                run.values.update(zip(operation.output, results, strict=False))  # some outputs are optional
                for name in set(operation.input):
                    if last_reader.get(name) is operation:
                        del run.values[name]
            after_node()
            if isinstance(operation, AllReduce):
                yield operation.output[0]


def _evaluate(graphs: list[Path], step: Step, in_float32: list[bool]) -> list[Array]:
    ranks = [_Rank(graph, step, in_float32) for graph in graphs]
    nodes = sum(len(rank.operations) for rank in ranks)
    # A sigmoid's exponential may overflow, harmlessly. Any other overflow shows in the logits.
    with (
        np.errstate(over="ignore", invalid="ignore"),
        progress_bar("Evaluating the graph", nodes, unit="node") as bar,
    ):
        for names in zip(*(rank.proceed(bar.update) for rank in ranks), strict=True):
            for runs in zip(*(rank.runs for rank in ranks), strict=True):
                _sum_over_ranks(runs, names)
    return [run.values[ranks[0].output_name] for run in ranks[0].runs]


def _sum_over_ranks(runs: Sequence[_Run], names: Sequence[str]) -> None:
    """Rounds after each term, as NCCL's ring does."""
    total = functools.reduce(np.add, (run.values[name] for run, name in zip(runs, names, strict=True)))
    for run, name in zip(runs, names, strict=True):
        run.values[name] = total


def _inputs(model: onnx.ModelProto, step: Step) -> dict[str, Any]:
    inputs = {name: getattr(step, name) for name in (*INPUT_NAMES, STATE_SLOTS_NAME)}
    inputs |= {IMAGE_ROWS_NAME: step.image_rows, ADAPTER_IDS_NAME: step.adapter_of_each_token}
    for declared in model.graph.input:
        if inputs.get(declared.name) is None:  # no image's rows, or the matrices of no adapter
            tensor = declared.type.tensor_type
            zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            inputs[declared.name] = np.broadcast_to(zero, [size.dim_value or 1 for size in tensor.shape.dim])
    return inputs


def _initializers(model: onnx.ModelProto, folder: Path) -> dict[str, Any]:
    return {
        tensor.name: StoredWeight(tensor, folder)
        if uses_external_data(tensor)
        else numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
    }


def _results(operation: OpRun, runs: list[_Run], experts_file: Path) -> list[tuple[Any, ...]]:
    """The operation's outputs in each run. Weights are the same in all of them."""
    inputs = runs[0].inputs(operation)
    if DerivedWeight.can_defer(operation, inputs):
        return [(DerivedWeight(operation, inputs),)] * len(runs)
    if operation.op_type == "Gemm" and isinstance(inputs[1], LazyWeight):
        return [(product,) for product in _products(operation, inputs[1], runs)]
    if operation.op_type == "Gather" and isinstance(inputs[0], LazyWeight):  # an embedding
        table, ids = inputs
        return [(np.concatenate([table.rows(row, row + 1) for row in ids.tolist()]),)] * len(runs)
    if isinstance(operation, Experts):
        return [(mixed,) for mixed in _mixtures(operation, experts_file, runs)]
    if operation.op_type == "TopK" and len(runs) == 3:  # a router's choice, in `evaluate_three_ways`
        rounded, exact, contrary = (run.inputs(operation)[0] for run in runs)
        return list(top_three_ways(rounded, exact, contrary, inputs[1].item()))
    return [run.apply(operation, run.inputs(operation)) for run in runs]


def _mixtures(operation: Any, file: Path, runs: list[_Run]) -> list[Array]:
    """The rows of all runs go together, so that each expert is read and unpacked once."""
    xs, expert_ids, gains = zip(*(run.inputs(operation) for run in runs), strict=True)
    x = np.concatenate([each.astype(xs[-1].dtype) for each in xs])
    layer = read_index(file)[operation.layer]
    mixed = stored_mixture(file, layer, x, np.concatenate(expert_ids), np.concatenate(gains))
    return [rows.astype(each.dtype) for rows, each in zip(np.split(mixed, len(xs)), xs, strict=True)]


def _products(gemm: OpRun, weight: LazyWeight, runs: list[_Run]) -> list[Array]:
    """Our graphs store a matrix as [outputs, inputs], so a band of its rows gives a band of the result's columns."""
    columns: list[list[Array]] = [[] for _ in runs]
    for start, end in weight.bands():
        band = weight.rows(start, end).astype(np.float32)
        for run, parts in zip(runs, columns, strict=True):
            x, _, *bias = run.inputs(gemm)
            parts += run.apply(gemm, [x, band, *(each.rows(start, end) for each in bias)])
    return [np.concatenate(parts, axis=1) for parts in columns]


def _is_16_bit(array: Array | None) -> bool:
    return array is not None and array.dtype.name in ("float16", "bfloat16")
